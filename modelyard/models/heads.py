"""The heads that classify, tag, answer and fill in. Each is written once, and an encoder only names its layers."""

import sys
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeVar

from modelyard.errors import ModelError
from modelyard.graphs import Activation, Builder, Linear, Role, Value
from modelyard.models.encoder import EncoderModel
from modelyard.models.protocols import WANTED, MaskFiller, SequenceClassifier, SpanFinder, TokenClassifier
from modelyard.registry import MODELS
from modelyard.tasks import Tasks


class Head(NamedTuple):
    """The names of a head's layers, which run in this order: `dense`, `activation`, `norm`, `output`."""

    output: str
    dense: str | None = None
    activation: Activation | Literal["tanh"] = "tanh"
    norm: str | None = None
    epsilon: float = 1e-12
    pooling: Literal["cls", "mean"] = "cls"
    tied_to: str | None = None  # the table that stands in for an `output` that is not stored
    bias: str | None = None  # the tensor that stands in for its bias

    def __call__(self, g: Builder, x: Value, owner: EncoderModel) -> Value:
        table = self.output if g.has(f"{self.output}.weight") else self.tied_to
        if table is None or not (self.dense is None or g.has(f"{self.dense}.weight")):
            raise ModelError(
                f"{owner.repository.source} is not {owner.described_as}: its weights have no such head. "
                "Name a checkpoint that was trained for this task."
            )
        if self.dense:
            x = g.linear(x, self.dense, bias=g.has(f"{self.dense}.bias"))
            x = g.op("Tanh", x) if self.activation == "tanh" else g.activation(x, self.activation)
        if self.norm:
            x = g.layer_norm(x, self.norm, self.epsilon, bias=any(g.has(f"{self.norm}.{n}") for n in ("bias", "beta")))
        bias = next((g.weight(name) for name in (f"{self.output}.bias", self.bias) if name and g.has(name)), None)
        return g.linear(x, Linear(self.output, g.weight(f"{table}.weight"), bias))


class Backbone(EncoderModel):
    """An encoder that `register_encoder` gives every head. The names here are BERT's."""

    @property
    def sequence_head(self) -> Head:
        return Head("classifier", "pooler.dense")

    @property
    def token_head(self) -> Head:
        return Head("classifier")

    @property
    def span_head(self) -> Head:
        return Head("qa_outputs")

    @property
    def mask_head(self) -> Head:
        s, name = self.settings, "cls.predictions"
        transform = f"{name}.transform.dense", s.hidden_act, f"{name}.transform.LayerNorm", s.layer_norm_eps
        return Head(f"{name}.decoder", *transform, tied_to="embeddings.word_embeddings", bias=f"{name}.bias")


class _Sequences(SequenceClassifier, Backbone):
    input_names = ("input_ids", "token_type_ids")
    text_outputs = ("logits",)

    def outputs(self, g: Builder, hidden_states: Value) -> Mapping[str, Value]:
        head = self.sequence_head
        pooled = g.first(hidden_states, alone=True) if head.pooling == "cls" else g.mean(hidden_states)
        return {"logits": head(g.at(role=Role.UNQUANTISED), pooled, self)}


class _Tokens(TokenClassifier, Backbone):
    def outputs(self, g: Builder, hidden_states: Value) -> Mapping[str, Value]:
        return {"logits": self.token_head(g.at(role=Role.UNQUANTISED), hidden_states, self)}


class _Spans(SpanFinder, Backbone):
    input_names = ("input_ids", "token_type_ids")

    def outputs(self, g: Builder, hidden_states: Value) -> Mapping[str, Value]:
        return {"logits": self.span_head(g.at(role=Role.UNQUANTISED), hidden_states, self)}


class _Masks(MaskFiller, Backbone):
    input_names = ("input_ids", WANTED)
    text_outputs = ("logits",)

    def outputs(self, g: Builder, hidden_states: Value) -> Mapping[str, Value]:
        return {"logits": self.mask_head(g, g.marked(hidden_states, WANTED), self)}


_TASKS: dict[type[Backbone], tuple[str, ...]] = {
    _Sequences: (Tasks.text_classification, Tasks.text_ranking, Tasks.zero_shot_classification),
    _Tokens: (Tasks.token_classification,),
    _Spans: (Tasks.question_answering,),
    _Masks: (Tasks.fill_mask,),
}
_Class = TypeVar("_Class", bound=type[Backbone])


def register_encoder(*model_types: str) -> Callable[[_Class], _Class]:
    """Register an encoder for the embedding tasks, and a subclass with each head, such as `BertForMaskedLM`."""

    def register(cls: _Class) -> _Class:
        classes: dict[type, tuple[str, ...]] = {cls: (Tasks.feature_extraction, Tasks.sentence_embedding)}
        for head, tasks in _TASKS.items():
            headed = type(f"{cls.__name__}{head.head_suffix}", (head, cls), {"__module__": cls.__module__})
            setattr(sys.modules[cls.__module__], headed.__name__, headed)  # where pickle looks for it
            classes[headed] = tasks
        for each, tasks in classes.items():
            for task in tasks:
                for model_type in model_types:
                    MODELS.register_module(task, model_type, each)
        return cls

    return register
