import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelyard.preprocessors import Tokenizer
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
    with ThreadPoolExecutor(1) as pool:
        ticks = [time.process_time()]  # not the wall clock, which counts the pauses of a busy machine
        job = pool.submit(encode, text)
        while not job.done():
            time.sleep(0.001)
            ticks.append(time.process_time())
        ticks.append(time.process_time())
    assert len(job.result()) >= 100_000
    assert max(after - before for before, after in itertools.pairwise(ticks)) < (ticks[-1] - ticks[0]) / 2
