"""feature-extraction: an encoder's last hidden state for each token."""

from typing import Any, TypedDict

import numpy as np

from modelyard.graphs.graph import Array
from modelyard.pipelines.encoding import EncodingPipeline, Texts
from modelyard.pipelines.lengths import InputFitter, InputLengthOptions
from modelyard.preprocessors.base import steps_of
from modelyard.preprocessors.text.preprocessor import tokenize
from modelyard.registry import PIPELINES
from modelyard.tasks import Tasks


class Features(TypedDict):
    text_embedding: Array  # [tokens, hidden]
    truncated: bool


@PIPELINES.register_module(Tasks.feature_extraction, module_name=Tasks.feature_extraction)
class FeatureExtractionPipeline(EncodingPipeline):
    Options = InputLengthOptions

    def __init__(self, model: Any = None, preprocessor: Any = None, device: str | None = None, **options: Any) -> None:
        super().__init__(model, preprocessor, device, **options)
        self._fit = InputFitter(self.model, self.tokenizer)

    def preprocess(self, inputs: Any, options: InputLengthOptions) -> Texts:
        tokens, truncated = self._fit(tokenize(steps_of(self.preprocessor), inputs), options)
        return Texts((np.array(tokens),), truncated)

    def postprocess(self, outputs: Texts) -> Features:
        return {"text_embedding": outputs.rows[0], "truncated": outputs.truncated}
