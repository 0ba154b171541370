"""RoBERTa, XLM-RoBERTa and CamemBERT: BERT with other positions and other heads."""

from typing import ClassVar

from pydantic import NonNegativeInt

from modelyard.graphs import Builder, Value
from modelyard.models import Head, Settings, register_encoder
from modelyard.models.architectures.bert import Bert, BertSettings


class RobertaSettings(BertSettings):
    pad_token_id: NonNegativeInt = 1


@register_encoder("roberta", "xlm-roberta", "camembert")
class Roberta(Bert):
    Settings: ClassVar[type[Settings]] = RobertaSettings
    settings: RobertaSettings
    weights_prefix = "roberta."
    unused_weights = (*Bert.unused_weights, "lm_head.*")

    @property
    def max_input_tokens(self) -> int:
        return self.settings.max_position_embeddings - self.settings.pad_token_id - 1

    def positions(self, g: Builder) -> Value:
        return g.positions_after(self.settings.pad_token_id)

    @property
    def sequence_head(self) -> Head:
        return Head("classifier.out_proj", "classifier.dense")

    @property
    def mask_head(self) -> Head:
        transform = Head("lm_head.decoder", "lm_head.dense", "gelu", "lm_head.layer_norm", self.settings.layer_norm_eps)
        return transform._replace(tied_to="embeddings.word_embeddings", bias="lm_head.bias")
