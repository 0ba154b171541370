"""keyword-extraction: the phrases whose meaning is nearest to that of the whole text."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import Field

from modelyard import Inputs, Tasks
from modelyard.pipelines import Check, Options, Pipeline, Reference
from modelyard.registry import register_task
from modelyard_example.candidates import Candidates, Document


class KeywordOptions(Options):
    top_n: int = Field(5, ge=1)
    diversity: float = Field(0.3, ge=0, le=1)


@register_task(
    "keyword-extraction",
    aliases=("keywords",),
    default_model="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    input=Inputs.TEXT,
    result_keys=("keywords",),
)
class KeywordExtraction(Pipeline):
    Options = KeywordOptions
    model_task = Tasks.sentence_embedding
    default_preprocessor = Candidates

    def take_model(self) -> None:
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

    def reference_checks(self, reference: Reference) -> Iterator[Check]:
        """A keyword's score is its cosine with the text, as sentence-transformers computes it."""
        text = reference.texts[0]
        found = self(text)["keywords"]
        whole, *phrases = reference.sentence_vectors(
            [text, *(each["keyword"] for each in found)], normalize_embeddings=True
        )
        scores = np.array([each["score"] for each in found])
        yield reference.compare("keyword scores", lambda: [scores], [np.stack(phrases) @ whole])
