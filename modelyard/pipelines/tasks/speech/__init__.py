"""auto-speech-recognition. Start at `recognition`, which declares the task."""

from modelyard.pipelines.tasks.speech.ctc import CtcPipeline
from modelyard.pipelines.tasks.speech.recognition import SpeechRecognitionPipeline
from modelyard.pipelines.tasks.speech.single_file.pipeline import SpeechFilePipeline

__all__ = ["CtcPipeline", "SpeechFilePipeline", "SpeechRecognitionPipeline"]
