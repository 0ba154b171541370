"""The tasks that read an encoder's head, on tiny checkpoints, against transformers' pipelines."""

import itertools
import json
import pickle

import numpy as np
import pytest

import modelyard
from modelyard import ModelyardWarning, build_pipeline
from modelyard.errors import ConfigError, InputError, RegistryError
from modelyard.pipelines.headed import trimmed
from modelyard.pipelines.tasks.token_classification import _grouped, _Tagged
from modelyard.verification import VerificationError
from tests.checkpoints import CORPUS
from tests.encoder_checkpoints import load
from tests.headed_checkpoints import (
    ANSWER,
    CLASSIFY,
    FILL,
    RANK,
    TAG,
    ZERO_SHOT,
    reference_output,
    save_headed,
    their_pipeline,
)
from tests.verification.damage import damage

TEXT, OTHER = "The quick foxes jumped, 你好!", "A lazy dog"
LONG = " ".join(CORPUS * 3)
INPUTS = {
    CLASSIFY: [TEXT, (TEXT, OTHER)],
    TAG: [TEXT, LONG],
    RANK: [{"source_sentence": OTHER, "sentences_to_compare": [TEXT, LONG]}, (TEXT, [OTHER])],
    FILL: ["The [MASK] fox", "[MASK] and [MASK]"],
    ZERO_SHOT: [TEXT, LONG],
    ANSWER: [{"question": OTHER, "context": TEXT}, (OTHER, LONG)],
}
OPTIONS = {ZERO_SHOT: {"candidate_labels": ["fox", "dog", "lazy dog"]}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {task: tmp_path_factory.mktemp(task) for task in INPUTS}
    for task, folder in made.items():
        save_headed(folder, task)
    return made


@pytest.fixture(scope="module")
def pipes(folders):
    return {task: load(task, folder, **OPTIONS.get(task, {})) for task, folder in folders.items()}


def apart(result):
    """A result without its floats, and those, which may differ in their last bits."""
    numbers = []
    shape = json.loads(json.dumps(result), parse_float=lambda text: numbers.append(float(text)))
    return shape, numbers


def assert_alike(found, expected):
    (shape, numbers), (expected_shape, expected_numbers) = apart(found), apart(expected)
    assert (shape, numbers) == (expected_shape, pytest.approx(expected_numbers, abs=1e-4))


@pytest.mark.parametrize("task", INPUTS)
def test_batched_saved_exported_pickled_and_torch_all_agree(pipes, folders, tmp_path, task):
    pipe, inputs = pipes[task], INPUTS[task]
    expected = [pipe(each) for each in inputs]
    assert pipe(inputs) == list(pipe(iter(inputs), batch_size=1)) == expected
    assert [list(pipe.stream_generate(each)) for each in inputs] == [[each] for each in expected]
    assert all("truncated" in each for each in expected)
    pipe.save_pretrained(tmp_path / "saved")
    pipe.export(tmp_path / "export")
    assert build_pipeline(model=tmp_path / "saved")(inputs) == pickle.loads(pickle.dumps(pipe))(inputs) == expected
    assert_alike(build_pipeline(model=tmp_path / "export")(inputs), expected)
    assert_alike(load(task, folders[task], backend="torch", **OPTIONS.get(task, {}))(inputs), expected)


@pytest.mark.parametrize("task", INPUTS)
def test_verify_passes_and_fails_on_a_damaged_export(pipes, folders, tmp_path, task):
    report = modelyard.verify(pipes[task])
    assert len(report.checks) > 3
    pipes[task].export(tmp_path)
    damage(tmp_path / "encoder.onnx", -1)
    with pytest.raises(VerificationError) as raised:
        modelyard.verify(load(None, tmp_path), reference=folders[task])
    assert {"real text", report.checks[-1].name} <= {
        each.name for each in raised.value.report.checks if not each.passed
    }


@pytest.mark.parametrize("task", INPUTS)
def test_an_architecture_with_no_graph_runs_on_torch(tmp_path, task):
    save_headed(tmp_path, task, "electra")
    with pytest.warns(ModelyardWarning, match="runs on torch"):
        pipe = load(task, tmp_path, **OPTIONS.get(task, {}))
    assert modelyard.verify(pipe).passed


@pytest.mark.parametrize("task", INPUTS)
@pytest.mark.parametrize("wrong", [7, None, b"bytes", {"other": "key"}, ("a", 7), "\ud800"], ids=ascii)
def test_a_wrong_input_fails_alone(pipes, task, wrong):
    error, result = pipes[task]([wrong, INPUTS[task][0]], on_error="return")
    assert isinstance(error, InputError)
    assert result == pipes[task](INPUTS[task][0])


@pytest.mark.parametrize(
    "settings",
    [{}, {"problem_type": "multi_label_classification"}, {"problem_type": "regression"}, {"labels": ["one"]}],
    ids=str,
)
def test_labels_and_scores_are_transformers(tmp_path, settings):
    save_headed(tmp_path, CLASSIFY, **settings)
    ours, theirs = load(CLASSIFY, tmp_path), their_pipeline(CLASSIFY, tmp_path)
    pair = {"text": LONG, "text_pair": OTHER}
    for inputs, options in [(TEXT, {}), (pair, {"truncation": True}), (TEXT, {"function_to_apply": "none"})]:
        [expected] = theirs([inputs], top_k=None, **options)
        labelled = {key + "s": [each[key] for each in expected] for key in ("label", "score")}
        assert_alike(ours(inputs, **options), {**labelled, "truncated": inputs is pair})
    assert ours(TEXT, top_k=1)["labels"] == ours(TEXT)["labels"][:1]
    assert ours((TEXT, OTHER)) == ours({"text": TEXT, "text_pair": OTHER}) == ours([[TEXT, OTHER]])[0] != ours(TEXT)
    with pytest.raises(InputError, match="truncation=True"):
        ours(LONG)


@pytest.mark.parametrize("strategy", ["none", "simple", "first", "max", "average"])
def test_entities_are_transformers_in_short_and_long_texts(pipes, folders, strategy):
    theirs = their_pipeline(TAG, folders[TAG])
    for text, options in [(TEXT, {}), ("", {})] + [(LONG, {"stride": 9})] * (strategy != "none"):
        expected = [
            {"type": each.get("entity_group") or each["entity"], "start": each["start"], "end": each["end"]}
            | {"span": text[each["start"] : each["end"]], "prob": float(each["score"])}
            for each in theirs(text, aggregation_strategy=strategy, **options)
        ]
        assert expected or not text
        assert_alike(pipes[TAG](text, aggregation_strategy=strategy, **options)["output"], expected)


def test_a_long_text_is_read_to_its_end(pipes):
    found = pipes[TAG](LONG * 5, ignore_labels=[], aggregation_strategy="none")["output"]
    assert [(each["start"], each["end"]) for each in found] == pipes[TAG].tokenizer.split(LONG * 5).offsets


def test_a_span_never_starts_with_whitespace():
    assert [trimmed("Ada \nBob  ", *span) for span in [(0, 3), (3, 8), (8, 10)]] == [(0, 3), (5, 8), (8, 10)]


def test_a_misspelt_second_text_is_not_dropped(pipes):
    with pytest.raises(InputError, match="text_pair"):
        pipes[CLASSIFY]({"text": TEXT, "textpair": OTHER})


def test_bioes_marks_end_entities():
    labels = ["B-X", "I-X", "E-X", "I-X", "S-X", "S-X", "O", "O", "B-Y", "B-Y", "L-Y", "U-Y"]
    found = [
        (each.label, each.start, each.end) for each in _grouped(_Tagged(x, i, i + 1, 1) for i, x in enumerate(labels))
    ]
    assert found == [
        ("X", 0, 3),
        ("X", 3, 4),
        ("X", 4, 5),
        ("X", 5, 6),
        ("O", 6, 8),
        ("Y", 8, 9),
        ("Y", 9, 11),
        ("Y", 11, 12),
    ]


@pytest.mark.parametrize("stated", [None, "torch.nn.modules.linear.Identity"])
@pytest.mark.parametrize("resaved", [False, True])
def test_ranking_scores_are_the_cross_encoders(tmp_path, stated, resaved):
    from sentence_transformers import CrossEncoder

    save_headed(tmp_path, RANK, sbert_ce_default_activation_function=stated)
    theirs, texts = CrossEncoder(str(tmp_path), device="cpu"), [TEXT, LONG, OTHER]
    if resaved:
        theirs.max_seq_length = 20
        theirs.save(str(tmp_path := tmp_path / "resaved"))
    ours = build_pipeline(model=tmp_path)
    expected = {"scores": theirs.predict([(LONG, text) for text in texts]).tolist(), "truncated": True}
    for inputs in ({"source_sentence": [LONG], "sentences_to_compare": texts}, (LONG, np.array(texts))):
        assert_alike(ours(inputs), expected)
    assert ours((TEXT, [])) == {"scores": [], "truncated": False}


@pytest.mark.parametrize("options", [{}, {"top_k": 2, "targets": ["fox", "dog", "lazy"]}], ids=str)
def test_candidates_are_transformers(pipes, folders, options):
    found = pipes[FILL]("THE  [MASK] fox [MASK]!", **options)
    expected = their_pipeline(FILL, folders[FILL])("THE  [MASK] fox [MASK]!", **options)
    named = [[{"token": x["token_str"], "token_id": x["token"], "score": x["score"]} for x in row] for row in expected]
    assert_alike(found["candidates"], named)


def test_only_the_masks_change_in_the_filled_text(pipes):
    assert pipes[FILL]("THE  [MASK] é [MASK]!", targets="dog")["text"] == "THE  dog é dog!"
    assert pipes[FILL]("fox [MASK].", targets="##s")["text"] == "foxs."
    with pytest.warns(ModelyardWarning, match="not one token"):
        pipes[FILL]("[MASK]", targets="lazy dog")
    with pytest.raises(InputError, match=r"This model's is \[MASK\]"):
        pipes[FILL]("The <mask> fox")
    with pytest.raises(InputError, match="lose a mask"):
        pipes[FILL](f"{LONG} [MASK]", truncation=True)


@pytest.mark.parametrize("text", [TEXT, LONG], ids=["short", "long"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"multi_label": True},
        {"candidate_labels": "fox"},
        {"candidate_labels": "a, b", "hypothesis_template": "{}!"},
    ],
    ids=str,
)
def test_zero_shot_scores_are_transformers(pipes, folders, text, options):
    expected = their_pipeline(ZERO_SHOT, folders[ZERO_SHOT])(text, **OPTIONS[ZERO_SHOT] | options)
    expected = {"labels": expected["labels"], "scores": expected["scores"], "truncated": text is LONG}
    assert_alike(pipes[ZERO_SHOT](text, **options), expected)


def test_zero_shot_needs_labels_and_a_place_for_them(folders):
    pipe = load(ZERO_SHOT, folders[ZERO_SHOT])
    assert sorted(pipe(TEXT, ["{0.__class__}", "b"])["labels"]) == ["b", "{0.__class__}"]
    with pytest.raises(ConfigError, match="needs candidate_labels"):
        pipe(TEXT)
    with pytest.raises(ConfigError, match="hypothesis_template"):
        pipe(TEXT, ["a"], hypothesis_template="{0.__class__}")


def test_answers_are_the_best_spans_of_every_window(tmp_path):
    from transformers import AutoTokenizer

    reference, context = save_headed(tmp_path, ANSWER), " ".join(f"w{number}" for number in range(160, 250))
    limits = {"truncation": "only_second", "max_length": 40, "stride": 10, "return_overflowing_tokens": True}
    totals, nothing = {}, []
    for window in AutoTokenizer.from_pretrained(tmp_path)(OTHER, context, **limits).encodings:
        inside = [place for place, text in enumerate(window.sequence_ids) if text == 1]
        odds = np.exp(reference_output(reference, {"input_ids": window.ids, "token_type_ids": window.type_ids}))
        starts, ends = (odds / odds[[0, *inside]].sum(axis=0)).T
        nothing.append(starts[0] * ends[0])
        spans = [(starts[a] * ends[b], a, b) for a, b in itertools.product(inside, inside) if 0 <= b - a < 4]
        for score, a, b in sorted(spans)[-16:]:
            key = window.offsets[a][0], window.offsets[b][1]
            totals[key] = totals.get(key, 0) + float(score)
    best = sorted(totals, key=totals.get, reverse=True)[:3]
    expected = [{"text": context[a:b], "start": a, "end": b, "score": totals[a, b]} for a, b in best]

    pipe = load(ANSWER, tmp_path, max_seq_len=40, doc_stride=10, max_answer_len=4)
    assert_alike(pipe((OTHER, context), top_k=3), {**expected[0], "truncated": False, "answers": expected})
    answers = pipe((OTHER, "fox"), top_k=2, handle_impossible_answer=True)["answers"]
    assert sorted(each["text"] for each in answers) == ["", "fox"]


def test_a_question_comes_in_every_usual_form(pipes):
    pipe, fields = pipes[ANSWER], {"question": OTHER, "context": TEXT}
    assert pipe(fields) == pipe(**fields) == pipe(OTHER, context=TEXT)
    assert pipe(fields) == pipe(OTHER, TEXT) == pipe(question=[OTHER], context=[TEXT])[0]
    assert pipe(fields) == pipe([TEXT], question=OTHER)[0]
    assert pipe((OTHER, "foxesfoxes"))["text"] == "foxesfoxes"
    with pytest.raises(InputError, match="context is empty"):
        pipe((OTHER, " "))
    with pytest.raises(InputError, match="shorten the question"):
        pipe((LONG, LONG))


@pytest.mark.parametrize(
    ("guess", "meant"),
    [
        ("rerank", RANK),
        ("sentiment", CLASSIFY),
        ("qa", ANSWER),
        ("text_embeddings", "sentence-embedding"),
        ("speech-to-text", "auto-speech-recognition"),
        ("chat", "text-generation"),
        ("token-clasification", TAG),
    ],
)
def test_an_unknown_task_points_to_the_right_one(guess, meant):
    with pytest.raises(RegistryError, match=f"Did you mean '{meant}'"):
        build_pipeline(guess)


@pytest.mark.parametrize(("alias", "task"), [("sentiment-analysis", CLASSIFY), ("nli", CLASSIFY), ("ner", TAG)])
def test_transformers_names_are_aliases(folders, alias, task):
    assert load(alias, folders[task]).task == task
