"""What `verify` hands to a task's checks: the source checkpoint in transformers, the inputs, and the tolerance."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelyard.errors import require
from modelyard.generation import GenerationOptions, Request
from modelyard.generation.decoder import Logits
from modelyard.graphs.graph import Array
from modelyard.models import Generator
from modelyard.models.backends.pytorch.library import blamed, import_transformers, load_pretrained, quiet
from modelyard.models.backends.pytorch.placement import import_torch
from modelyard.pipelines.checks import Check, Tolerance

Rows = Sequence[Sequence[int]]

RANDOM_LENGTHS = (1, 7, 33, 140)  # the last is past the distances that T5 tells apart
_RULES = (
    "min_new_tokens min_length eos_token_id repetition_penalty no_repeat_ngram_size bad_words_ids suppress_tokens "
    "begin_suppress_tokens forced_bos_token_id forced_eos_token_id"
)


class Reference:
    """Its models run in fp32, on a CPU. `files` are the user's own inputs, for a task that reads files."""

    def __init__(self, folder: Path, tolerance: Tolerance, texts: Sequence[str], files: Sequence[Any] = ()) -> None:
        self.folder, self.tolerance, self.texts, self.files = str(folder), tolerance, texts, files
        self._loaded: dict[str, Any] = {}

    @property
    def transformers(self) -> Any:
        return import_transformers("Verifying")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around calls to another library: it is quiet, keeps no gradients, and is blamed for its errors."""
        import_transformers("Verifying")
        with blamed(f"The reference failed on {self.folder}"), quiet(), import_torch().no_grad():
            yield

    def compare(
        self, name: str, ours: Callable[[], Sequence[Array]], theirs: Sequence[Array], *, logits: bool = False
    ) -> Check:
        """Whether the arrays that `ours` gives are within the tolerance of `theirs`."""
        return Check.measure(name, ours, theirs, self.tolerance, logits=logits)

    def load(self, auto_class: str) -> Any:
        """The model, as a class such as "AutoModelForCausalLM" loads it."""
        if auto_class not in self._loaded:
            with self.running():
                self._loaded[auto_class] = load_pretrained(auto_class, Path(self.folder), "float32")[0]
        return self._loaded[auto_class]

    @functools.cached_property
    def tokenizer(self) -> Any:
        with self.running():
            return self.transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)

    def pipeline(self, task: str, auto_class: str, inputs: Any, **options: Any) -> Any:
        """What transformers' own pipeline for a task gives."""
        model = self.load(auto_class)
        with self.running():
            return self.transformers.pipeline(task, model, tokenizer=self.tokenizer, device="cpu")(inputs, **options)

    def sentence_vectors(self, texts: Sequence[str], **options: Any) -> list[Array]:
        """What `SentenceTransformer.encode` gives."""
        library = require("sentence_transformers", extra="torch", purpose="Verifying sentence vectors")
        with self.running():
            model = library.SentenceTransformer(self.folder, device="cpu", model_kwargs={"dtype": "float32"})
            return list(model.encode(list(texts), show_progress_bar=False, **options))

    def generate(
        self, prompt: list[int], source: list[int] | None, options: GenerationOptions, positions: int
    ) -> list[int]:
        """The greedy continuation under the same rules, without its end token."""
        model = self.load("AutoModelForCausalLM" if source is None else "AutoModelForSeq2SeqLM")
        rules = {
            key: value or None for key, value in options.model_dump(mode="json", include=set(_RULES.split())).items()
        }
        rules |= {
            "forced_bos_token_id": options.forced_bos_token_id,
            "decoder_start_token_id": prompt[0],
            "pad_token_id": 0,
        }
        count = min(options.new_tokens_after(len(prompt)), positions - len(prompt))
        with self.running():
            ids = model.generate(
                **_padded([source or prompt]), do_sample=False, num_beams=1, max_new_tokens=count, **rules
            )
        tokens: list[int] = ids[0, len(prompt) :].tolist()
        return tokens[:-1] if tokens[-1] in options.eos_token_id else tokens

    def per_token(self, model: Any, output: str, rows: Rows, prefix: str = "", **inputs: Any) -> list[Array]:
        """One of a model's outputs for each row. The rows are padded, and go in as `prefix` + `input_ids`."""
        with self.running():
            if sources := inputs.pop("sources", None):
                inputs |= _padded(sources)
            padded = model(**_padded(rows, prefix), **inputs)[output].numpy()
        return [values[: len(row)] for values, row in zip(padded, rows, strict=True)]

    def token_batches(self, real: Rows, vocabulary_size: int, limit: int) -> dict[str, list[list[int]]]:
        random = np.random.default_rng(0)
        return {
            "random padded batch": [random.integers(vocabulary_size, size=n).tolist()[:limit] for n in RANDOM_LENGTHS],
            "real text": [list(row[:limit]) for row in real if row],
        }


def logits_of(model: Generator, name: str, rows: Rows, sources: Sequence[Any]) -> list[Logits]:
    """A batch of `token_batches` goes in whole, as prompts do. Real text is made to come out of the engine instead."""
    if name != "real text":
        return model.batch_logits(rows, sources)
    seen, requests = [list[Logits]() for _ in rows], []
    for row, source, logits in zip(rows, sources, seen, strict=True):
        requests.append(Request(row[:1], GenerationOptions(max_new_tokens=len(row)), len(row) + 1, context=source))
        requests[-1].search.rules.append(functools.partial(_force, [*row, 0], logits))
        model.engine.submit(requests[-1])
    model.engine.wait(lambda: all(request.done for request in requests))
    return [np.stack(logits) for request, logits in zip(requests, seen, strict=True) if request.result()]


def _force(row: Sequence[int], seen: list[Logits], tokens: Sequence[int], scores: Logits) -> None:
    seen[len(tokens) - 1 :] = [scores.copy()]
    scores[:] = -np.inf
    scores[row[len(tokens)]] = 0


def _padded(rows: Rows, prefix: str = "") -> dict[str, Any]:
    torch = import_torch()
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    mask = torch.arange(ids.shape[1]) < torch.tensor([[len(row)] for row in rows])
    return {f"{prefix}input_ids": ids, f"{prefix}attention_mask": mask.long()}
