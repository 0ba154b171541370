"""keyword-extraction: the phrases whose meaning is nearest to that of the whole text."""

from typing import Any

import numpy as np
from pydantic import Field

from modelyard import Tasks
from modelyard.pipelines import Options, Pipeline
from modelyard.registry import PIPELINES
from modelyard_example.candidates import Candidates, Document


class KeywordOptions(Options):
    top_n: int = Field(5, ge=1)
    diversity: float = Field(0.3, ge=0, le=1)


@PIPELINES.register_module("keyword-extraction", module_name="keyword-extraction")
class KeywordExtraction(Pipeline):
    Options = KeywordOptions
    model_task = Tasks.sentence_embedding
    default_preprocessor = Candidates

    def __init__(self, model: Any = None, preprocessor: Any = None, device: str | None = None, **options: Any) -> None:
        super().__init__(model, preprocessor, device, **options)
        self.embed = self.inner_pipeline(Tasks.sentence_embedding, normalize_embeddings=True, truncation=True)

    def forward(self, inputs: Document) -> dict[str, Any]:
        results = self.embed([inputs.text, *inputs.candidates])
        vectors = np.stack([result["text_embedding"] for result in results])
        return {"phrases": inputs.candidates, "vectors": vectors, "truncated": results[0]["truncated"]}

    def postprocess(self, outputs: dict[str, Any], top_n: int, diversity: float) -> dict[str, Any]:
        """Each pick is near to the text and, by `diversity`, far from the earlier picks."""
        vectors = outputs["vectors"][1:]
        scores, overlap = vectors @ outputs["vectors"][0], np.zeros(len(vectors))
        keywords = []
        for _ in range(min(top_n, len(vectors))):
            best = np.nanargmax((1 - diversity) * scores - diversity * overlap)
            keywords.append({"keyword": outputs["phrases"][best], "score": float(scores[best])})
            overlap = np.maximum(overlap, vectors @ vectors[best])
            overlap[best] = np.nan  # taken
        return {"keywords": keywords, "truncated": outputs["truncated"]}
