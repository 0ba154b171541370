import numpy as np
import pytest

from modelyard.errors import InputError
from tests.encoder_checkpoints import SENTENCES, TEXTS, assert_close, load, save_bert


@pytest.fixture(scope="module")
def pipe(tmp_path_factory):
    save_bert(folder := tmp_path_factory.mktemp("bert"))
    return load(SENTENCES, folder)


@pytest.mark.parametrize(
    "inputs",
    [
        {"source_sentence": TEXTS[:1], "sentences_to_compare": TEXTS[1:]},
        {"source_sentence": TEXTS[0], "sentences_to_compare": tuple(TEXTS[1:])},
        {"source_sentence": np.array(TEXTS[:2]), "sentences_to_compare": np.array(TEXTS[2:])},
        {"source_sentence": TEXTS},
    ],
)
def test_modelscopes_dict_gives_a_matrix_and_scores(pipe, inputs):
    vectors = np.stack([pipe(text)["text_embedding"] for text in TEXTS])
    before, result = pipe(["fox", inputs])
    assert before.keys() == {"text_embedding", "truncated"}
    assert_close(result["text_embedding"], vectors, 1e-5)
    assert result["scores"] == pytest.approx(vectors[1:] @ vectors[0], rel=1e-5)


def test_a_lone_source_has_no_scores(pipe):
    result = pipe({"source_sentence": ["fox"], "sentences_to_compare": []})
    assert (result["text_embedding"].shape, result["scores"]) == ((1, 32), [])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"source_sentence": []}, "at least one"),
        ({"sentences_to_compare": ["fox"]}, "at least one"),
        ({"source_sentence": ["fox"], "sentence_to_compare": ["dog"]}, "Did you mean 'sentences_to_compare'"),
        ({"source_sentence": ["fox", 7]}, "Expected text, not int"),
        ({"source_sentence": b"fox"}, "Expected text, not bytes"),
    ],
)
def test_a_wrong_dict_is_refused(pipe, inputs, message):
    with pytest.raises(InputError, match=message):
        pipe(inputs)
