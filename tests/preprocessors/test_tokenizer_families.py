"""Each family of tokenizers, against AutoTokenizer: single texts and pairs, with types, offsets and words."""

import json
import pickle
import random

import pytest

from modelyard.errors import ModelError
from modelyard.preprocessors import TextPreprocessor, Tokenizer
from modelyard.preprocessors.text.detokenizer import Detokenizer
from tests.encoder_checkpoints import write_json
from tests.generation.helpers import edit_json
from tests.tokenizer_checkpoints import VOCABULARIES

WORDS = ["the", "The", "quick", "fox", "Hello", "there", "n't", "12", ",", ".", "!", "``", "''", "##s"]
SPACES = [" ", " ", " ", "  ", "\n", "\t", "\r\n", "\u00a0", "\u3000"]
ODD = ["\u200b", "\x00", "\ufffd", "▁", "Ġ", "café", "e\u0301", "ﬁ", "½", "Ｈ", "İ", "ΟΣ", "你好", "。", "😸", "👩‍👩‍👧"]
MARKERS = [
    "<s>",
    "</s>",
    "<pad>",
    "<unk>",
    "<mask>",
    " <mask> ",
    "<MASK>",
    "[MASK]",
    "[mask]",
    "[CLS]",
    "[SEP]",
    "[UNK]",
]
SPACED_MASK = {"content": "<mask>", "lstrip": True, "rstrip": False, "normalized": True, "single_word": False}


def texts(parts=(*WORDS, *SPACES, *ODD, *MARKERS), count=200):
    chance = random.Random(0)
    return ["", *parts, *("".join(chance.choices(parts, k=chance.randint(2, 12))) for _ in range(count))]


def save(folder, model_type, **config):
    write_json(folder / "config.json", {"model_type": model_type})
    write_json(folder / "tokenizer_config.json", {})
    VOCABULARIES[model_type](folder)
    edit_json(folder / "tokenizer_config.json", **config)


def auto_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def decoded(theirs, ids):
    return theirs.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def described(encoding):
    fields = ("ids", "type_ids", "offsets", "word_ids", "sequence_ids", "special_tokens_mask")
    return {field: getattr(encoding, field) for field in fields}


def assert_same(folder):
    ours, theirs = pickle.loads(pickle.dumps(Tokenizer(folder))), auto_tokenizer(folder)
    assert ours.named_tokens == theirs.special_tokens_map
    assert ours.special_ids == {t.content: id for id, t in theirs.added_tokens_decoder.items() if t.special}
    singles = texts()
    for inputs in [*zip(singles), *zip(singles, reversed(singles[1:]), strict=False)]:
        expected = theirs(*inputs).encodings[0]
        assert described(ours._backend.encode(*inputs)) == described(expected), inputs
        assert ours.decode(expected.ids) == decoded(theirs, expected.ids), inputs


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        *((model_type, {}) for model_type in VOCABULARIES if model_type != "marian"),
        ("distilbert", {"tokenizer_class": "DistilBertTokenizerFast", "do_lower_case": False}),
        ("mpnet", {"do_lower_case": False, "strip_accents": True}),
        ("roberta", {"add_prefix_space": True}),
        ("roberta", {"trim_offsets": False, "additional_special_tokens": ["[SEP]"]}),
        ("bart", {"tokenizer_class": "BartTokenizer", "mask_token": {**SPACED_MASK, "__type": "AddedToken"}}),
        ("xlm-roberta", {"add_prefix_space": False}),
        ("deberta-v2", {"do_lower_case": True, "split_by_punct": True}),
        ("deberta-v2", {"add_prefix_space": False}),
        ("albert", {"do_lower_case": False, "keep_accents": True}),
        ("llama", {"add_eos_token": True}),
        ("llama", {"add_prefix_space": False, "add_bos_token": False}),
    ],
    ids=str,
)
def test_a_vocabulary_alone_and_saved_again(tmp_path, model_type, config):
    save(tmp_path, model_type, **config)
    assert_same(tmp_path)
    auto_tokenizer(tmp_path).save_pretrained(tmp_path)
    assert_same(tmp_path)


def test_a_legacy_llama_puts_a_space_after_each_special_token(tmp_path):
    save(tmp_path, "llama", legacy=True)
    assert_same(tmp_path)


def test_a_bert_tokenizer_json_keeps_markers_of_its_own(tmp_path):
    save(tmp_path, "mpnet")
    written = auto_tokenizer(tmp_path).backend_tokenizer
    (tmp_path / "tokenizer.json").write_text(written.to_str().replace("[CLS]", "[unused]"), "utf-8")
    write_json(tmp_path / "config.json", {"model_type": "bert"})
    ours = Tokenizer(tmp_path)
    assert ours.encode("the fox") == written.encode("the fox").ids
    assert "cls_token" not in ours.named_tokens


@pytest.mark.parametrize("model_type", ["mpnet", "roberta", "xlm-roberta"])
@pytest.mark.parametrize("lstrip", [False, True])
def test_the_map_of_special_tokens_says_how_the_mask_is_matched(tmp_path, model_type, lstrip):
    save(tmp_path, model_type, mask_token="<mask>")
    write_json(tmp_path / "special_tokens_map.json", {"mask_token": {**SPACED_MASK, "lstrip": lstrip}})
    assert_same(tmp_path)


def save_with_other_rules(folder, model_type):
    from tokenizers import pre_tokenizers

    save(folder, model_type)
    backend = auto_tokenizer(folder).backend_tokenizer
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.save(str(folder / "tokenizer.json"))
    return backend


@pytest.mark.parametrize("model_type", ["distilbert", "mpnet", "roberta", "xlm-roberta", "deberta-v2", "albert"])
def test_a_familys_rules_replace_those_in_tokenizer_json(tmp_path, model_type):
    save_with_other_rules(tmp_path, model_type)
    assert_same(tmp_path)


def test_a_tokenizer_json_lent_to_another_family_is_used_as_written(tmp_path):
    written = save_with_other_rules(tmp_path, "xlm-roberta")
    write_json(tmp_path / "config.json", {"model_type": "bert", "tokenizer_class": "XLMRobertaTokenizer"})
    assert Tokenizer(tmp_path).encode("the fox ") == written.encode("the fox ").ids


@pytest.mark.parametrize("model_type", VOCABULARIES)
def test_every_file_that_a_family_reads_is_fetched(tmp_path, model_type):
    save(tmp_path, model_type)
    fetched = TextPreprocessor.from_pretrained(tmp_path).tokenizer
    assert fetched.encode("the fox") == auto_tokenizer(tmp_path)("the fox")["input_ids"]
    assert fetched.config.get("model_max_length") == (512 if model_type == "marian" else None)


@pytest.mark.filterwarnings("ignore:Recommended")
def test_marian_splits_by_the_source_and_numbers_by_the_shared_vocabulary(tmp_path):
    save(tmp_path, "marian")
    ours, theirs = pickle.loads(pickle.dumps(Tokenizer(tmp_path))), auto_tokenizer(tmp_path)
    assert ours.named_tokens == theirs.special_tokens_map
    for text in texts((*WORDS, *SPACES, "eße", "ﬁ", "你好", "😸", "</s>", "<s>", "<pad>", "<unk>")):
        for prefix in ("", ">>de<< ", ">>fr<<"):
            assert ours.encode(prefix + text) == theirs(prefix + text)["input_ids"], prefix + text
    assert ours._backend.encode("the", "fox").ids == theirs("the", "fox")["input_ids"]


@pytest.mark.filterwarnings("ignore:Recommended")
def test_marian_decodes_both_languages_whole_and_streamed(tmp_path):
    save(tmp_path, "marian")
    ours, theirs, chance = Tokenizer(tmp_path), auto_tokenizer(tmp_path), random.Random(0)
    vocabulary = json.loads((tmp_path / "vocab.json").read_text())
    likely = [*vocabulary.values(), *[vocabulary["▁"], vocabulary["<unk>"]] * 20]
    for _ in range(300):
        ids = chance.choices(likely, k=8)
        stream = Detokenizer(ours.decode, [vocabulary["<pad>"]])
        assert ours.decode(ids) == decoded(theirs, ids)
        assert "".join(stream.push([id]) for id in ids) + stream.finish(cut=False) == ours.decode(ids)


def test_marian_with_separate_vocabularies_is_refused(tmp_path):
    save(tmp_path, "marian", separate_vocabs=True)
    with pytest.raises(ModelError, match="separate vocabularies"):
        Tokenizer(tmp_path)


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "vocab.txt"),
        ("dslim/bert-base-NER", "vocab.txt"),
        ("sentence-transformers/all-mpnet-base-v2", "vocab.txt"),
        ("sentence-transformers/all-mpnet-base-v2", "tokenizer.json"),
        ("FacebookAI/roberta-base", "vocab.json merges.txt"),
        ("FacebookAI/roberta-base", "tokenizer.json"),
        ("facebook/bart-large-cnn", "vocab.json merges.txt"),
        ("facebook/bart-large-cnn", "tokenizer.json"),
        ("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model"),
        ("FacebookAI/xlm-roberta-base", "tokenizer.json"),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "tokenizer.json"),
        ("answerdotai/ModernBERT-base", "tokenizer.json"),
    ],
)
def test_published_tokenizers(tmp_path, name, files):
    from huggingface_hub import snapshot_download

    settings = ["config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
    snapshot_download(name, allow_patterns=[*settings, *files.split()], local_dir=tmp_path)
    assert_same(tmp_path)
