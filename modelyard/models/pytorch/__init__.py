"""The torch backend. Only `module` imports torch when it is itself imported."""

from modelyard.models.pytorch.architectures import TransformersCausal, TransformersEncoder, TransformersSeq2Seq

__all__ = ["TransformersCausal", "TransformersEncoder", "TransformersSeq2Seq"]
