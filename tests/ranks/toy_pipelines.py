"""Distributed pipelines for the ranks to import, and ways to watch their processes."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from modelyard.errors import InputError
from modelyard.pipelines import DistributedPipeline, Options


class Summing(DistributedPipeline):
    """Rank r contributes the input times r + 1."""

    class Options(Options):
        offset: int = 0
        chunks: int = 3

    def preprocess(self, inputs):
        return {"x": np.array([[inputs]], np.float32)}

    @classmethod
    def _instantiate_one(cls, rank, model_dir, gain=1):
        cls.factor = (rank + 1) * gain * int(Path(model_dir, "unit.txt").read_text())
        cls.model_dir, cls.rank = model_dir, rank

    @classmethod
    def _forward_one(cls, inputs):
        import torch.distributed as dist

        x = inputs["inputs"]["x"].to(cls.device) * cls.factor
        if x.min() < 0:
            raise InputError("The number is negative.")
        dist.all_reduce(x)
        return {"sum": x + inputs["forward_params"]["offset"], "rows": len(x)}

    @classmethod
    def _stream_one(cls, inputs):
        try:
            for chunk in range(inputs["forward_params"]["chunks"]):
                yield {"sum": cls._forward_one(inputs)["sum"] * chunk, "rows": 1}
        finally:
            Path(cls.model_dir, f"ended-{cls.rank}").touch()

    def postprocess(self, outputs):
        assert isinstance(outputs["sum"], np.ndarray)
        return {"sum": outputs["sum"].item(), "rows": outputs["rows"]}


class Failing(DistributedPipeline):
    """Rank 1 does what the input names, while rank 0 waits for it in a collective."""

    world_size = 2

    @classmethod
    def _instantiate_one(cls, rank, model_dir, **options):
        cls.rank = rank
        if rank == 1 and options:
            raise OSError(f"cannot load with {options}")

    @classmethod
    def _forward_one(cls, inputs):
        import torch
        import torch.distributed as dist

        if cls.rank == 1:
            fault, *arguments = inputs["inputs"].split(" ", 1)
            FAULTS[fault](*arguments)
        ranks = torch.ones(1)
        dist.all_reduce(ranks)
        return int(ranks)


def _block():
    print("blocked", file=sys.stderr, flush=True)
    ctypes.PyDLL(None).sleep(600)  # keeps the interpreter's lock


FAULTS = {
    "nothing": lambda: None,
    "exit": lambda: os._exit(3),
    "raise": lambda: 1 / 0,
    "sleep": lambda: time.sleep(600),
    "mark": lambda path: Path(path).touch() or time.sleep(600),
    "block": _block,
    "spawn": lambda: subprocess.Popen(["sleep", "600"]),
}


def processes_of(pids):
    """The live processes in the sessions that these ranks lead: the ranks, and whatever they started."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, session = path.read_text().rpartition(")")[2].split()[:4]
        except OSError:
            continue
        if int(session) in pids and state != "Z":
            found.append(int(path.parent.name))
    return found


def assert_gone(pids):
    assert pids
    deadline = time.monotonic() + 30
    while processes_of(pids) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert processes_of(pids) == []


def tensor_bytes(worker):
    """A message for a rank: count the storage behind every tensor that is alive in the process."""
    import gc

    import torch

    storages = [each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
