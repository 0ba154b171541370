"""The options of speech recognition."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, field_validator

from modelyard.generation.options import MAX_SEQUENCES
from modelyard.preprocessors.audio import Excerpt
from modelyard.preprocessors.audio.languages import code_of


class SpeechOptions(Excerpt):
    language: str | None = None
    multilingual: bool = False
    translate: bool = False
    initial_prompt: str | None = Field(None, max_length=100_000)
    condition_on_prev_tokens: bool = False
    timestamps: bool | Literal["word"] = True
    max_duration: PositiveFloat | None = None

    num_beams: int = Field(1, ge=1, le=MAX_SEQUENCES)
    repetition_penalty: float = Field(1.0, gt=0)
    no_repeat_ngram_size: NonNegativeInt = 0

    temperature: tuple[Annotated[float, Field(ge=0)], ...] = Field(
        (0.0, 0.2, 0.4, 0.6, 0.8, 1.0), min_length=1, max_length=16
    )
    best_of: int = Field(5, ge=1, le=MAX_SEQUENCES)
    seed: NonNegativeInt | None = None
    compression_ratio_threshold: PositiveFloat | None = 2.4
    logprob_threshold: float | None = -1.0
    no_speech_threshold: Annotated[float, Field(ge=0, le=1)] | None = 0.6

    @field_validator("language")
    @classmethod
    def _as_code(cls, language: str | None) -> str | None:
        return None if language in (None, "auto") else code_of(str(language))

    @field_validator("temperature", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, int | float) else value
