"""llama.cpp through its C API, since the `Llama` class of its Python binding decodes one sequence at a time.

The key-value cache is left at llama.cpp's default, fp16, even when the weights are fp32.
"""

import ctypes
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np

from benchmarks.engines import Completion
from benchmarks.engines.checkpoints import converted, download, load_tokenizer
from benchmarks.engines.gguf import write_gguf

MAX_TOKENS = 2048  # for all the sequences of a call together


def _file(model: str, precision: str) -> bytes:
    def convert(path: Path) -> None:
        if precision == "F32":
            write_gguf(download(model), path)
            return
        parameters = llama_cpp.llama_model_quantize_default_params()
        parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{precision}")
        if llama_cpp.llama_model_quantize(_file(model, "F32"), bytes(path), ctypes.byref(parameters)):
            raise RuntimeError(f"llama.cpp could not quantise {model} to {precision}")

    return bytes(converted(model, "llama-cpp-python", f"{precision}.gguf", convert))


class Generator:
    def __init__(self, model: str, threads: int, precision: str) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama_cpp.llama_backend_init()
        config = json.loads((download(model) / "config.json").read_text())
        self._vocabulary, self._end_token = config["vocab_size"], config["eos_token_id"]
        self._tokenizer = load_tokenizer(model)
        self._threads = threads
        self._batch = llama_cpp.llama_batch_init(MAX_TOKENS, 0, 1)
        self._contexts: dict[int, llama_cpp.llama_context_p] = {}

        parameters = llama_cpp.llama_model_default_params()
        parameters.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # mapped weights can be evicted between its turns
        self._model = llama_cpp.llama_model_load_from_file(_file(model, precision), parameters)
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {model} in {precision}")

    def generate(self, prompts: list[str], new_tokens: int) -> list[Completion]:
        rows = [encoding.ids for encoding in self._tokenizer.encode_batch(prompts)]
        context = self._empty_context(len(rows))
        position, chunk, steps = 0, rows, []
        for _ in range(new_tokens):
            logits = self._decode(context, chunk, position, wanted=1)
            logits[:, self._end_token] = -np.inf
            position += len(chunk[0])
            steps.append(logits.argmax(axis=1, keepdims=True))
            chunk = steps[-1].tolist()
        return [Completion(len(row), tokens) for row, tokens in zip(rows, np.hstack(steps).tolist(), strict=True)]

    def logits(self, token_ids: list[int]) -> np.ndarray:
        return self._decode(self._empty_context(1), [token_ids], 0, wanted=len(token_ids)).copy()

    def _empty_context(self, streams: int) -> llama_cpp.llama_context_p:
        """A context made for this many sequences, kept from call to call."""
        if streams not in self._contexts:
            parameters = llama_cpp.llama_context_default_params()
            parameters.n_ctx = parameters.n_batch = MAX_TOKENS
            parameters.n_seq_max = streams
            parameters.n_threads = parameters.n_threads_batch = self._threads
            self._contexts[streams] = llama_cpp.llama_init_from_model(self._model, parameters)
        context = self._contexts[streams]
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        return context

    def _decode(
        self, context: llama_cpp.llama_context_p, rows: Sequence[list[int]], position: int, wanted: int
    ) -> np.ndarray:
        """Feed a row of tokens to each sequence. Returns a view of the logits of each row's last `wanted` tokens."""
        batch, index = self._batch, 0
        for sequence, row in enumerate(rows):
            for offset, token in enumerate(row):
                batch.token[index], batch.pos[index] = token, position + offset
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
                batch.logits[index] = offset >= len(row) - wanted
                index += 1
        batch.n_tokens = index
        if status := llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(rows) * wanted, self._vocabulary))
