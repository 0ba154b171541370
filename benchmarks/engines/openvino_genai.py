"""OpenVINO GenAI with continuous batching, on llama.cpp's files. Its precisions are left at their defaults."""

import sys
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


class Generator:
    lookup = False

    def __init__(self, model: str, threads: int, precision: str) -> None:
        self._folder, self._tokenizer = _folder(model, precision), load_tokenizer(model)
        self._properties = {"INFERENCE_NUM_THREADS": threads}
        scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = MAX_TOKENS, False
        properties = self._properties | ({"prompt_lookup": True} if self.lookup else {})
        self._pipe = genai.ContinuousBatchingPipeline(self._folder, scheduler, "CPU", properties)

    def generate(self, prompts: list[str], new_tokens: int) -> list[Completion]:
        rows = [encoding.ids for encoding in self._tokenizer.encode_batch(prompts)]
        config = self._pipe.get_config()
        config.max_new_tokens = config.min_new_tokens = new_tokens
        if self.lookup:
            config.num_assistant_tokens, config.max_ngram_size = 5, 3
        results = self._pipe.generate([openvino.Tensor(np.array([row])) for row in rows], [config] * len(rows))
        return [Completion(len(row), result.m_generation_ids[0]) for row, result in zip(rows, results, strict=True)]

    def logits(self, token_ids: list[int]) -> np.ndarray:
        """A pipeline returns none, so these come from the graph that it runs."""
        graph = openvino.compile_model(self._folder / "openvino_model.xml", "CPU", self._properties)
        ids = np.array([token_ids])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        return graph({**feeds, "beam_idx": np.zeros(1, np.int32)})[0][0]


class LookupGenerator(Generator):
    lookup = True
