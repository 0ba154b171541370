"""Whether a model's graphs may run on a GPU. Outcomes are remembered for each GPU, driver and runtime."""

import contextlib
import functools
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from modelyard import graphs
from modelyard.errors import DeviceError, ModelError, StorageError, warn
from modelyard.files import read_settings, staged_file, write_json
from modelyard.gpu_check.families import BASICS, FAMILIES, needed_by
from modelyard.gpu_check.trials import Outcome, until_an_error
from modelyard.runtime import cuda, graph_cache
from modelyard.runtime.devices import Device, cuda_major, parse_device
from modelyard.runtime.library import onnxruntime

VARIABLE = "MODELYARD_GPU_CHECK"
_WORKER = __package__
_PATIENCE_SECONDS = 600  # the driver may have to compile kernels for a GPU that is newer than the runtime


class UnfitGpuError(DeviceError):
    """The GPU runs graphs, but cannot be trusted with this model's."""

    def raise_unless_auto(self, device: object) -> None:
        if parse_device(device):
            raise self
        warn(f"Running on the CPU, though this machine has a GPU. {self}")


def require(device: Device, paths: Iterable[Path] = ()) -> None:
    """Raise unless the device gets the basics right, and every other family that the graphs in those files use."""
    if device.kind == "cpu" or os.environ.get(VARIABLE) == "off":
        return
    record = _record(device.number)
    known = _remembered(record)
    if all(name in known and known[name].passed for name in FAMILIES):
        return
    needed = needed_by(paths)
    # An error may pass, as when another program has filled the GPU. Wrong numbers do not.
    due = [name for name in FAMILIES if name not in known or (name in needed and known[name].error)]
    if due and (BASICS in due or known[BASICS].passed):
        _remember(record, _run(device.number, due))
    if failed := [f"{name}: {known[name]}" for name in needed if name in known and not known[name].passed]:
        raise UnfitGpuError(
            f"{device} failed its check against the CPU, in operators that this model needs. {'; '.join(failed)}. "
            "Run `modelyard doctor --gpu` to check again, and attach its report to a bug."
        )


def run_again(index: int) -> dict[str, Outcome]:
    """Each family's outcome, which replaces the remembered one."""
    outcomes = _run(index, list(FAMILIES), thorough=True)
    _remember(_record(index), outcomes)
    return outcomes


def setting(index: int) -> dict[str, str]:
    """What outcomes depend on, beside modelyard's own code. ONNX Runtime's variables choose among its kernels."""
    gpu, runtime = cuda.describe(index), onnxruntime()
    variables = sorted(f"{name}={value}" for name, value in os.environ.items() if name.startswith("ORT_"))
    return {
        "GPU": "{}, compute capability {}.{}, {:.0f} GB".format(gpu.name, *gpu.capability, gpu.memory / 1e9),
        **cuda.versions(cuda_major()),
        "ONNX Runtime": f"{runtime.__version__}, for CUDA {runtime.cuda_version or 'none'}",
        "variables": " ".join(variables),
    }


def _run(index: int, names: Sequence[str], *, thorough: bool = False) -> dict[str, Outcome]:
    """Once the basics have failed no model can run, so only a `thorough` run goes on."""
    outcomes: dict[str, Outcome] = {}
    run = until_an_error if cuda.describe(index).exclusive else _in_a_new_process
    while rest := names[len(outcomes) :]:
        outcomes.update(zip(rest, run(index, rest), strict=False))
        if not thorough and BASICS in outcomes and not outcomes[BASICS].passed:
            break
    return outcomes


def _in_a_new_process(index: int, names: Sequence[str]) -> Iterable[Outcome]:
    """A kernel's fault makes CUDA unusable for the rest of its process, and may end it."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "outcomes")).touch()
        command = [sys.executable, "-P", "-m", str(_WORKER), str(index), str(file), *names]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "TMPDIR": folder}
        try:
            ended = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=_PATIENCE_SECONDS
            )
            last_words = " ".join(ended.stderr.decode(errors="replace").split())[-300:]
            ending = f"its process ended with status {ended.returncode}. {last_words}".strip(" .")
        except (subprocess.TimeoutExpired, OSError) as error:
            ending = str(error) if isinstance(error, OSError) else f"it took more than {_PATIENCE_SECONDS} seconds"
        outcomes = [Outcome(*json.loads(line)) for line in file.read_text().splitlines()]
    cut_short = len(outcomes) < len(names) and not (outcomes and outcomes[-1].error)
    return outcomes + [Outcome(error=ending)] * cut_short


def _record(index: int) -> Path:
    digest = hashlib.sha256(json.dumps(setting(index)).encode())
    for folder in (Path(graphs.__file__).parent, Path(__file__).parent):
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return graph_cache.root() / "gpu-checks" / f"{digest.hexdigest()[:16]}.json"


@functools.cache
def _remembered(record: Path) -> dict[str, Outcome]:
    """A damaged record is as good as none."""
    try:
        return {name: Outcome(float(number), str(error)) for name, (number, error) in read_settings(record).items()}
    except (ModelError, TypeError, ValueError):
        return {}


def _remember(record: Path, outcomes: dict[str, Outcome]) -> None:
    """Where the cache cannot be written, they last as long as the process."""
    _remembered(record).update(outcomes)
    with contextlib.suppress(StorageError), staged_file(record) as staging:
        write_json(staging, _remembered(record))
