"""onnxruntime-genai, on the graph that its own model builder makes."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai

from benchmarks.engines import Completion
from benchmarks.engines.checkpoints import converted, download, load_tokenizer


def _folder(model: str, precision: str) -> str:
    def convert(folder: Path) -> None:
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        paths = ["--input", download(model), "--output", folder, "--cache_dir", folder.parent / "cache"]
        # Without prune_lm_head, it computes logits for every token of the prompt.
        options = ["--precision", precision, "--execution_provider", "cpu", "--extra_options", "prune_lm_head=true"]
        subprocess.run([*builder, *paths, *options, "hf_token=false"], check=True)

    return str(converted(model, "onnxruntime-genai", precision, convert))


class Generator:
    def __init__(self, model: str, threads: int, precision: str = "fp32") -> None:
        config = genai.Config(_folder(model, precision))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self._model = genai.Model(config)
        self._tokenizer = load_tokenizer(model)

    def generate(self, prompts: list[str], new_tokens: int) -> list[Completion]:
        rows = np.array([encoding.ids for encoding in self._tokenizer.encode_batch(prompts)], np.int32)
        streams, length = rows.shape
        total = length + new_tokens
        parameters = genai.GeneratorParams(self._model)
        parameters.set_search_options(batch_size=streams, do_sample=False, max_length=total, min_length=total)
        generator = genai.Generator(self._model, parameters)
        generator.append_tokens(rows)
        while not generator.is_done():
            generator.generate_next_token()
        return [Completion(length, generator.get_sequence(row)[length:].tolist()) for row in range(streams)]

    def logits(self, token_ids: list[int]) -> np.ndarray:
        parameters = genai.GeneratorParams(self._model)
        parameters.set_search_options(max_length=len(token_ids) + 1)
        generator, rows = genai.Generator(self._model, parameters), []
        for token in token_ids:
            generator.append_tokens([token])
            rows.append(generator.get_logits().ravel().copy())
        return np.stack(rows)
