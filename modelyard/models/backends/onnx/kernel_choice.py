"""Chooses between a native graph and a portable one."""

from modelyard import kernels
from modelyard.config import LoadOptions
from modelyard.errors import DeviceError
from modelyard.graphs.precision import Kernels
from modelyard.runtime.devices import CPU_PROVIDER, Device


def choose_kernels(options: LoadOptions, device: Device, *, exported: bool) -> Kernels:
    """Only `auto` may fall back."""
    if options.kernels == "portable":
        return "portable"
    providers = {entry if isinstance(entry, str) else entry[0] for entry in options.providers or ()}
    if exported:
        obstacle = "an export holds portable graphs. Load the source model instead"
    elif device.kind != "cpu" or providers - {CPU_PROVIDER}:
        obstacle = "native kernels run on the CPU provider alone. Use device='cpu', and no other provider"
    elif options.session_options.get("optimized_model_filepath"):
        obstacle = "optimized_model_filepath asks for a file that other programs can open"
    elif not kernels.support().library:
        obstacle = kernels.support().reason
    else:
        return "native"
    if options.kernels == "native":
        raise DeviceError(f"Cannot use kernels='native': {obstacle}.")
    return "portable"
