"""llama.cpp through its C API, since the `Llama` class of its Python binding decodes one sequence at a time.

The key-value cache is left at llama.cpp's default, fp16, even when the weights are fp32.
"""

import json
import logging
from collections.abc import Sequence

import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from benchmarks.engines import Completion
from benchmarks.engines.checkpoints import download, load_tokenizer
from benchmarks.engines.gguf_files import gguf_file

MAX_TOKENS = 2048  # for all the sequences of a call together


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
        self._model = llama_cpp.llama_model_load_from_file(bytes(gguf_file(model, precision)), parameters)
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


class LookupGenerator(Generator):
    """One stream, with the binding's drafts. Its `Llama` class would compute logits for every token of the prompt."""

    def __init__(self, model: str, threads: int, precision: str) -> None:
        super().__init__(model, threads, precision)
        self._guess = LlamaPromptLookupDecoding(num_pred_tokens=2)  # the binding's advice for a CPU

    def generate(self, prompts: list[str], new_tokens: int) -> list[Completion]:
        [prompt] = [encoding.ids for encoding in self._tokenizer.encode_batch(prompts)]
        context, tokens, position, draft = self._empty_context(1), list(prompt), 0, []
        while len(tokens) < len(prompt) + new_tokens:
            logits = self._decode(context, [tokens[position:] + draft], position, wanted=1 + len(draft))
            logits[:, self._end_token] = -np.inf
            for chosen, guessed in zip(logits.argmax(axis=1).tolist(), [*draft, None], strict=True):
                tokens.append(chosen)
                if chosen != guessed:
                    break
            position = len(tokens) - 1
            llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), 0, position, -1)
            draft = self._guess(np.array(tokens, np.intc)).tolist()
        return [Completion(len(prompt), tokens[len(prompt) :][:new_tokens])]
