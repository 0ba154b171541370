"""fill-mask: the likeliest tokens for each mask in a text."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypedDict

import numpy as np
from pydantic import Field, field_validator

from modelyard.errors import ConfigError, InputError, ModelError, warn
from modelyard.graphs.graph import Array
from modelyard.models import MaskFiller
from modelyard.models.protocols import WANTED, Row
from modelyard.pipelines.checks import Check
from modelyard.pipelines.headed import HeadedPipeline, Reading
from modelyard.pipelines.lengths import InputLengthOptions
from modelyard.pipelines.reference import Reference
from modelyard.pipelines.scoring import scores_of
from modelyard.preprocessors import Encoding
from modelyard.registry import has_head, register_task
from modelyard.tasks import Inputs, OutputKeys, Tasks

MAX_MASKS = 256  # each has a score for every token of the vocabulary


class Candidate(TypedDict):
    token: str
    token_id: int
    score: float


class Filled(TypedDict):
    text: str
    candidates: list[list[Candidate]]
    truncated: bool


class FillMaskOptions(InputLengthOptions):
    top_k: int = Field(5, ge=1, le=1000)
    targets: tuple[str, ...] | None = Field(None, min_length=1)

    @field_validator("targets", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value


def _is_pretrained(config: Mapping[str, Any], files: Collection[str]) -> bool:
    """Many sentence-transformers models keep the config of the masked language model that they were made from."""
    return has_head("ForMaskedLM", "ForPreTraining")(config, files) and "modules.json" not in files


@register_task(
    Tasks.fill_mask,
    default_model="answerdotai/ModernBERT-base",
    input=Inputs.TEXT,
    result_keys=(OutputKeys.TEXT, OutputKeys.CANDIDATES),
    recognises=_is_pretrained,
    keywords=("mask", "mlm"),
)
class FillMaskPipeline(HeadedPipeline):
    Options = FillMaskOptions
    model_protocol = MaskFiller
    batch_size = 8

    def take_model(self) -> None:
        super().take_model()
        if (mask_id := self.tokenizer.id_of("mask_token")) is None:
            raise ModelError(f"The tokenizer in {self.model.model_dir} has no mask_token.")
        self._mask_id, self.mask_token = mask_id, self.tokenizer.named_tokens["mask_token"]

    def preprocess(self, inputs: Any, options: FillMaskOptions) -> Reading:
        whole = self.tokenizer.split(text := self._text_of(inputs))
        encoding, count = self._fit.encoding(whole, options=options), whole.ids.count(self._mask_id)
        if not 0 < count <= MAX_MASKS:
            raise InputError(
                f"The text must have 1 to {MAX_MASKS} masks, and has {count:,}. This model's is {self.mask_token}."
            )
        if encoding.ids.count(self._mask_id) < count:
            raise InputError("Cutting the text to the model's limit would lose a mask. Shorten it yourself.")
        return Reading([encoding], text)

    def postprocess(self, outputs: Reading, options: FillMaskOptions) -> Filled:
        scores = scores_of(outputs.logits[0], "softmax")
        ids = np.unique(list(map(self._target, options.targets))) if options.targets else np.arange(scores.shape[1])
        candidates = []
        for row in scores[:, ids]:
            best = np.argpartition(-row, min(options.top_k, len(row)) - 1)[: options.top_k]
            ranked = sorted(zip(row[best].tolist(), ids[best].tolist(), strict=True), reverse=True)
            candidates.append([Candidate(token=self.tokenizer.spell(id), token_id=id, score=p) for p, id in ranked])
        return {"text": self._filled(outputs, candidates), "candidates": candidates, "truncated": outputs.truncated}

    def reference_checks(self, reference: Reference) -> Iterator[Check]:
        """The scores of the reference's best tokens, since rounding may swap their order."""
        text = f"{reference.texts[0][:40]} {self.mask_token}."
        theirs = reference.pipeline("fill-mask", "AutoModelForMaskedLM", text, top_k=5)

        def ours() -> list[Array]:
            options = {"top_k": 1000, "targets": None, "max_input_tokens": None, "on_error": "raise"}
            scores = {each["token_id"]: each["score"] for each in self(text, **options)["candidates"][0]}
            return [np.array([scores.get(each["token"], 0) for each in theirs])]

        yield reference.compare("candidates", ours, [np.array([each["score"] for each in theirs])])

    def _row(self, encoding: Encoding) -> Row:
        return {**super()._row(encoding), WANTED: [id == self._mask_id for id in encoding.ids]}

    def _target(self, target: str) -> int:
        if (id := self.tokenizer.id_of_piece(target)) is not None:
            return id
        if not (ids := self.tokenizer.split(target).ids):
            raise ConfigError(f"The target {target!r} has no tokens.")
        if len(ids) > 1 or ids[0] == self.tokenizer.id_of("unk_token"):
            warn("A target is not one token of this model, so its first token stands for it.")  # a server logs this
        return ids[0]

    def _filled(self, outputs: Reading, candidates: list[list[Candidate]]) -> str:
        """The user's own text, with only the masks replaced."""
        (encoding,), text, prefix, done = outputs.encodings, outputs.text, self.tokenizer.subword_prefix, 0
        places = [offsets for id, offsets in zip(encoding.ids, encoding.offsets, strict=True) if id == self._mask_id]
        parts = []
        for (start, end), (best, *_) in zip(places, candidates, strict=True):
            span, word = text[start:end], best["token"].strip()
            before = text[done:start] + span[: len(span) - len(span.lstrip())]
            continues = prefix and word.startswith(prefix)
            space = " " * (best["token"].startswith(" ") and before[-1:].strip() != "")  # the token's own
            parts += [before.rstrip(), word.removeprefix(prefix)] if continues else [before, space, word]
            done = start + len(span.rstrip())
        return "".join([*parts, text[done:]])
