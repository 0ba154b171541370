"""sentence-transformers on PyTorch. It sorts its input by length itself."""

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from benchmarks.engines import BATCH_SIZE


class Embedder:
    def __init__(self, model: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._model = SentenceTransformer(model, device="cpu")

    def embed(self, sentences: list[str]) -> np.ndarray:
        return self._model.encode(sentences, batch_size=BATCH_SIZE, show_progress_bar=False)
