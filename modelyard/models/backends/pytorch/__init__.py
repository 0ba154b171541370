"""The torch backend. Only `module` imports torch when it is itself imported."""

from modelyard.models.backends.pytorch.auto_models import TransformersCausal, TransformersEncoder, TransformersSeq2Seq

__all__ = ["TransformersCausal", "TransformersEncoder", "TransformersSeq2Seq"]
