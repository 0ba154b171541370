"""Text and conversations to token ids, and token ids back to text."""

from modelyard.preprocessors.text import jieba
from modelyard.preprocessors.text.preprocessor import TextPreprocessor

__all__ = ["TextPreprocessor", "jieba"]
