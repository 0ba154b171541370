"""The parameters that the routes that generate text share, and the pipeline's options that they stand for."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveInt

from modelyard.server import bounds
from modelyard.server.bodies import Parameters
from modelyard.server.bounds import Limits
from modelyard.server.errors import ApiError
from modelyard.server.served import Served

LABEL = "A label. It changes nothing, and is not kept."

_SEEDS = 2**64
_UNSET = -1  # what vLLM's and llama.cpp's clients send for any seed, and for no top_k
_PASSED_ON = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}

_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_StopList = Annotated[list[_Stop], Field(max_length=256)]
_Stops = Annotated[
    _StopList,
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=_Stop | _StopList),
]
_Biases = Annotated[
    dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=bounds.MAX_OPTION_VALUES),
]


class StreamOptions(Parameters):
    neutral = {"include_obfuscation": (False,)}

    include_usage: bool | None = None


class Sampling(Parameters):
    model: str
    temperature: float | None = Field(None, ge=0, le=2, description="Unset, the pipeline decides. 0 is greedy.")
    top_p: float | None = Field(None, ge=0, le=1)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: _Biases | None = Field(None, description="By the ids of the model's own tokenizer.")
    seed: int | None = Field(None, ge=-_SEEDS // 2, lt=_SEEDS, description="-1 is the same as none.")
    stop: _Stops | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = Field(None, description=LABEL)

    # Beyond OpenAI's, under the names that vLLM gives them.
    top_k: int | None = Field(None, ge=_UNSET, description="0 and -1 keep all tokens.")
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    min_tokens: int | None = Field(None, ge=0)

    def options(self, served: Served, limits: Limits, length: str) -> dict[str, Any]:
        """The pipeline's options. `length` is the parameter that bounds the new tokens."""
        if self.stream_options and not self.stream:
            raise ApiError("'stream_options' needs 'stream' to be true.", "stream_options")
        options = self.model_dump(include=_PASSED_ON, exclude_none=True)
        if self.top_k == _UNSET:  # it asks for nothing, and so must not turn sampling on
            del options["top_k"]
            options |= {"top_k": 0} if options.keys() & {"temperature", "top_p", "min_p"} or served.samples else {}
        for param, option in ((length, "max_new_tokens"), ("min_tokens", "min_new_tokens")):
            if (count := getattr(self, param)) is not None:
                bounds.check_new_tokens(count, limits, param)
                options[option] = count
        biases = self.logit_bias
        steering = {
            "frequency_penalty": self.frequency_penalty,
            "presence_penalty": self.presence_penalty,
            "logit_bias": None if biases is None else {int(id): bias for id, bias in biases.items()},
        }
        return options | with_effect(steering, served) | ({"stop": self.stop} if self.stop else {})

    def seeds(self) -> list[dict[str, int]]:
        """The option that sets each choice apart."""
        if self.seed is None or self.seed == _UNSET:
            return [{}] * self.choices
        return [{"seed": (self.seed + place) % _SEEDS} for place in range(self.choices)]

    @property
    def choices(self) -> int:
        return 1


class Generation(Sampling):
    """Of a route whose answer has `choices`."""

    n: PositiveInt | None = None

    @property
    def choices(self) -> int:
        return self.n or 1


def with_effect(options: Mapping[str, Any], served: Served) -> dict[str, Any]:
    """A zero or an empty value is passed on only to undo the config's, since a plugin may not know the option."""
    return {key: value for key, value in options.items() if value or (value is not None and key in served.defaults)}
