"""Any causal, sequence-to-sequence or encoder architecture that transformers has."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelyard.errors import ModelError, warn
from modelyard.files import read_settings
from modelyard.generation import Engine, Feed, GenerationOptions
from modelyard.generation.decoder import Logits
from modelyard.graphs.graph import Array
from modelyard.hub import Repository
from modelyard.models.backends.onnx.graph_generator import GENERATION_CONFIG_NAME
from modelyard.models.backends.pytorch.checkpoint import NAME, TransformersModel, known_as
from modelyard.models.backends.pytorch.decoder import TorchDecoder
from modelyard.models.backends.pytorch.library import blamed
from modelyard.models.backends.pytorch.placement import import_torch
from modelyard.models.sentence_head import sentence_files
from modelyard.registry import MODELS
from modelyard.runtime.process import Owner
from modelyard.tasks import Tasks

RUN_TOKENS = 2048  # of one run of an encoder, which bounds its memory


class TransformersGenerator(TransformersModel):
    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        super().__init__(model_dir, device=device, **options)
        if unused := self.unused_weights:
            warn(f"{model_dir} has {len(unused)} tensor(s), such as {unused[0]!r}, that generation does not use.")
        own = read_settings(Path(model_dir, GENERATION_CONFIG_NAME), optional=True)
        self.generation_config = own or self.module.config.to_dict() | self.checkpoint_config
        defaults = GenerationOptions.of_checkpoint(self.generation_config, f"The generation config of {model_dir}")
        self.generation_defaults = {"prompt_lookup_num_tokens": 0, **defaults}  # not every cache can take a draft back
        self.vocabulary_size = len(self.module.get_input_embeddings().weight)
        self.max_positions = self.positions("decoder")
        self.engine = Engine(TorchDecoder(self.module))

    @classmethod
    def side_files(cls, repository: Repository) -> list[str]:
        return [*super().side_files(repository), GENERATION_CONFIG_NAME]

    def batch_logits(self, rows: Sequence[Sequence[int]], sources: Sequence[Sequence[int] | None]) -> list[Logits]:
        """The logits after each token of each sequence: [tokens, vocabulary]. `sources` are for the encoder, if any."""
        decoder = TorchDecoder(self.module)
        return [
            decoder.step([Feed(slot, row, len(row))]) for slot, row in zip(decoder.open(sources), rows, strict=True)
        ]

    def close(self) -> None:
        self.engine.close()
        super().close()


@MODELS.register_module(Tasks.text_generation, module_name=NAME)
class TransformersCausal(TransformersGenerator):
    kind = "a causal language model"
    tasks = (Tasks.text_generation,)
    encoder_decoder = False

    @classmethod
    def auto_class(cls, config: Mapping[str, Any]) -> str | None:
        # transformers would also make one of BERT, which looks ahead, and of the half of BART that cannot read.
        masked = known_as(config, "MODEL_FOR_MASKED_LM_MAPPING") and not (
            config.get("is_decoder") or config.get("causal")
        )
        fits = known_as(config, "MODEL_FOR_CAUSAL_LM_MAPPING") and not masked and not config.get("is_encoder_decoder")
        return "AutoModelForCausalLM" if fits else None


@MODELS.register_module(Tasks.text2text_generation, module_name=NAME)
class TransformersSeq2Seq(TransformersGenerator):
    kind = "a sequence-to-sequence model"
    tasks = (Tasks.text2text_generation,)
    encoder_decoder = True

    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        super().__init__(model_dir, device=device, **options)
        self.max_input_tokens = self.positions("encoder")
        levels = self.generation_config, self.checkpoint_config
        stated = [settings.get(key) for key in ("decoder_start_token_id", "bos_token_id") for settings in levels]
        if not (tokens := [token for token in stated if isinstance(token, int)]):
            raise ModelError(f"{model_dir} has no decoder_start_token_id in its config.json.")
        self.start_token = tokens[0]

    @classmethod
    def auto_class(cls, config: Mapping[str, Any]) -> str | None:
        return "AutoModelForSeq2SeqLM" if known_as(config, "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING") else None


@MODELS.register_module(Tasks.feature_extraction, module_name=NAME)
@MODELS.register_module(Tasks.sentence_embedding, module_name=NAME)
class TransformersEncoder(TransformersModel):
    """The hidden states of an encoder, of the encoder of an encoder-decoder, or of a decoder-only model."""

    kind = "a text encoder"
    tasks = (Tasks.feature_extraction, Tasks.sentence_embedding)
    encoder_decoder = None

    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        super().__init__(model_dir, device=device, **options)
        if self.module.main_input_name != "input_ids":
            raise ModelError(f"{model_dir} holds a {type(self.module).__name__}, which does not read text.")
        self.max_input_tokens = self.positions("encoder")
        self.vocabulary_size = len(self.module.get_input_embeddings().weight)
        if self.module.config.is_encoder_decoder:
            self._module = self.module.get_encoder()
        self._process = Owner()

    @classmethod
    def auto_class(cls, config: Mapping[str, Any]) -> str | None:
        if known_as(config, "MODEL_FOR_TEXT_ENCODING_MAPPING"):
            return "AutoModelForTextEncoding"
        return "AutoModel" if known_as(config, "MODEL_MAPPING") else None

    def needs(self, tensor: str) -> bool:
        has_decoder = self.checkpoint_config.get("is_encoder_decoder")
        return not tensor.startswith(("pooler.", "decoder.") if has_decoder else "pooler.")

    @classmethod
    def side_files(cls, repository: Repository) -> list[str]:
        return [*super().side_files(repository), *sentence_files(repository)]

    def forward(self, rows: Sequence[Sequence[int]]) -> list[Array]:
        """For each list of token ids, its last hidden states: [tokens, hidden].

        Only rows of one length run together, since padding changes the result in some architectures.
        """
        self._process.check()
        states: dict[int, Array] = {}
        for length in {len(row) for row in rows}:
            places, count = [place for place, row in enumerate(rows) if len(row) == length], RUN_TOKENS // length or 1
            for start in range(0, len(places), count):
                run = places[start : start + count]
                states.update(zip(run, map(np.copy, self._run([rows[place] for place in run])), strict=True))
        return [states[place] for place in range(len(rows))]

    def _run(self, rows: Sequence[Sequence[int]]) -> Array:
        torch, module = import_torch(), self.module
        with blamed(f"{type(module).__name__} failed"), torch.inference_mode():
            ids = torch.tensor(np.array(rows, np.int64), device=self.device)
            outputs = module(input_ids=ids, attention_mask=torch.ones_like(ids), return_dict=True)
            states: Array = outputs.last_hidden_state.float().cpu().numpy()
        if not np.isfinite(states).all():
            raise ModelError("The encoder's output is not finite. Its weights are damaged, or overflow in fp16.")
        return states
