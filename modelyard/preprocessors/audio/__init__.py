"""Audio files and arrays to samples, and samples to windows and their features."""

from modelyard.preprocessors.audio.preprocessor import AudioPreprocessor

__all__ = ["AudioPreprocessor"]
