"""How each family of tokenizers normalises, splits, frames and decodes a text. Each function changes a backend."""

import base64
import json
from typing import Any

from modelyard.preprocessors.text.vocabularies import HIDDEN, Config, spelling

_CHINESE = "[\u3000-\u303f\u3400-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0002ffff]"  # with its punctuation


def bert(backend: Any, config: Config) -> None:
    _split_words(backend, config)
    markers = [backend.token_to_id(spelling(config[name] or "")) for name in ("cls_token", "sep_token")]
    if None not in markers or backend.post_processor is None:  # a tokenizer.json may have markers of its own
        _frame_like_bert(backend, config)


def mpnet(backend: Any, config: Config) -> None:
    _split_words(backend, config)
    _frame_like_roberta(backend, config, trim_offsets=True, add_prefix_space=False)


def gpt2(backend: Any, config: Config) -> None:
    from tokenizers import decoders, pre_tokenizers

    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()


def roberta(backend: Any, config: Config) -> None:
    gpt2(backend, config)
    spaced = bool(config.get("add_prefix_space"))
    _frame_like_roberta(backend, config, trim_offsets=config.get("trim_offsets", True), add_prefix_space=spaced)


def t5(backend: Any, config: Config) -> None:
    _split_like_sentencepiece(backend)  # older files keep trailing spaces as tokens


def xlm_roberta(backend: Any, config: Config) -> None:
    from tokenizers import normalizers

    backend.normalizer = normalizers.Sequence(_character_map(backend))
    _split_like_sentencepiece(backend, config.get("add_prefix_space", True))
    _frame(backend, config, "bos $A eos", "bos $A eos eos $B eos")


def deberta(backend: Any, config: Config) -> None:
    from tokenizers import Regex, decoders, normalizers, pre_tokenizers

    strip = normalizers.Strip(left=False, right=True)
    if mapped := _character_map(backend):
        steps = [*mapped, strip, normalizers.Replace(Regex(" {2,}"), " ")]
    else:
        steps = [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), strip]
    lower = [normalizers.Lowercase()] if config.get("do_lower_case") else []
    backend.normalizer = normalizers.Sequence(lower + steps)
    scheme = "always" if config.get("add_prefix_space", True) else "first"
    punctuation = [pre_tokenizers.Punctuation()] if config.get("split_by_punct") else []
    backend.pre_tokenizer = pre_tokenizers.Sequence([*punctuation, pre_tokenizers.Metaspace(prepend_scheme=scheme)])
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    _frame_like_bert(backend, config)


def albert(backend: Any, config: Config) -> None:
    from tokenizers import normalizers

    quotes = [normalizers.Replace(pair, '"') for pair in ("``", "''")]
    accents = [] if config.get("keep_accents") else [normalizers.NFKD(), normalizers.StripAccents()]
    lower = [normalizers.Lowercase()] if config.get("do_lower_case", True) else []
    backend.normalizer = normalizers.Sequence([*quotes, *accents, *lower, *_character_map(backend)])
    _split_like_sentencepiece(backend, config.get("add_prefix_space", True))
    _frame_like_bert(backend, config)


def marian(backend: Any, config: Config) -> None:
    from tokenizers import Regex, decoders

    _split_like_sentencepiece(backend)
    spaces = [decoders.Replace(HIDDEN, ""), decoders.Replace("▁", " ")]
    backend.decoder = decoders.Sequence([*spaces, decoders.Fuse(), decoders.Replace(Regex(r"\A\s+|\s+\z"), "")])
    _frame(backend, config, "$A eos", "$A $B eos")


def llama(backend: Any, config: Config) -> None:
    from tokenizers import decoders, pre_tokenizers

    spaced = config.get("add_prefix_space") is not False
    scheme = ("always" if config.get("legacy") else "first") if spaced else "never"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(spaced))]
    backend.decoder = decoders.Sequence(steps)
    start, end = ([name] if config.get(f"add_{name}_token") else [] for name in ("bos", "eos"))
    single, second = " ".join([*start, "$A", *end]), " ".join(f"{part}:1" for part in [*start, "$B", *end])
    _frame(backend, config, single, f"{single} {second}")


def continue_word_pieces(backend: Any) -> None:
    """Small GPT-3 checkpoints generate with BERT's tokenizer: no [SEP] closes a prompt, and Chinese has no spaces."""
    from tokenizers import Regex, decoders, models, processors

    if isinstance(backend.model, models.WordPiece):
        start = ("[CLS]", backend.token_to_id("[CLS]"))
        backend.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[start])
        between = Regex(f"(?<={_CHINESE}) (?={_CHINESE})")
        backend.decoder = decoders.Sequence([decoders.WordPiece(), decoders.Fuse(), decoders.Replace(between, "")])


def _split_words(backend: Any, config: Config) -> None:
    from tokenizers import decoders, normalizers, pre_tokenizers

    backend.normalizer = normalizers.BertNormalizer(
        lowercase=config.get("do_lower_case", True),
        strip_accents=config.get("strip_accents"),
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()


def _split_like_sentencepiece(backend: Any, spaced: bool = True) -> None:
    from tokenizers import decoders, pre_tokenizers

    scheme = "always" if spaced else "never"
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)


def _character_map(backend: Any) -> list[Any]:
    """SentencePiece's own step among the backend's normalisers, if it has that."""
    from tokenizers import normalizers

    state = {} if backend.normalizer is None else json.loads(backend.normalizer.__getstate__())
    maps = [
        step["precompiled_charsmap"] for step in state.get("normalizers", [state]) if "precompiled_charsmap" in step
    ]
    return [normalizers.Precompiled(base64.b64decode(each)) for each in maps[:1]]


def _frame_like_bert(backend: Any, config: Config) -> None:
    _frame(backend, config, "cls $A sep", "cls $A sep $B:1 sep:1")


def _frame_like_roberta(backend: Any, config: Config, **offsets: bool) -> None:
    from tokenizers import processors

    start, end = _named(backend, config, "cls"), _named(backend, config, "sep")
    backend.post_processor = processors.RobertaProcessing(end, start, **offsets)


def _frame(backend: Any, config: Config, single: str, pair: str) -> None:
    """In a template, `sep` stands for the `sep_token`, and `:1` gives a part the second token type."""
    from tokenizers import processors

    specials = []
    for name in sorted({part.partition(":")[0] for part in pair.split()} - {"$A", "$B"}):
        token, id = _named(backend, config, name)
        specials.append({"id": name, "ids": [id], "tokens": [token]})
    backend.post_processor = processors.TemplateProcessing(single, pair, special_tokens=specials)


def _named(backend: Any, config: Config, name: str) -> tuple[str, int]:
    token = spelling(config[f"{name}_token"] or "")
    if (id := backend.token_to_id(token)) is None:
        raise ValueError(f"it lacks the {name}_token {token}".rstrip())
    return token, id
