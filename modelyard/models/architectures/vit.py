"""The Vision Transformer."""

from typing import Literal

from modelyard.graphs import Builder, Value
from modelyard.models.image_encoder import ImageFeatures, ImageHead
from modelyard.models.patch_encoder import PatchEncoder, PatchSettings
from modelyard.registry import MODELS
from modelyard.tasks import Tasks


class ViTSettings(PatchSettings):
    layer_norm_eps: float = 1e-12
    pooler_act: Literal["tanh"] = "tanh"


class ViT(PatchEncoder):
    Settings = ViTSettings
    settings: ViTSettings
    weights_prefix = "vit."
    unused_weights = ("embeddings.mask_token", "pooler.*")

    def mlp(self, g: Builder, x: Value) -> Value:
        x = g.activation(g.linear(x, "intermediate.dense", bias=True), self.settings.hidden_act)
        return g.linear(x, "output.dense", bias=True)

    def block(self, g: Builder, x: Value, class_only: bool) -> Value:
        epsilon = self.settings.layer_norm_eps
        attended = self.attend(g.at("attention.attention"), g.layer_norm(x, "layernorm_before", epsilon))
        if class_only:
            x, attended = self.class_tokens(g, x), self.class_tokens(g, attended)
        x = x + g.linear(attended, "attention.output.dense", bias=True)
        return x + self.mlp(g, g.layer_norm(x, "layernorm_after", epsilon))

    def encode(self, g: Builder, pixels: Value, class_only: bool = False) -> Value:
        """With `class_only`, the patches are dropped after the last attention, where nothing reads them any more."""
        s, e = self.settings, g.at("embeddings")
        x = self.embed(e, pixels, e.weight("position_embeddings")[0])
        for layer in range(s.num_hidden_layers):
            x = self.block(g.at(f"encoder.layer.{layer}"), x, class_only and layer == s.num_hidden_layers - 1)
        return g.layer_norm(x, "layernorm", s.layer_norm_eps)

    def pool(self, g: Builder, hidden_states: Value) -> Value:
        x = self.class_tokens(g, hidden_states)
        # Classifiers are saved without the pooler, and transformers then pools with random weights.
        return g.op("Tanh", g.linear(x, "pooler.dense", bias=True)) if g.has("pooler.dense.weight") else x

    def summarise(self, g: Builder, pixels: Value) -> Value:
        return self.encode(g, pixels, class_only=True)


@MODELS.register_module(Tasks.image_feature_extraction, module_name="vit")
class ViTEncoder(ImageFeatures, ViT):
    pass


@MODELS.register_module(Tasks.image_classification, module_name="vit")
class ViTClassifier(ImageHead, ViT):
    pass
