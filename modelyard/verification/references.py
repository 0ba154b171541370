"""transformers and sentence-transformers, run on right-padded batches in fp32."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from modelyard.errors import ModelError, require
from modelyard.graphs.graph import Array

Rows = Sequence[Sequence[int]]


class Reference:
    def __init__(self, folder: Path) -> None:
        self._torch = require("torch", extra="torch", purpose="Verifying")
        self._transformers = require("transformers", extra="torch", purpose="Verifying")
        self._folder = str(folder)

    def load(self, auto_class: str) -> Any:
        with self._blamed():
            auto = getattr(self._transformers, auto_class)
            return auto.from_pretrained(self._folder, dtype=self._torch.float32, trust_remote_code=False).eval()

    def token_ids(self, texts: Sequence[str]) -> list[list[int]]:
        with self._blamed():
            tokenizer = self._transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
            return [tokenizer(text)["input_ids"] for text in texts]

    def hidden_states(self, model: Any, rows: Rows) -> list[Array]:
        return self._run(model, rows, "last_hidden_state", self._padded(rows))

    def logits(self, model: Any, rows: Rows, sources: Rows | None) -> list[Array]:
        inputs = self._padded(rows) if sources is None else self._padded(sources) | self._padded(rows, "decoder_")
        return self._run(model, rows, "logits", inputs)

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
        """Name the reference in its errors, and silence its notes, such as on the weights that an encoder leaves."""
        logging = self._transformers.logging
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            yield
        except Exception as error:
            raise ModelError(f"The reference failed on {self._folder}: {error}") from error
        finally:
            logging.set_verbosity(verbosity)
