"""Config files, and the typed records that options are checked against."""

from modelyard.config.folder import FolderConfig
from modelyard.config.formats import SUFFIXES
from modelyard.config.loading import LOAD_KEYS, MACHINE_KEYS, LoadOptions, Precision, SourceOptions
from modelyard.config.records import Options, Record, check, field_names
from modelyard.config.user import UserConfig, preprocessor_steps, read_config

__all__ = [
    "LOAD_KEYS",
    "MACHINE_KEYS",
    "SUFFIXES",
    "FolderConfig",
    "LoadOptions",
    "Options",
    "Precision",
    "Record",
    "SourceOptions",
    "UserConfig",
    "check",
    "field_names",
    "preprocessor_steps",
    "read_config",
]
