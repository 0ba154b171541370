import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelyard.errors import InputError
from modelyard.preprocessors import Tokenizer
from modelyard.preprocessors.text import tokenizer as module
from modelyard.preprocessors.text.jieba import JiebaTokenizer
from tests.gpt3_checkpoints import chinese_tokenizer


@pytest.mark.parametrize(
    ("kind", "method"), [(Tokenizer, "encode"), (Tokenizer, "encode_literally"), (JiebaTokenizer, "encode")]
)
def test_other_threads_run_while_a_long_text_is_encoded(tmp_path, kind, method):
    chinese_tokenizer().save(str(tmp_path / "tokenizer.json"))
    tokenizer, text = kind(tmp_path), "a b " * 50_000
    tokenizer._cut = str.split  # jieba is Python, and so takes turns by itself
    encode = getattr(tokenizer, method)
    encode("warm")

    def ticks_meanwhile():
        with ThreadPoolExecutor(1) as pool:
            ticks = [time.process_time()]  # not the wall clock, which counts the pauses of a busy machine
            job = pool.submit(encode, text)
            while not job.done():
                time.sleep(0.001)
                ticks.append(time.process_time())
            ticks.append(time.process_time())
        assert len(job.result()) >= 100_000
        return max(after - before for before, after in itertools.pairwise(ticks)) < (ticks[-1] - ticks[0]) / 2

    assert any(ticks_meanwhile() for _ in range(3))  # this thread may lose its core once, but not each time


@pytest.mark.parametrize("method", ["encode", "encode_literally", "split"])
def test_a_text_of_too_many_tokens_is_refused_before_all_of_it_is_tokenised(tiny_llama, monkeypatch, method):
    tokenizer, seen, ids_of = Tokenizer(tiny_llama), [], module.ids_of
    monkeypatch.setattr(module, "MAX_TOKENS", 200_000)
    monkeypatch.setattr(
        module, "ids_of", lambda b, text, **options: seen.append(len(text)) or ids_of(b, text, **options)
    )
    with pytest.raises(InputError, match="more than 200,000 tokens"):
        getattr(tokenizer, method)("\N{OCTOPUS}" * 3_900_000)
    assert sum(seen) <= 100_000
    assert len(getattr(tokenizer, method)(" the" * 51_000)) < 200_000
