import pytest

from modelyard.errors import ConfigError
from tests.checkpoints import CORPUS
from tests.generation.helpers import before_end, load, reference_model, reference_output

PROMPTS = ["Hi", "Once upon a time", CORPUS[3]]
ENDS = list(range(10, 384, 5))  # enough of them to end beams at many lengths


@pytest.fixture(scope="module")
def pipe(tiny_llama):
    return load(tiny_llama, max_new_tokens=12)


@pytest.fixture(scope="module")
def reference(tiny_llama):
    return reference_model(tiny_llama)


def compare(pipe, reference, **options):
    """Check the prompts, run as one batch, against transformers on each alone. Returns the finish reasons."""
    options = {"max_new_tokens": 12, "eos_token_id": ENDS, "num_return_sequences": options["num_beams"], **options}
    reasons = set()
    for prompt, result in zip(PROMPTS, pipe(PROMPTS, **options), strict=True):
        ids = pipe.tokenizer.encode(prompt)
        output = reference_output(reference, ids, return_dict_in_generate=True, output_scores=True, **options)
        expected = [before_end(row[len(ids) :], options["eos_token_id"]) for row in output.sequences.tolist()]
        sequences = result["sequences"]
        assert [each["token_ids"] for each in sequences] == expected
        assert [each["score"] for each in sequences] == pytest.approx(output.sequences_scores.tolist(), rel=1e-4)
        assert result["token_ids"] == expected[0]
        reasons |= {each["finish_reason"] for each in sequences}
    return reasons


@pytest.mark.parametrize("early_stopping", [True, False, "never"])
@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.0, 2.0])
@pytest.mark.parametrize("num_beams", [2, 5])
def test_ranks_and_stops_as_transformers_does(pipe, reference, num_beams, length_penalty, early_stopping):
    options = {"num_beams": num_beams, "length_penalty": length_penalty, "early_stopping": early_stopping}
    reasons = compare(pipe, reference, **options)
    assert "stop" in reasons or length_penalty > 1  # which favours the beams that run to the limit


@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": [2]},
        {"num_return_sequences": 2},
        {"max_new_tokens": 1},
        {"min_new_tokens": 6},
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 0.4, "no_repeat_ngram_size": 2},
        {"eos_token_id": [2], "forced_eos_token_id": 2},
    ],
    ids=str,
)
def test_rules_apply_to_beams_as_in_transformers(pipe, reference, options):
    assert compare(pipe, reference, num_beams=4, **options)


def test_more_beams_than_slots_give_what_each_prompt_gets_alone(pipe):
    options = {"num_beams": 24, "eos_token_id": ENDS}
    assert pipe(CORPUS, **options) == [pipe(prompt, **options) for prompt in CORPUS]
    assert pipe.model.engine.active == 0


def test_a_stop_string_ends_a_beam(pipe):
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0}
    stop = next(character for character in pipe("Hi", **options)["text"][1:] if character.isalpha())
    sequences = pipe("Hi", stop=stop, **options)["sequences"]
    assert sequences[0]["finish_reason"] == "stop"
    assert not any(stop in each["text"] for each in sequences)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"num_beams": 2}, "num_beams=1"), ({"num_return_sequences": 2, "do_sample": True}, "num_return_sequences")],
)
def test_a_stream_refuses_several_sequences_at_once(pipe, options, remedy):
    with pytest.raises(ConfigError, match=remedy):
        pipe.stream_generate("Hi", **options)
