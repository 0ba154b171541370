"""CTranslate2, on what its own converter makes."""

from pathlib import Path

import ctranslate2
import numpy as np
from ctranslate2.converters import TransformersConverter

from benchmarks.engines import Completion
from benchmarks.engines.checkpoints import converted, load_tokenizer


def _folder(model: str, precision: str) -> str:
    def convert(folder: Path) -> None:
        TransformersConverter(model).convert(str(folder), quantization=precision)

    return str(converted(model, "ctranslate2", precision, convert))


class Generator:
    def __init__(self, model: str, threads: int, precision: str) -> None:
        self._tokenizer = load_tokenizer(model)
        self._model = ctranslate2.Generator(_folder(model, precision), compute_type=precision, intra_threads=threads)

    def generate(self, prompts: list[str], new_tokens: int) -> list[Completion]:
        rows = [encoding.tokens for encoding in self._tokenizer.encode_batch(prompts)]
        # Leaving the prompt out of the result also makes it read the prompt in one pass.
        results = self._model.generate_batch(
            rows, max_length=new_tokens, min_length=new_tokens, include_prompt_in_result=False
        )
        return [Completion(len(row), result.sequences_ids[0]) for row, result in zip(rows, results, strict=True)]

    def logits(self, token_ids: list[int]) -> np.ndarray:
        return np.array(self._model.forward_batch([token_ids]))[0]


class Translator:
    def __init__(self, model: str, threads: int) -> None:
        self._tokenizer = load_tokenizer(model)
        self._model = ctranslate2.Translator(_folder(model, "float32"), compute_type="float32", intra_threads=threads)

    def translate(self, prompts: list[str], max_new_tokens: int) -> list[list[int]]:
        translations = []
        for prompt in prompts:
            tokens = self._tokenizer.encode(prompt).tokens
            [result] = self._model.translate_batch([tokens], beam_size=1, max_decoding_length=max_new_tokens)
            translations.append([self._tokenizer.token_to_id(token) for token in result.hypotheses[0]])
        return translations


class Summariser(Translator):
    """With the rules in BART's generation_config.json, which the converter does not carry over."""

    def summarise(self, text: str, beams: int, new_tokens: int) -> list[int]:
        length = new_tokens - 1  # it needs no step for the end token
        [result] = self._model.translate_batch(
            [self._tokenizer.encode(text).tokens],
            target_prefix=[["<s>"]],
            beam_size=beams,
            length_penalty=2,
            no_repeat_ngram_size=3,
            min_decoding_length=length,
            max_decoding_length=length,
        )
        return [self._tokenizer.token_to_id(token) for token in result.hypotheses[0]]
