"""translation: a text, from one language into another."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from modelyard.errors import ConfigError, InputError, warn
from modelyard.pipelines.generating import GENERATED_KEYS, Prompt
from modelyard.pipelines.tasks.text2text_generation import SubTaskPipeline, Text2TextOptions
from modelyard.registry import register_task
from modelyard.tasks import Inputs, OutputKeys, Tasks

_PAIR = re.compile(r"translation_(.+?)_to_(.+)")
_SEPARATOR = "<SENT_SPLIT>"  # ModelScope's

# OPUS-MT checkpoints name their languages by ISO 639-1 or by ISO 639-3.
_CODES = """
af:afr ar:ara az:aze be:bel bg:bul bn:ben ca:cat cs:ces cy:cym da:dan de:deu el:ell en:eng eo:epo es:spa et:est eu:eus
fa:fas fi:fin fr:fra ga:gle gl:glg he:heb hi:hin hr:hrv hu:hun hy:hye id:ind is:isl it:ita ja:jpn ka:kat ko:kor lt:lit
lv:lav mk:mkd ml:mal mr:mar ms:msa mt:mlt nl:nld no:nor pl:pol pt:por ro:ron ru:rus sk:slk sl:slv sq:sqi sr:srp sv:swe
sw:swa ta:tam th:tha tl:tgl tr:tur uk:ukr ur:urd vi:vie zh:zho
"""
_SYNONYMS = {code: pair.split(":") for pair in _CODES.split() for code in pair.split(":")}

Language = Annotated[str, Field(pattern=r"^[\w-]{1,32}$")]


class TranslationOptions(Text2TextOptions):
    src_lang: Language | None = None
    tgt_lang: Language | None = None


@register_task(
    Tasks.translation,
    aliases=("translation_{src_lang}_to_{tgt_lang}",),
    default_model="google-t5/t5-base",
    input=Inputs.TEXT,
    result_keys=(*GENERATED_KEYS, OutputKeys.TRANSLATION),
    routes=("completions",),
    recognises=lambda config, _: config.get("model_type") == "marian",
)
class TranslationPipeline(SubTaskPipeline):
    Options = TranslationOptions

    def preprocess(self, inputs: Any, options: Text2TextOptions) -> Prompt:
        if isinstance(inputs, str) and not inputs.strip():  # a model would invent a sentence
            raise InputError("The text is empty.")
        if _SEPARATOR in str(inputs):
            raise InputError(f"{_SEPARATOR} does not separate texts here. Pass a list: text.split({_SEPARATOR!r}).")
        return super().preprocess(inputs, options)

    def postprocess(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        return {**outputs, OutputKeys.TRANSLATION: outputs[OutputKeys.TEXT]}

    def _check_options(self, options: TranslationOptions) -> None:
        super()._check_options(options)
        if len(names := self._fitting(vars(options))) > 1:
            raise ConfigError(
                f"This checkpoint translates several pairs. Name one as the task ({', '.join(names)}), "
                "or pass src_lang and tgt_lang."
            )

    def _entry(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        if names := self._fitting(options):
            return self._sub_task(names[0])
        entry, (source, target) = self._sub_task(options.get("sub_task")), _languages(options)
        if source:
            self._check_source(source)
        if target and (token := self._target_token(target)):
            return {**entry, "prefix": f"{token} "}
        if target and self.tokenizer.config.get("target_lang") not in _spellings(target):
            raise self._refusal(f"into {target}")
        return entry

    def _fitting(self, options: Mapping[str, Any]) -> list[str]:
        """Those of the checkpoint's sub-tasks that translate as asked. T5 has one for each pair that it knows."""
        known, named = self.model.checkpoint_config.get("task_specific_params") or (), options.get("sub_task")
        pairs, asked = [pair for name in known if (pair := _PAIR.fullmatch(name))], _languages(options)
        names = [
            pair[0]
            for pair in pairs
            if named in (None, pair[0])
            and all(not code or own in _spellings(code) for code, own in zip(asked, pair.groups(), strict=True))
        ]
        if pairs and not names:
            wanted = " ".join(
                f"{key}={options[key]!r}" for key in ("src_lang", "tgt_lang", "sub_task") if options.get(key)
            )
            raise ConfigError(
                f"This checkpoint has no translation with {wanted}. It has {', '.join(pair[0] for pair in pairs)}."
            )
        return names

    def _check_source(self, language: str) -> None:
        stated = self.tokenizer.config.get("source_lang")
        if stated in _spellings(language):
            return
        if not stated or stated in _SYNONYMS or len(stated) == 2:
            raise self._refusal(f"from {language}")
        warn(f"This checkpoint translates from {stated!r}. modelyard cannot tell whether that includes {language!r}.")

    def _target_token(self, language: str) -> str | None:
        """A Marian model with several target languages has a token for each, which must start the text."""
        for token in (f">>{code}<<" for code in _spellings(language)):
            ids = self.tokenizer.encode(token, add_special_tokens=False)
            if len(ids) == 1 and ids[0] != self.tokenizer.id_of("unk_token"):
                return token
        return None

    def _refusal(self, direction: str) -> ConfigError:
        source, target = (self.tokenizer.config.get(key) for key in ("source_lang", "target_lang"))
        if source and target:
            return ConfigError(f"This checkpoint translates from {source} into {target}, and not {direction}.")
        return ConfigError(
            f"This checkpoint does not state its languages, so modelyard cannot make it translate {direction}. "
            f"Use the task {Tasks.translation!r}, with no src_lang or tgt_lang."
        )


def _languages(options: Mapping[str, Any]) -> list[str]:
    return [str(options.get(key) or "") for key in ("src_lang", "tgt_lang")]


def _spellings(language: str) -> list[str]:
    return _SYNONYMS.get(language, [language])
