"""feature-extraction: an encoder's last hidden state for each token."""

from typing import Any, TypedDict

import numpy as np

from modelyard.graphs.graph import Array
from modelyard.pipelines.encoding import EncodingPipeline, Texts
from modelyard.pipelines.lengths import InputFitter, InputLengthOptions
from modelyard.preprocessors.base import steps_of
from modelyard.preprocessors.text.preprocessor import tokenize
from modelyard.registry import register_task
from modelyard.tasks import Inputs, OutputKeys, Tasks


class Features(TypedDict):
    text_embedding: Array  # [tokens, hidden]
    truncated: bool


@register_task(
    Tasks.feature_extraction,
    default_model="google-t5/t5-small",
    input=Inputs.TEXT,
    result_keys=(OutputKeys.TEXT_EMBEDDING,),
    priority=1,
)
class FeatureExtractionPipeline(EncodingPipeline):
    Options = InputLengthOptions

    def take_model(self) -> None:
        super().take_model()
        self._fit = InputFitter(self.model, self.tokenizer)

    def preprocess(self, inputs: Any, options: InputLengthOptions) -> Texts:
        tokens, truncated = self._fit(tokenize(steps_of(self.preprocessor), inputs), options)
        return Texts((np.array(tokens),), truncated)

    def postprocess(self, outputs: Texts) -> Features:
        return {"text_embedding": outputs.rows[0], "truncated": outputs.truncated}
