"""gpt3-generation: ModelScope's name for text generation with jieba. The model decides how many ranks there are."""

import os
from typing import Any

from modelyard.hub import open_repository
from modelyard.pipelines.text_generation import TextGenerationPipeline
from modelyard.registry import PIPELINES
from modelyard.tasks import Tasks


@PIPELINES.register_module(Tasks.text_generation, module_name="gpt3-generation")
class GPT3GenerationPipeline(TextGenerationPipeline):
    def __init__(self, model: Any = None, preprocessor: Any = None, device: str | None = None, **options: Any) -> None:
        if preprocessor is None and model is not None:
            repository = open_repository(model) if isinstance(model, str | os.PathLike) else model.repository
            if "vocab.txt" not in repository.files:  # the small checkpoints were trained without jieba
                preprocessor = "text-gen-jieba-tokenizer"
        super().__init__(model, preprocessor, device, **options)
