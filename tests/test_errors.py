import pytest

from modelyard import ModelyardError
from modelyard.errors import require, suggest


@pytest.mark.parametrize(
    ("name", "names", "sentence"),
    [
        ("LAMA", ["gpt2", "llama"], "Did you mean 'llama'?"),
        ("t5", ["T5", "bert"], "Did you mean 'T5'?"),
        ("zzz", ["b", "a", "a"], "Choose from: a, b."),
        (3, [], "There are none."),
    ],
)
def test_suggestions(name, names, sentence):
    assert suggest(name, names) == sentence


def test_a_missing_extra_is_one_line_that_says_what_to_install():
    with pytest.raises(ModelyardError, match=r'^Flying needs the wings extra: run pip install "\.\[wings\]"[^\n]*$'):
        require("not_installed", extra="wings", purpose="Flying")
