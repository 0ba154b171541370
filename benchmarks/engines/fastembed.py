"""fastembed, on a published fp32 ONNX export of the model."""

import json
from pathlib import Path

import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from huggingface_hub import snapshot_download

from benchmarks.engines import BATCH_SIZE


class Embedder:
    def __init__(self, model: str, threads: int, export: str) -> None:
        folder = snapshot_download(export, allow_patterns=["*.json", "onnx/model.onnx"])
        width = json.loads(Path(folder, "config.json").read_text())["hidden_size"]
        name = f"{model} from {export}"
        TextEmbedding.add_custom_model(
            name, pooling=PoolingType.MEAN, normalization=True, sources=ModelSource(hf=export), dim=width
        )
        self._model = TextEmbedding(name, threads=threads, cuda=False, specific_model_path=folder)

    def embed(self, sentences: list[str]) -> np.ndarray:
        # Left alone, it pads unsorted batches of 256. Sorting first is what a careful user would do.
        order = np.argsort([len(sentence) for sentence in sentences])
        vectors = self._model.embed([sentences[index] for index in order], batch_size=BATCH_SIZE)
        return np.stack(list(vectors))[np.argsort(order)]
