"""`modelyard doctor`."""

import os
import platform
import shutil
import sys
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import typer
from rich.filesize import decimal

from modelyard import ModelyardError, __version__
from modelyard.cli.console import Status, emit
from modelyard.registry.plugins import load_plugins
from modelyard.runtime import cuda, devices, graph_cache, library, resources
from modelyard.runtime.library import installed_wheels

LIBRARIES = ("numpy", "onnx", "tokenizers", "safetensors", "huggingface_hub", "modelscope-hub")
EXTRAS = {"torch": ("torch", "transformers")}


class Finding(NamedTuple):
    subject: str
    detail: str
    broken: bool = False


def doctor(
    gpu: Annotated[bool, typer.Option("--gpu", help="Also compare each GPU's results with the CPU's.")] = False,
) -> None:
    """Check this installation, and say how to repair it."""
    broken = False
    for check in (_versions, _runtime, _extras, _cache, _plugins, *[_gpus] * gpu):
        for finding in check():
            emit(f"{finding.subject:<16}{'BROKEN: ' if finding.broken else ''}{finding.detail}")
            broken |= finding.broken
    raise typer.Exit(Status.ERROR if broken else Status.OK)


def _versions() -> Iterator[Finding]:
    yield Finding("modelyard", __version__)
    yield Finding("Python", f"{platform.python_version()} at {sys.executable}, on {platform.platform()}")
    found = installed_wheels(LIBRARIES)
    for name in LIBRARIES:
        yield Finding(name, found.get(name, "not installed. Install modelyard again."), broken=name not in found)


def _runtime() -> Iterator[Finding]:
    conflict = library.wheel_conflict()
    wheels = ", ".join(f"{name} {version}" for name, version in library.installed_wheels().items())
    yield Finding("runtime wheels", conflict or wheels or "none", broken=conflict is not None)
    try:
        providers = library.onnxruntime().get_available_providers()
    except (ModelyardError, ImportError, AttributeError) as error:  # uninstalling one of two wheels leaves a husk
        yield Finding("ONNX Runtime", str(error), broken=True)
        return
    yield Finding("providers", ", ".join(providers))

    problem = devices.gpu_problem()
    yield Finding("CUDA", f"not available: {problem}" if problem else "loads. Add --gpu to check its results")
    yield _kernels()
    yield Finding("threads", str(resources.default_threads()))


def _kernels() -> Finding:
    from modelyard import kernels

    try:
        name, loaded, reason = kernels.support()
    except ModelyardError as error:
        return Finding("kernels", str(error), broken=True)
    return Finding("kernels", f"native, {name}: {reason}" if loaded else f"portable, which is slower: {reason}")


def _gpus() -> Iterator[Finding]:
    from modelyard import gpu_check

    try:
        count = cuda.count() or 0
    except ModelyardError:
        count = 0
    if not count:
        yield Finding("GPU check", f"cannot run. {devices.gpu_problem()}", broken=True)
    for index in range(count):
        problem = devices.gpu_problem(index)  # this loads the libraries whose versions follow
        yield Finding(f"cuda:{index}", problem or "loads", broken=problem is not None)
        yield from (Finding(f"  {name}", fact) for name, fact in gpu_check.setting(index).items())
        for family, outcome in () if problem else gpu_check.run_again(index).items():
            yield Finding("  check", f"{family}: {outcome}", broken=not outcome.passed)


def _extras() -> Iterator[Finding]:
    for extra, packages in EXTRAS.items():
        versions = installed_wheels(packages)
        installed = ", ".join(f"{package} {version}" for package, version in versions.items())
        yield Finding(f"{extra} extra", installed if len(versions) == len(packages) else "not installed (optional)")


def _cache() -> Iterator[Finding]:
    root = graph_cache.root().absolute()
    existing = next(folder for folder in (root, *root.parents) if os.path.lexists(folder))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        yield Finding("cache", f"cannot write to {root}. Set MODELYARD_CACHE to another folder.", broken=True)
        return
    used = sum(entry.size for entry in graph_cache.entries())
    yield Finding("cache", f"{decimal(used)} in {root}, {decimal(shutil.disk_usage(existing).free)} free")


def _plugins() -> Iterator[Finding]:
    plugins = load_plugins()
    if not plugins:
        yield Finding("plugins", "none")
    for plugin in plugins:
        name = f"{plugin.name} from {plugin.distribution}"
        yield Finding("plugin", f"{name}: {plugin.error}" if plugin.error else name, broken=plugin.error is not None)
