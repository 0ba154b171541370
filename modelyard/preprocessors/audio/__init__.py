"""Audio files and arrays to samples, and samples to windows and their features.

A recording goes through `preprocessor`, `decoding` if it is a file, `signals`, `windows` and `log_mel`.
`decoding` opens a file with `readers`, and takes its frames from `tracks`, which places them with `clock`.
"""

from modelyard.preprocessors.audio.excerpts import Excerpt
from modelyard.preprocessors.audio.log_mel import RATE, LogMel, Samples
from modelyard.preprocessors.audio.preprocessor import AudioPreprocessor, open_audio
from modelyard.preprocessors.audio.signals import Recording
from modelyard.preprocessors.audio.windows import FRAME, Window

__all__ = ["FRAME", "RATE", "AudioPreprocessor", "Excerpt", "LogMel", "Recording", "Samples", "Window", "open_audio"]
