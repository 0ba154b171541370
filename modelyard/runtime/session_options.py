"""modelyard's settings for a session, and the user's `session_options` on top of them."""

from typing import Any

from modelyard.config import LoadOptions
from modelyard.errors import ConfigError, suggest
from modelyard.runtime.library import onnxruntime
from modelyard.runtime.threads import default_threads

_ENTRY_PREFIXES = ("session.", "optimization.", "mlas.", "ep.")  # ONNX Runtime publishes no list of the keys
_ENTRIES = {
    # Long enough for threads to stay awake between two tokens. The default, some 55 ms, starves the next session.
    "session.intra_op.spin_duration_us": "2000",
    "session.prepack.enable_parallel": "1",  # packing the weights is most of a start
}


def make_session_options(options: LoadOptions) -> Any:
    made = onnxruntime().SessionOptions()
    made.intra_op_num_threads = options.threads or default_threads()
    made.log_severity_level = 4  # failures arrive as exceptions, and need not be logged too
    made.enable_mem_pattern = False  # it keeps a plan for every input shape that it has ever seen
    made.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_DISABLE_ALL  # graphs come fused
    entries = dict(_ENTRIES)
    for key, value in options.session_options.items():
        if key.startswith(_ENTRY_PREFIXES):
            entries[key] = str(int(value) if isinstance(value, bool) else value)
        else:
            _set_attribute(made, key, value)
    for key, value in entries.items():
        made.add_session_config_entry(key, value)
    return made


def _set_attribute(made: Any, key: str, value: Any) -> None:
    names = [name for name, member in vars(type(made)).items() if isinstance(member, property)]
    if key not in names:
        raise ConfigError(f"session_options: unknown key {key!r}. {suggest(key, names)}")
    members = getattr(getattr(made, key), "__members__", {})  # an enum's value is given by its name
    try:
        setattr(made, key, members.get(value, value) if isinstance(value, str) else value)
    except TypeError:
        raise ConfigError(
            f"session_options: {key} cannot be {value!r}. {suggest(value, members) * bool(members)}"
        ) from None
