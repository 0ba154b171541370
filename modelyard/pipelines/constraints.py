"""The options that give an answer its form: a schema, a regex, choices or a grammar."""

import json
import warnings
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from modelyard.errors import PipelineError
from modelyard.generation import GenerationOptions
from modelyard.preprocessors.text.grammars import MAX_GRAMMAR_CHARACTERS, Lark

FORMS = ("schema", "regex", "choices", "grammar")

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", 'Field name "schema"')  # it hides a method that pydantic has deprecated

    class ConstrainedOptions(GenerationOptions):
        schema: Any = None
        regex: str | None = Field(None, max_length=MAX_GRAMMAR_CHARACTERS)
        choices: tuple[Annotated[str, Field(min_length=1)], ...] | None = Field(None, min_length=1)
        grammar: str | None = Field(None, max_length=MAX_GRAMMAR_CHARACTERS)

        @field_validator("schema")
        @classmethod
        def _is_a_schema(cls, schema: Any) -> Any:
            if not (isinstance(schema, Mapping) or _is_model(schema)):
                raise ValueError("should be a JSON Schema as a mapping, or a Pydantic model")
            if isinstance(schema, Mapping) and "type" not in schema and isinstance(schema.get("schema"), Mapping):
                raise ValueError("should be the JSON Schema itself, which this mapping has under its key 'schema'")
            return schema

        @model_validator(mode="after")
        def _one_form(self) -> Self:
            if len(given := [name for name in FORMS if getattr(self, name) is not None]) > 1:
                raise ValueError(f"give {given[0]} or {given[1]}, not both")
            return self

        @classmethod
        def overlay(cls, lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
            """A form replaces one that was chosen at a lower level."""
            replaced = FORMS if any(upper.get(name) is not None for name in FORMS) else ()
            return super().overlay({key: value for key, value in lower.items() if key not in replaced}, upper)

        @property
        def form(self) -> str | None:
            """The name of the option that is set."""
            return next((name for name in FORMS if getattr(self, name) is not None), None)


def answer_grammar(lark: Lark, options: ConstrainedOptions) -> str | None:
    if options.schema is not None:
        return lark.schema(options.schema.model_json_schema() if _is_model(options.schema) else dict(options.schema))
    if options.regex is not None:
        return lark.regex(options.regex)
    if options.choices is not None:
        return lark.choices(options.choices)
    return None if options.grammar is None else lark.grammar(options.grammar)


def parse(schema: Any, text: str) -> Any:
    """The value of a whole answer."""
    try:
        return schema.model_validate_json(text) if _is_model(schema) else json.loads(text)
    except ValidationError as error:
        raise PipelineError(
            f"The answer fits the JSON Schema of {schema.__name__}, but not its validators: {error}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise PipelineError(f"The answer cannot be read as JSON: {error}") from error


def _is_model(schema: Any) -> bool:
    return isinstance(schema, type) and issubclass(schema, BaseModel)
