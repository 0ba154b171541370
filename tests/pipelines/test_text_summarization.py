import pytest

import modelyard
from modelyard import Tasks
from tests.bart_checkpoints import generated, save_bart
from tests.encoder_checkpoints import TEXT2TEXT, TEXTS, V1_1, load, save_t5
from tests.generation.helpers import edit_json, streamed

SETTINGS = {"min_length": 5, "max_length": 9, "no_repeat_ngram_size": 2}


@pytest.mark.parametrize("backend", [None, "torch"])
def test_bart_gets_its_prefix_its_settings_and_four_beams(tmp_path, backend):
    reference = save_bart(tmp_path)
    edit_json(tmp_path / "config.json", prefix=" ", task_specific_params={"summarization": SETTINGS})
    pipe = load(None, tmp_path, backend=backend)
    assert pipe.task == Tasks.text_summarization
    expected = [generated(reference, pipe.tokenizer.encode(f" {text}"), num_beams=4, **SETTINGS) for text in TEXTS]
    assert [result["token_ids"] for result in pipe(TEXTS)] == expected
    assert len(streamed(pipe, "fox")) == 1


def test_t5_gets_its_sub_task_and_is_exported_with_it(tmp_path):
    entry = {"prefix": "Hello: ", "num_beams": 2, **SETTINGS}
    save_t5(source := tmp_path / "t5", task_specific_params={"summarization": entry}, **V1_1)
    pipe, plain = load("summarization", source), load(None, source)
    assert plain.task == TEXT2TEXT
    assert pipe("fox") == plain("Hello: fox", num_beams=2, **SETTINGS)
    pipe.export(tmp_path / "export")
    exported = load(None, tmp_path / "export")
    assert (exported.task, exported("fox")) == (Tasks.text_summarization, pipe("fox"))
    assert modelyard.verify(exported, reference=source, texts=["fox"]).checks[-1].name == "greedy answers"


def test_a_checkpoint_or_a_caller_that_samples_gets_no_beams(tmp_path):
    save_bart(tmp_path)
    options = {"seed": 0, "max_new_tokens": 6}
    expected = load(TEXT2TEXT, tmp_path)("fox", do_sample=True, **options)
    assert load("summarization", tmp_path)("fox", do_sample=True, **options) == expected
    edit_json(tmp_path / "generation_config.json", do_sample=True)
    assert load("summarization", tmp_path)("fox", **options) == expected
