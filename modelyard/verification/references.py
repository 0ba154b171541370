"""transformers and sentence-transformers, run on right-padded batches in fp32."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelyard.errors import require
from modelyard.graphs.graph import Array
from modelyard.models.backends.pytorch.library import blamed, import_transformers, load_pretrained, quiet
from modelyard.models.backends.pytorch.placement import import_torch

Rows = Sequence[Sequence[int]]


class Reference:
    def __init__(self, folder: Path) -> None:
        self._transformers, self._torch = import_transformers("Verifying"), import_torch()
        self._folder = str(folder)

    def load(self, auto_class: str) -> Any:
        with self._blamed():
            return load_pretrained(auto_class, Path(self._folder), "float32")[0]

    def token_ids(self, texts: Sequence[str], *, add_special_tokens: bool) -> list[list[int]]:
        with self._blamed():
            tokenizer = self._transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
            return [tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"] for text in texts]

    def hidden_states(self, model: Any, rows: Rows) -> list[Array]:
        model = model.get_encoder() if model.config.is_encoder_decoder else model
        return self._run(model, rows, "last_hidden_state", self._padded(rows))

    def logits(self, model: Any, rows: Rows, sources: Rows | None) -> list[Array]:
        inputs = self._padded(rows) if sources is None else self._padded(sources) | self._padded(rows, "decoder_")
        return self._run(model, rows, "logits", inputs)

    def audio_features(self, clips: Sequence[Array]) -> list[Array]:
        with self._blamed():
            extractor = self._transformers.WhisperFeatureExtractor.from_pretrained(self._folder)
            return [extractor(clip, sampling_rate=extractor.sampling_rate)["input_features"][0] for clip in clips]

    def audio_states(self, model: Any, features: Sequence[Array]) -> list[Array]:
        with self._blamed(), self._torch.inference_mode():
            return [model.get_encoder()(self._torch.tensor(each[None]))[0][0].numpy() for each in features]

    def audio_logits(self, model: Any, rows: Rows, states: Sequence[Array]) -> list[Array]:
        encoded = {"encoder_outputs": (self._torch.from_numpy(np.stack(states)),), "use_cache": False}
        return self._run(model, rows, "logits", encoded | self._padded(rows, "decoder_"))

    def sentence_vectors(self, texts: Sequence[str], **options: Any) -> list[Array]:
        library = require("sentence_transformers", extra="torch", purpose="Verifying sentence vectors")
        with self._blamed():
            model = library.SentenceTransformer(self._folder, device="cpu", model_kwargs={"dtype": self._torch.float32})
            return list(model.encode(list(texts), show_progress_bar=False, **options))

    def _run(self, model: Any, rows: Rows, output: str, inputs: dict[str, Any]) -> list[Array]:
        with self._blamed(), self._torch.inference_mode():
            padded = model(**inputs)[output].numpy()
        return [values[: len(row)] for values, row in zip(padded, rows, strict=True)]

    def _padded(self, rows: Rows, prefix: str = "") -> dict[str, Any]:
        torch = self._torch
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        mask = torch.arange(ids.shape[1]) < torch.tensor([[len(row)] for row in rows])
        return {f"{prefix}input_ids": ids, f"{prefix}attention_mask": mask.long()}

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        with blamed(f"The reference failed on {self._folder}"), quiet():
            yield
