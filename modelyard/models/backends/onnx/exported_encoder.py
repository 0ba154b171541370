"""A text encoder that ships only as an ONNX export, with its tokenizer."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from pydantic import ConfigDict, PositiveInt

from modelyard.config import Record, check
from modelyard.errors import ModelError
from modelyard.files import read_settings
from modelyard.models.backends.onnx.graph_encoder import run_encoder
from modelyard.models.choice import ONNX_TYPE
from modelyard.models.onnx_file import OnnxModel
from modelyard.models.protocols import Row, TextEncoder
from modelyard.models.source import CONFIG_NAME
from modelyard.registry import MODELS, known_keys
from modelyard.runtime.session import Array
from modelyard.tasks import Tasks

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_OUTPUTS = ("last_hidden_state", "token_embeddings", "hidden_states")  # Optimum's, sentence-transformers' and ours
_ONE_SCALE = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QAttention"}  # for the whole batch


class _Limits(Record):
    model_config = ConfigDict(extra="ignore")

    max_position_embeddings: PositiveInt = 8192
    vocab_size: PositiveInt = sys.maxsize


@MODELS.register_module(Tasks.feature_extraction, module_name=ONNX_TYPE)
@MODELS.register_module(Tasks.sentence_embedding, module_name=ONNX_TYPE)
class OnnxEncoder(TextEncoder, OnnxModel):
    @known_keys
    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        super().__init__(model_dir, device=device, **options)
        path = self.repository.folder / CONFIG_NAME
        self.checkpoint_config = read_settings(path, optional=True)
        self._limits = check(_Limits, self.checkpoint_config, origin=str(path), error=ModelError)
        self._output = self._hidden_states()
        # Otherwise padding, or another row's values, would change a text's result.
        self._batches = "attention_mask" in self.session.inputs and _ONE_SCALE.isdisjoint(
            name for _, name in self.outline.operators
        )

    @property
    def max_input_tokens(self) -> int:
        return self._limits.max_position_embeddings

    @property
    def vocabulary_size(self) -> int:
        return self._limits.vocab_size

    def run_batch(self, rows: Sequence[Row]) -> list[dict[str, Array]]:
        runs = [rows] if self._batches else [[row] for row in rows]
        outputs = [each[self._output] for run in runs for each in run_encoder(self.session, run, [self._output])]
        return [{"hidden_states": states.astype("float32", copy=False)} for states in outputs]

    def _hidden_states(self) -> str:
        inputs = [self.signature.inputs[name] for name in self.session.inputs]
        outputs = [name for name in _OUTPUTS if name in self.signature.outputs]
        if "input_ids" not in self.session.inputs or any(slot.name not in _INPUTS for slot in inputs):
            problem = "take input_ids, and at most attention_mask and token_type_ids beside it"
        elif any(isinstance(axis, int) for slot in inputs for axis in slot.shape or ()):
            problem = "take any number of texts, of any length"
        elif not outputs:
            problem = f"have one of the outputs {', '.join(_OUTPUTS)}"
        else:
            return outputs[0]
        raise ModelError(
            f"To encode text, {self.path} must {problem}. Run it as {Tasks.onnx_base}, or export it again.\n"
            f"The graph is {self.signature}"
        )
