"""Scheduling and search. To this package a model is only "tokens and slots in, logits out"."""

from modelyard.generation.decoder import Decoder, Feed, Slot
from modelyard.generation.engine import Engine
from modelyard.generation.options import GenerationOptions
from modelyard.generation.request import Request
from modelyard.generation.search import FinishReason, Hypothesis

__all__ = ["Decoder", "Engine", "Feed", "FinishReason", "GenerationOptions", "Hypothesis", "Request", "Slot"]
