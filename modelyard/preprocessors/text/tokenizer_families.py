"""The families of tokenizers whose rules are known here, and which one a checkpoint belongs to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelyard.preprocessors.text import tokenizer_rules as rules
from modelyard.preprocessors.text import vocabularies
from modelyard.preprocessors.text.vocabularies import Config


@dataclass(frozen=True, kw_only=True)
class Family:
    classes: str
    """transformers' classes, without their ending "Tokenizer"."""
    model_types: str
    """Those that use it when no class is named."""
    files: tuple[str, ...]
    read: Callable[[Sequence[Path], Config], Any]
    rules: Callable[[Any, Config], None]
    defaults: Mapping[str, Any]
    """Settings that a config may leave out."""
    imposed_on: str | None = None
    """The kind of tokenizer.json whose own rules give way to the family's, as they do in transformers."""
    imposed_when_lent: bool = False
    """Whether they also give way when a model of another family names this class."""
    completes: bool = False
    """Whether named tokens are appended if the vocabulary lacks them, and matched as the configs say."""
    spaced_mask: bool = False
    """Whether the mask token takes in the spaces before it, unless the files say otherwise."""


def _tokens(**spellings: str) -> dict[str, str]:
    return {f"{name}_token": token for name, token in spellings.items()}


_BERT = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_DEBERTA = _tokens(bos="[CLS]", eos="[SEP]") | _BERT
_ROBERTA = _tokens(bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_T5 = _tokens(eos="</s>", unk="<unk>", pad="<pad>")

# A folder that names no family gets the first whose files it has.
FAMILIES = (
    Family(
        classes="GPT2 Whisper",
        model_types="gpt2 whisper",
        files=("vocab.json", "merges.txt"),
        read=vocabularies.gpt2_pairs,
        rules=rules.gpt2,
        defaults=_tokens(bos="<|endoftext|>", eos="<|endoftext|>", unk="<|endoftext|>"),
    ),
    Family(
        classes="Roberta Bart Longformer",
        model_types="roberta bart longformer data2vec-text roberta-prelayernorm",
        files=("vocab.json", "merges.txt"),
        read=vocabularies.byte_pairs,
        rules=rules.roberta,
        defaults=_ROBERTA,
        imposed_on="BPE",
        completes=True,
    ),
    Family(
        classes="T5 MT5",
        model_types="t5 mt5",
        files=("spiece.model",),
        read=vocabularies.t5_pieces,
        rules=rules.t5,
        defaults=_T5,
        imposed_on="Unigram",
        imposed_when_lent=True,
    ),
    Family(
        classes="Albert",
        model_types="albert",
        files=("spiece.model",),
        read=vocabularies.plain_pieces,
        rules=rules.albert,
        defaults=_DEBERTA | _tokens(unk="<unk>", pad="<pad>"),
        imposed_on="Unigram",
        completes=True,
    ),
    Family(
        classes="Bert DistilBert Electra MobileBert ConvBert SqueezeBert",
        model_types="bert distilbert electra mobilebert convbert squeezebert ernie megatron-bert nomic_bert",
        files=("vocab.txt",),
        read=vocabularies.word_pieces,
        rules=rules.bert,
        defaults=_BERT,
        imposed_on="WordPiece",
        imposed_when_lent=True,
    ),
    Family(
        classes="MPNet",
        model_types="mpnet",
        files=("vocab.txt",),
        read=vocabularies.word_pieces,
        rules=rules.mpnet,
        defaults=_ROBERTA | _tokens(unk="[UNK]"),
        imposed_on="WordPiece",
        completes=True,
        spaced_mask=True,
    ),
    Family(
        classes="XLMRoberta",
        model_types="xlm-roberta",
        files=("sentencepiece.bpe.model",),
        read=vocabularies.xlm_roberta_pieces,
        rules=rules.xlm_roberta,
        defaults=_ROBERTA,
        imposed_on="Unigram",
        completes=True,
    ),
    Family(
        classes="Camembert",
        model_types="camembert",
        files=("sentencepiece.bpe.model",),
        read=vocabularies.camembert_pieces,
        rules=rules.xlm_roberta,
        defaults=_ROBERTA,
        imposed_on="Unigram",
        completes=True,
        spaced_mask=True,
    ),
    Family(
        classes="DebertaV2",
        model_types="deberta-v2",
        files=("spm.model",),
        read=vocabularies.plain_pieces,
        rules=rules.deberta,
        defaults=_DEBERTA,
        imposed_on="Unigram",
        completes=True,
    ),
    Family(
        classes="Marian",
        model_types="marian",
        files=("source.spm", "target.spm", "vocab.json"),
        read=vocabularies.marian_pieces,
        rules=rules.marian,
        defaults={**_T5, "model_max_length": 512},
        completes=True,
    ),
    Family(
        classes="Llama",
        model_types="",
        files=("tokenizer.model",),
        read=vocabularies.llama_pieces,
        rules=rules.llama,
        defaults=_tokens(bos="<s>", eos="</s>", unk="<unk>"),
    ),
)

_BY_NAME = {
    name: family
    for family in FAMILIES
    for name in [*(f"{each}Tokenizer" for each in family.classes.split()), *family.model_types.split()]
}


def family_name(model: Config, config: Config) -> str | None:
    """As AutoTokenizer chooses: by the class that either config names, or else by the model's type."""
    name = config.get("tokenizer_class") or model.get("tokenizer_class") or model.get("model_type")
    return None if name in (None, "gpt3") else str(name).removesuffix("Fast")  # GPT-3 comes with several


def family_called(name: str | None) -> Family | None:
    return _BY_NAME.get(name or "")
