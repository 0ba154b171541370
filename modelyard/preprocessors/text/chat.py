"""Conversations, rendered by a checkpoint's chat template in Jinja's sandbox."""

import contextlib
import functools
import itertools
import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from modelyard.errors import InputError, ModelError
from modelyard.preprocessors.text.tokenizer import MAX_CHARACTERS, Tokenizer, any_of

MAX_DEPTH = 32
MAX_VALUES = 200_000

_TAG = re.compile(r"<.+>|\[.+\]")  # other added tokens are words, or runs of spaces

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._folder = folder
        self._tokenizer = tokenizer

    def encode(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> tuple[str, list[int]]:
        """The prompt that asks for the next reply, and its tokens. The template alone decides on special tokens.

        A message or a document may spell one, as `<|im_end|>`. That stays text, or its author could end the turn and
        speak as the system. Such spellings are broken by a mark until the template's own special tokens are found.
        The same goes for the template's markers that the tokenizer does not call special.
        """
        tokenizer, mark = self._tokenizer, f"{secrets.randbits(128):039}"  # digits pass through JSON and repr unchanged

        def disarmed(value: Any, role: str = "") -> Any:
            # The model's own messages, and its instructions, rightly hold tags such as <think> and <tool_call>.
            pattern = self._turn_pattern if role in ("assistant", "system") else self._marker_pattern
            return _plain(value, functools.partial(pattern.sub, lambda found: found[0][0] + mark + found[0][1:]), seen)

        seen = itertools.count(1)
        checked = [_checked(message, place) for place, message in enumerate(messages)]
        prompt = self._render([disarmed(message, message["role"]) for message in checked], disarmed(variables))
        if mark not in prompt:
            return prompt, tokenizer.encode(prompt, add_special_tokens=False)
        ids = []
        for piece in self._marker_pattern.split(prompt):
            marker = self._markers.get(piece)
            ids += self._encode_literally(piece.replace(mark, "")) if marker is None else [marker]
        return prompt.replace(mark, ""), ids

    @functools.cached_property
    def _markers(self) -> dict[str, int]:
        """The special tokens, and the added tags that the template writes."""
        written, added = " ".join([*self.sources.values(), self._plain_turns]), self._tokenizer.added_ids
        return {
            tag: id for tag, id in added.items() if _TAG.fullmatch(tag) and tag in written
        } | self._tokenizer.special_ids

    @functools.cached_property
    def _marker_pattern(self) -> re.Pattern[str]:
        return any_of(self._markers)

    @functools.cached_property
    def _turn_pattern(self) -> re.Pattern[str]:
        return any_of(tag for tag in self._markers if tag in self._tokenizer.special_ids or tag in self._plain_turns)

    @functools.cached_property
    def _plain_turns(self) -> str:
        """A conversation with no thoughts and no tools, in which every marker is that of a turn."""
        for roles in (("system", "user", "assistant", "user"), ("user", "assistant", "user")):
            with contextlib.suppress(InputError):  # some templates refuse a system message
                return self._render(
                    [{"role": role, "content": "a"} for role in roles], {"add_generation_prompt": False}
                )
        return ""

    @functools.cached_property
    def _encode_literally(self) -> Callable[[str], list[int]]:
        ordinary = self._markers.keys() - self._tokenizer.special_ids.keys()
        return self._tokenizer.literal_encoder(ordinary) if ordinary else self._tokenizer.encode_literally

    def _render(self, messages: list[Any], variables: Mapping[str, Any]) -> str:
        from modelyard.preprocessors.text.metered_sandbox import metered

        if "messages" in variables:
            raise InputError("chat_template_kwargs cannot set 'messages'. They are the input.")
        if variables.get("continue_final_message"):  # transformers does this outside the template
            raise InputError(
                "continue_final_message is not supported. Render the prompt yourself, and pass it as text."
            )
        templates = self._templates
        template = templates.get("default" if variables.get("tools") is None else "tool_use", templates.get("default"))
        if template is None:
            raise InputError("This model has no chat template. Give it text, or choose an instruction-tuned model.")
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **self._tokenizer.named_tokens}
        pieces, length = [], 0
        try:
            with metered():
                for piece in template.generate({**defaults, **variables, "messages": messages}):
                    pieces.append(piece)
                    if (length := length + len(piece)) > MAX_CHARACTERS:
                        raise ValueError(f"the prompt passes the limit of {MAX_CHARACTERS:,} characters")
        except Exception as error:
            raise InputError(f"The model's chat template refused the conversation: {error}") from error
        return "".join(pieces)

    @functools.cached_property
    def sources(self) -> dict[str, str]:
        """The templates' text, by name."""
        files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
        try:
            source = self._tokenizer.config.get("chat_template")
            found = (
                {each["name"]: each["template"] for each in source} if isinstance(source, list) else {"default": source}
            )
            if (self._folder / files["default"]).exists():
                paths = {key: self._folder / name for key, name in files.items()}
                found = {key: path.read_text("utf-8-sig") for key, path in paths.items() if path.exists()}
            return {key: text for key in files if (text := found.get(key))}
        except Exception as error:
            raise ModelError(f"The chat template in {self._folder} is not valid: {error}") from error

    @functools.cached_property
    def _templates(self) -> dict[str, Any]:
        sources = self.sources
        try:
            return {key: _environment().metered_template(source) for key, source in sources.items()}
        except Exception as error:
            raise ModelError(f"The chat template in {self._folder} is not valid: {error}") from error


def _checked(message: Any, place: int) -> Message:
    match message:
        case {"role": str(), "content": str()} | {"role": str(), "tool_calls": [_, *_]}:
            return dict(message)
        case {"role": str(), "content": [*parts]} if all(_is_text_part(part) for part in parts):
            return {**message, "content": "".join(part["text"] for part in parts)}
    raise InputError(f"Message {place} needs a 'role' and a 'content', both text.")


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _plain(value: Any, on_text: Callable[[str], str], seen: Iterator[int], depth: int = 0) -> Any:
    """Only JSON's types reach a template, since the sandbox would let it call any other object's methods."""
    if depth > MAX_DEPTH:
        raise InputError(f"The conversation nests deeper than {MAX_DEPTH} levels.")
    if next(seen) > MAX_VALUES:
        raise InputError(f"The conversation and its template's variables hold more than {MAX_VALUES:,} values.")
    if isinstance(value, str):
        return on_text(str.__str__(value))
    if isinstance(value, Mapping):
        return {on_text(str(key)): _plain(item, on_text, seen, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, on_text, seen, depth + 1) for item in value]
    if value is None or type(value) in (bool, int, float):
        return value
    raise InputError(f"A chat template takes text, numbers, lists and mappings, not {type(value).__name__}.")


@functools.cache
def _environment() -> Any:
    """The settings, filters and functions that transformers gives to templates."""
    from jinja2 import ext, nodes, parser, utils

    from modelyard.preprocessors.text.metered_sandbox import MeteredSandbox

    class GenerationTag(ext.Extension):
        """`{% generation %}` marks the assistant's part for training, and changes no text."""

        tags = {"generation"}

        def parse(self, parser: parser.Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    class Namespace(utils.Namespace):
        """Python looks up hooks such as `__html__` without asking the sandbox, so a template may not supply them."""

        def __getattribute__(self, name: str) -> Any:
            if name.startswith("_") and name not in ("__class__", "_Namespace__attrs"):
                raise AttributeError(name)
            return super().__getattribute__(name)

    def tojson(
        value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    def strftime_now(form: str) -> str:
        return datetime.now().strftime(form)

    environment = MeteredSandbox(
        {"tojson": tojson}, trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, GenerationTag]
    )
    # Jinja hands out the class `dict`, whose `mro` leads to other classes.
    environment.globals.update(namespace=Namespace, dict=lambda *pairs, **items: dict(*pairs, **items))
    environment.globals.update(raise_exception=raise_exception, strftime_now=strftime_now)
    return environment
