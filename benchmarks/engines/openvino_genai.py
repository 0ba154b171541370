"""OpenVINO GenAI, on llama.cpp's files. Its precisions are left at their defaults."""

import sys
from functools import cached_property
from pathlib import Path

import numpy as np

from benchmarks.engines import Completion
from benchmarks.engines.checkpoints import converted, load_tokenizer
from benchmarks.engines.gguf_files import gguf_file

sys.modules["openvino_telemetry"] = None  # where it is installed, importing openvino would start it

import openvino  # noqa: E402
import openvino_genai as genai  # noqa: E402

MAX_TOKENS = 2048  # in one step


def _folder(model: str, precision: str) -> Path:
    """The graph that it makes of a GGUF file, and saves beside it."""

    def convert(folder: Path) -> None:
        folder.mkdir()
        (link := folder / "model.gguf").symlink_to(gguf_file(model, precision))
        genai.LLMPipeline(link, "CPU", enable_save_ov_model=True)
        link.unlink()

    return converted(model, "openvino-genai", precision, convert)


def _scheduler() -> genai.SchedulerConfig:
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = MAX_TOKENS, False
    return scheduler


class Generator:
    """Its stateful pipeline is the faster for one stream's steps, and continuous batching for the rest."""

    def __init__(self, model: str, threads: int, precision: str) -> None:
        self._folder, self._tokenizer = _folder(model, precision), load_tokenizer(model)
        self._properties = {"INFERENCE_NUM_THREADS": threads}
        self._pipe, self._is_stateful = None, None
        self._pipeline(stateful=True)

    def generate(self, prompts: list[str], new_tokens: int, **drafts: int) -> list[Completion]:
        ids = np.array([encoding.ids for encoding in self._tokenizer.encode_batch(prompts)])
        inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        pipe = self._pipeline(stateful=len(prompts) == 1 and new_tokens > 1)
        result = pipe.generate(inputs, max_new_tokens=new_tokens, min_new_tokens=new_tokens, **drafts)
        return [Completion(ids.shape[1], tokens) for tokens in result.tokens]

    def logits(self, token_ids: list[int]) -> np.ndarray:
        """A pipeline returns none, so these come from the graph that it runs."""
        request, ids = self._graph.create_infer_request(), np.array([token_ids])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        return request.infer({**feeds, "beam_idx": np.zeros(1, np.int32)})[0][0]

    @cached_property
    def _graph(self) -> openvino.CompiledModel:
        return openvino.compile_model(self._folder / "openvino_model.xml", "CPU", self._properties)

    def _pipeline(self, *, stateful: bool) -> genai.LLMPipeline:
        if stateful != self._is_stateful:
            self._pipe = None  # each holds its own copy of the weights
            backend = {"ATTENTION_BACKEND": "SDPA"} if stateful else {"scheduler_config": _scheduler()}
            self._pipe = genai.LLMPipeline(self._folder, "CPU", **self._properties, **backend)
            self._is_stateful = stateful
        return self._pipe


class LookupGenerator(Generator):
    """With drafts from the prompt, which need continuous batching."""

    def generate(self, prompts: list[str], new_tokens: int) -> list[Completion]:
        return super().generate(prompts, new_tokens, num_assistant_tokens=5, max_ngram_size=3)

    def _pipeline(self, *, stateful: bool) -> genai.LLMPipeline:
        if self._pipe is None:
            backend = {"scheduler_config": _scheduler(), "prompt_lookup": True}
            self._pipe = genai.LLMPipeline(self._folder, "CPU", **self._properties, **backend)
        return self._pipe
