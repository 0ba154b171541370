"""Audio files and arrays to samples, and samples to windows and their features.

A recording goes through `preprocessor`, `decoding` if it is a file, `signals`, `windows` and `log_mel`.
"""

from modelyard.preprocessors.audio.preprocessor import AudioPreprocessor, open_audio

__all__ = ["AudioPreprocessor", "open_audio"]
