"""sentence-transformers on PyTorch. It sorts its input by length itself."""

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.engines import BATCH_SIZE, Query, by_query, pairs_of


class Embedder:
    def __init__(self, model: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._model = SentenceTransformer(model, device="cpu")

    def embed(self, sentences: list[str]) -> np.ndarray:
        return self._model.encode(sentences, batch_size=BATCH_SIZE, show_progress_bar=False)


class Ranker:
    def __init__(self, model: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._model = CrossEncoder(model, device="cpu")

    def predict(self, queries: list[Query], batch_size: int = BATCH_SIZE) -> list[list[float]]:
        scores = self._model.predict(pairs_of(queries), batch_size=batch_size, show_progress_bar=False)
        return by_query(queries, scores.tolist())

    def predict_each(self, queries: list[Query]) -> list[list[float]]:
        return [self.predict([query])[0] for query in queries]
