"""A bare ONNX Runtime session, and the little that a user writes around one to run a plain export."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.engines import BATCH_SIZE, Query, by_query, pairs_of


def _session(path: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


class Graph:
    def __init__(self, model: str, threads: int) -> None:
        self._session = _session(Path(model), threads)

    def repeat(self, feeds: dict[str, np.ndarray], calls: int) -> np.ndarray:
        for _ in range(calls):
            outputs = self._session.run(None, feeds)
        return outputs[0]


class _Export:
    def __init__(self, model: str, threads: int, precision: str, auto_class: str, max_tokens: int) -> None:
        # Imported here because `Graph` has no use for them.
        from benchmarks.engines.checkpoints import load_tokenizer
        from benchmarks.engines.onnx_exports import exported

        self._session = _session(exported(model, auto_class, precision), threads)
        self._names = [each.name for each in self._session.get_inputs()]
        self._tokenizer = load_tokenizer(model)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(max_tokens)
        self._pad = next(id for id in map(self._tokenizer.token_to_id, ("<pad>", "[PAD]")) if id is not None)

    def _run(self, inputs: list, batch_size: int, pool: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """In batches that are sorted by their number of tokens. `pool` takes a batch's output and its mask."""
        encodings = self._tokenizer.encode_batch(inputs)
        order, rows = np.argsort([len(each) for each in encodings]), []
        for start in range(0, len(order), batch_size):
            batch = [encodings[index] for index in order[start : start + batch_size]]
            for each in batch:
                each.pad(len(batch[-1]), pad_id=self._pad)
            ids, mask, types = np.array([(e.ids, e.attention_mask, e.type_ids) for e in batch], np.int64).swapaxes(0, 1)
            feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
            rows.append(pool(self._session.run(None, {name: feeds[name] for name in self._names})[0], mask))
        return np.concatenate(rows)[np.argsort(order)]


class Ranker(_Export):
    def __init__(self, model: str, threads: int, precision: str) -> None:
        super().__init__(model, threads, precision, "AutoModelForSequenceClassification", max_tokens=512)

    def predict(self, queries: list[Query], batch_size: int = BATCH_SIZE) -> list[list[float]]:
        return by_query(queries, self._run(pairs_of(queries), batch_size, lambda logits, _: logits[:, 0]).tolist())

    def predict_each(self, queries: list[Query]) -> list[list[float]]:
        return [self.predict([query])[0] for query in queries]


class Embedder(_Export):
    def __init__(self, model: str, threads: int, precision: str) -> None:
        super().__init__(model, threads, precision, "AutoModel", max_tokens=384)

    def embed(self, sentences: list[str], batch_size: int = BATCH_SIZE) -> np.ndarray:
        sums = self._run(sentences, batch_size, lambda states, mask: (mask[:, None].astype(np.float32) @ states)[:, 0])
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)
