"""The options of generation, under transformers' names."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from modelyard.config import Options, check
from modelyard.errors import InputError, ModelError, warn

DEFAULT_NEW_TOKENS = 256
MAX_SEQUENCES = 64  # that the engine runs at once, and so also the most beams
MAX_LOGPROBS = 20  # alternatives for each token

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p")
_FORBIDDING_KEYS = (
    "min_new_tokens",
    "min_length",
    "no_repeat_ngram_size",
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
)

# Keys of generation_config.json that would change the output, each with the value at which it does not.
_UNSUPPORTED: dict[str, Any] = {
    "constraints": None,
    "diversity_penalty": 0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_decoder_ids": None,
    "guidance_scale": 1,
    "max_time": None,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "sequence_bias": None,
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}

# These are not transformers' names. A `seed` in a checkpoint is left over from training.
_NOT_FROM_CHECKPOINTS = (
    "seed",
    "stop",
    "pad_token_id",  # accepted from callers, and unused: no sequence is padded
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "logprobs",
    "prompt_logprobs",
    "logprob_token_ids",
)
_OLD_DEFAULTS = {"max_length": 20, "num_return_sequences": 1}  # old checkpoints list these without meaning them

TokenIds = tuple[NonNegativeInt, ...]


class GenerationOptions(Options):
    max_new_tokens: PositiveInt | None = None
    max_length: PositiveInt | None = None
    min_new_tokens: NonNegativeInt | None = None
    min_length: NonNegativeInt = 0
    stop: tuple[Annotated[str, Field(min_length=1, max_length=1024)], ...] = Field((), max_length=256)
    eos_token_id: TokenIds = ()
    pad_token_id: int | None = None

    do_sample: bool | None = None
    temperature: float = Field(1.0, ge=0)
    top_k: NonNegativeInt = 50
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: NonNegativeInt | None = None

    num_beams: int = Field(1, ge=1, le=MAX_SEQUENCES)
    num_return_sequences: int = Field(1, ge=1, le=MAX_SEQUENCES)
    length_penalty: float = Field(1.0, ge=-32, le=32)
    early_stopping: bool | Literal["never"] = False

    repetition_penalty: float = Field(1.0, ge=1e-3, le=1e3)
    no_repeat_ngram_size: NonNegativeInt = 0
    bad_words_ids: tuple[Annotated[TokenIds, Field(min_length=1)], ...] = ()
    suppress_tokens: TokenIds = ()
    begin_suppress_tokens: TokenIds = ()
    forced_bos_token_id: NonNegativeInt | None = None
    forced_eos_token_id: TokenIds = ()

    prompt_lookup_num_tokens: NonNegativeInt = 15
    renormalize_logits: bool = False
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=4096)

    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    logprob_token_ids: TokenIds = Field((), max_length=256)

    @model_validator(mode="before")
    @classmethod
    def _none_is_the_default(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if value is not None}

    @field_validator("stop", "eos_token_id", "forced_eos_token_id", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str | int) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.samples and self.num_beams > 1:
            raise ValueError("beam search does not sample: drop num_beams, or the sampling options")
        if not self.samples and self.num_return_sequences > self.num_beams:
            raise ValueError(f"num_return_sequences={self.num_return_sequences} needs as many beams, or sampling")
        if self.logprob_token_ids and self.logprobs is None and self.prompt_logprobs is None:
            raise ValueError("logprob_token_ids needs logprobs or prompt_logprobs")
        return self

    @property
    def forbidding(self) -> list[str]:
        """The names of the options that are set, of those that rule tokens out."""
        return [name for name in _FORBIDDING_KEYS if getattr(self, name)]

    @property
    def samples(self) -> bool:
        implied = not self.model_fields_set.isdisjoint(_SAMPLING_KEYS)
        return self.temperature > 0 and (implied if self.do_sample is None else self.do_sample)

    def new_tokens_after(self, prompt_length: int) -> int:
        """The most tokens that may follow a prompt."""
        if self.max_new_tokens or self.max_length is None:
            return self.max_new_tokens or max(DEFAULT_NEW_TOKENS, self.least_tokens_after(prompt_length))
        if self.max_length <= prompt_length:
            raise InputError(
                f"The prompt has {prompt_length:,} tokens, and max_length={self.max_length} counts them. "
                "Raise it, or use max_new_tokens."
            )
        return self.max_length - prompt_length

    def least_tokens_after(self, prompt_length: int) -> int:
        return self.min_length - prompt_length if self.min_new_tokens is None else self.min_new_tokens

    @classmethod
    def overlay(cls, lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
        """A choice of length or of method replaces one made at a lower level, even under another name."""
        merged = dict(lower)
        given = {key: value for key, value in upper.items() if value is not None}
        for rivals in (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")):
            if given.keys() & rivals:
                merged = {key: value for key, value in merged.items() if key not in rivals}
        if given.get("do_sample", given.keys() & _SAMPLING_KEYS and given.get("temperature") != 0):
            merged = {key: value for key, value in merged.items() if key not in ("do_sample", "num_beams")}
            if merged.get("temperature") == 0:
                del merged["temperature"]
        elif given.get("num_beams", 1) != 1:
            merged["do_sample"] = False
        # None lifts a lower level's value. Lifting do_sample would make a checkpoint's temperature imply sampling.
        return {**merged, **{key: value for key, value in upper.items() if key in given or key != "do_sample"}}

    @classmethod
    def of_checkpoint(cls, settings: Mapping[str, Any], origin: str) -> dict[str, Any]:
        """The options that a checkpoint's generation settings stand for. Warns of those that cannot be honoured."""
        if lost := [key for key, neutral in _UNSUPPORTED.items() if settings.get(key) not in (None, neutral)]:
            warn(f"{origin} sets {', '.join(lost)}, which modelyard does not apply. Results may differ.")
        keys = [key for key in GenerationOptions.model_fields if key not in _NOT_FROM_CHECKPOINTS]
        values = {key: settings[key] for key in keys if settings.get(key) not in (None, _OLD_DEFAULTS.get(key))}
        if settings.get("stop_strings"):
            values["stop"] = settings["stop_strings"]
        if values.get("do_sample") and values.get("num_beams", 1) != 1:
            warn(f"{origin} asks for beam search with sampling. modelyard runs the beam search without it.")
            values["do_sample"] = False
        values.setdefault("do_sample", False)  # a checkpoint's temperature, unlike a caller's, implies nothing
        check(GenerationOptions, values, origin=origin, error=ModelError)
        return values
