"""Any causal, sequence-to-sequence or encoder architecture that transformers has."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from modelyard.errors import ModelError, warn
from modelyard.graphs.graph import Array
from modelyard.models.backends.pytorch.checkpoint import TransformersModel, known_as
from modelyard.models.backends.pytorch.decoder import TorchDecoder
from modelyard.models.backends.pytorch.library import blamed
from modelyard.models.backends.pytorch.placement import import_torch
from modelyard.models.choice import TORCH_TYPE
from modelyard.models.protocols import (
    WANTED,
    Generator,
    MaskFiller,
    Row,
    Seq2Seq,
    SequenceClassifier,
    SpanFinder,
    TextEncoder,
    TokenClassifier,
    check_finite,
)
from modelyard.registry import MODELS
from modelyard.runtime.process import Owner
from modelyard.tasks import Tasks

RUN_TOKENS = 2048  # of one run of an encoder, which bounds its memory


class TransformersGenerator(Generator, TransformersModel):
    def loaded(self) -> None:
        if unused := self.unused_weights:
            warn(f"{self.model_dir} has {len(unused)} tensor(s), such as {unused[0]!r}, that generation does not use.")
        self.checkpoint_config = self.module.config.to_dict() | self.checkpoint_config  # with its class's defaults
        self.vocabulary_size = len(self.module.get_input_embeddings().weight)
        self._positions = self.positions("decoder"), self.positions("encoder")
        self.start_engine()
        self.generation_defaults.setdefault("prompt_lookup_num_tokens", 0)  # not every cache can take a draft back

    @property
    def max_positions(self) -> int:
        return self._positions[0]

    def new_decoder(self) -> TorchDecoder:
        return TorchDecoder(self.module)


@MODELS.register_module(Tasks.text_generation, module_name=TORCH_TYPE)
class TransformersCausal(TransformersGenerator):
    kind = "a causal language model"
    encoder_decoder = False

    @classmethod
    def auto_class(cls, config: Mapping[str, Any]) -> str | None:
        # transformers would also make one of BERT, which looks ahead, and of the half of BART that cannot read.
        masked = known_as(config, "MODEL_FOR_MASKED_LM_MAPPING") and not (
            config.get("is_decoder") or config.get("causal")
        )
        fits = known_as(config, "MODEL_FOR_CAUSAL_LM_MAPPING") and not masked and not config.get("is_encoder_decoder")
        return "AutoModelForCausalLM" if fits else None


@MODELS.register_module(Tasks.text2text_generation, module_name=TORCH_TYPE)
class TransformersSeq2Seq(TransformersGenerator, Seq2Seq):
    kind = "a sequence-to-sequence model"
    encoder_decoder = True

    @property
    def max_input_tokens(self) -> int:
        return self._positions[1]

    @classmethod
    def auto_class(cls, config: Mapping[str, Any]) -> str | None:
        return "AutoModelForSeq2SeqLM" if known_as(config, "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING") else None


@MODELS.register_module(Tasks.feature_extraction, module_name=TORCH_TYPE)
@MODELS.register_module(Tasks.sentence_embedding, module_name=TORCH_TYPE)
class TransformersEncoder(TextEncoder, TransformersModel):
    """The hidden states of an encoder, of the encoder of an encoder-decoder, or of a decoder-only model."""

    kind = "a text encoder"
    encoder_decoder = None

    def loaded(self) -> None:
        if self.module.main_input_name != "input_ids":
            raise ModelError(f"{self.model_dir} holds a {type(self.module).__name__}, which does not read text.")
        self._limits = self.positions("encoder"), len(self.module.get_input_embeddings().weight)
        if self.module.config.is_encoder_decoder and not self.head_suffix:
            self._module = self.module.get_encoder()
        self._process = Owner()

    @property
    def max_input_tokens(self) -> int:
        return self._limits[0]

    @property
    def vocabulary_size(self) -> int:
        return self._limits[1]

    @classmethod
    def auto_class(cls, config: Mapping[str, Any]) -> str | None:
        if known_as(config, "MODEL_FOR_TEXT_ENCODING_MAPPING"):
            return "AutoModelForTextEncoding"
        return "AutoModel" if known_as(config, "MODEL_MAPPING") else None

    def needs(self, tensor: str) -> bool:
        has_decoder = self.checkpoint_config.get("is_encoder_decoder")
        return not tensor.startswith(("pooler.", "decoder.") if has_decoder else "pooler.")

    def run_batch(self, rows: Sequence[Row]) -> list[dict[str, Array]]:
        """Only rows of one length run together, since padding changes the result in some architectures."""
        self._process.check()
        lengths, states = [len(row["input_ids"]) for row in rows], dict[int, Array]()
        for length in set(lengths):
            places, count = [place for place, each in enumerate(lengths) if each == length], RUN_TOKENS // length or 1
            for start in range(0, len(places), count):
                run = places[start : start + count]
                states.update(zip(run, map(np.copy, self._run([rows[place] for place in run])), strict=True))
        return [{self.output_names[0]: states[place]} for place in range(len(rows))]

    def _run(self, rows: Sequence[Row]) -> list[Array]:
        torch, module = import_torch(), self.module
        # A model with one type of token has no row for the second text's.
        typed = "token_type_ids" in rows[0] and getattr(module.config, "type_vocab_size", 0) > 1
        with blamed(f"{type(module).__name__} failed"), torch.inference_mode():
            inputs = {
                name: torch.tensor(np.array([row[name] for row in rows], np.int64), device=self.device)
                for name in ("input_ids", "token_type_ids")[: 1 + typed]
            }
            outputs = module(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]), return_dict=True)
            values: Array = self.read(outputs).float().cpu().numpy()
        check_finite(values)
        return [
            each[np.array(row[WANTED], bool)] if WANTED in row else each for row, each in zip(rows, values, strict=True)
        ]

    @staticmethod
    def read(outputs: Any) -> Any:
        """The tensor that this class gives, among the outputs of transformers' model."""
        return outputs.last_hidden_state


class _Headed(TransformersEncoder):
    mapping: ClassVar[str]  # in transformers, from configs to the models with this head

    @classmethod
    def auto_class(cls, config: Mapping[str, Any]) -> str | None:
        return f"AutoModel{cls.head_suffix}" if known_as(config, f"MODEL_FOR_{cls.mapping}_MAPPING") else None

    def needs(self, tensor: str) -> bool:
        return True

    @staticmethod
    def read(outputs: Any) -> Any:
        return outputs.logits


@MODELS.register_module(Tasks.text_classification, module_name=TORCH_TYPE)
@MODELS.register_module(Tasks.text_ranking, module_name=TORCH_TYPE)
@MODELS.register_module(Tasks.zero_shot_classification, module_name=TORCH_TYPE)
class TransformersSequenceClassifier(SequenceClassifier, _Headed):
    kind, mapping = SequenceClassifier.described_as, "SEQUENCE_CLASSIFICATION"

    def run_batch(self, rows: Sequence[Row]) -> list[dict[str, Array]]:
        """A decoder finds its last token by the padding token. Without one, it takes a single row."""
        if self.checkpoint_config.get("pad_token_id") is None and len(rows) > 1:
            return [self.run_batch([row])[0] for row in rows]
        return super().run_batch(rows)


@MODELS.register_module(Tasks.token_classification, module_name=TORCH_TYPE)
class TransformersTokenClassifier(TokenClassifier, _Headed):
    kind, mapping = TokenClassifier.described_as, "TOKEN_CLASSIFICATION"


@MODELS.register_module(Tasks.fill_mask, module_name=TORCH_TYPE)
class TransformersMaskFiller(MaskFiller, _Headed):
    kind, mapping = MaskFiller.described_as, "MASKED_LM"


@MODELS.register_module(Tasks.question_answering, module_name=TORCH_TYPE)
class TransformersSpanFinder(SpanFinder, _Headed):
    kind, mapping = SpanFinder.described_as, "QUESTION_ANSWERING"

    @staticmethod
    def read(outputs: Any) -> Any:
        return import_torch().stack([outputs.start_logits, outputs.end_logits], dim=-1)


def torch_twin(model: TextEncoder) -> type[TransformersEncoder]:
    """The class of this backend that has the same head."""
    return next((cls for cls in _Headed.__subclasses__() if cls.head_suffix == model.head_suffix), TransformersEncoder)
