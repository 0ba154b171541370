"""The text that the model takes for what was said before a window."""

from collections.abc import Iterable

from modelyard.pipelines.tasks.speech.attempts import Writer


class Context:
    """The user's prompt, then the latest text. They share half of the positions, and the prompt comes first."""

    def __init__(self, writer: Writer) -> None:
        self.room: int = writer.model.max_positions // 2 - 1
        text = (writer.options.initial_prompt or "").strip()
        self.prompt = writer.controls.text_of(writer.tokenizer.encode_literally(f" {text}")) if text else []
        self._carried: list[int] = []

    @property
    def tokens(self) -> list[int]:
        return self.prompt[-self.room :] + self._carried

    def carry(self, tokens: Iterable[int]) -> None:
        self._carried += tokens
        del self._carried[: max(0, len(self.prompt) + len(self._carried) - self.room)]

    def forget(self) -> None:
        self._carried = []
