"""From users' inputs to arrays, and from tokens back to text."""

from modelyard.preprocessors.base import Preprocessor
from modelyard.preprocessors.image import ImagePreprocessor
from modelyard.preprocessors.text.encoding import Encoding
from modelyard.preprocessors.text.preprocessor import TextPreprocessor
from modelyard.preprocessors.text.tokenizer import Tokenizer
from modelyard.preprocessors.text.tool_formats import ToolFormat

__all__ = ["Encoding", "ImagePreprocessor", "Preprocessor", "TextPreprocessor", "Tokenizer", "ToolFormat"]
