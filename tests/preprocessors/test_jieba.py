import os
import random

import pytest

from modelyard.errors import InputError
from modelyard.preprocessors.text.jieba import TextGenerationJiebaPreprocessor
from tests.checkpoints import CORPUS
from tests.generation.helpers import dictate, load, streamed
from tests.gpt3_checkpoints import CHINESE, chinese_tokenizer
from tests.isolation import run_python

NAME = "text-gen-jieba-tokenizer"
MIXED = ["GPT-3 有1750亿个参数, e.g. 3.5%！", " 空格  和\t制表符\r\n", "你好😸 café", "问题<sep>答案<|endoftext|>", ""]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jieba")
    chinese_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def test_ids_and_text_equal_those_of_modelscope_s_class(folder, tmp_path, monkeypatch):
    import jieba
    from modelscope.preprocessors import TextGenerationJiebaPreprocessor as Theirs

    monkeypatch.setattr(jieba.dt, "tmp_dir", str(tmp_path))
    ours, theirs = TextGenerationJiebaPreprocessor(folder), Theirs(str(folder))
    texts, draw = [*CHINESE, *CORPUS, *MIXED], random.Random(0)
    joined = "".join(texts)
    texts += ["".join(joined[start : start + 4] for start in draw.sample(range(len(joined)), 8)) for _ in range(200)]
    for text in texts:
        [ids] = ours(text)["input_ids"].tolist()
        assert [ids] == theirs(text)["input_ids"].tolist()
        ids.insert(draw.randint(0, len(ids)), draw.randrange(3))  # <sep>, or another special token
        assert ours.tokenizer.detokenize(ids) == theirs.tokenizer.detokenize(ids)
    record = {"src_txt": CHINESE[0]}
    assert ours(record)["input_ids"].tolist() == theirs(record)["input_ids"].tolist()


def test_it_serves_any_model_and_streams_whole_characters(tiny_llama):
    pipe, text = load(tiny_llama, preprocessor=NAME), "你好，世界😸 fox"
    tokens = pipe.tokenizer.encode(text)[1:]
    assert len(tokens) > len(text)
    chat = [{"role": "user", "content": "Hello"}]
    specials = pipe.tokenizer.special_ids
    found = [token for token in pipe.preprocessor(chat)["input_ids"][0] if token in specials.values()]
    assert found == [specials[name] for name in ("<s>", "<|user|>", "<|end|>", "<|assistant|>")]
    dictate(pipe, [*tokens, 2])
    for limit in range(1, len(tokens) + 1):
        assert text.startswith(written := "".join(streamed(pipe, "今天", max_new_tokens=limit)))
    assert written == text


@pytest.mark.parametrize(
    ("text", "message"),
    [("龘" * 5001, "in a row"), ("a " * 100_001, "200,000"), ("\ud800", "Unicode")],
    ids=["run", "length", "surrogate"],
)
def test_text_past_its_limits_is_refused(folder, text, message):
    with pytest.raises(InputError, match=message):
        TextGenerationJiebaPreprocessor(folder)(text)


def test_it_is_quiet_and_needs_no_torch_and_no_temporary_file(folder, tmp_path):
    code = """
        import os, sys
        os.dup2(1, 2)
        from modelyard.registry import PREPROCESSORS
        PREPROCESSORS.get(sys.argv[1], "nlp")(sys.argv[2])("今天天气很好")
        print("torch" in sys.modules)
    """
    assert run_python(code, NAME, folder, env={**os.environ, "TMPDIR": str(tmp_path)}) == "False"
    assert not list(tmp_path.iterdir())
