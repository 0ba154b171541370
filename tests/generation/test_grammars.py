"""Answers that obey a schema, a regex, choices or a grammar, from a random model that would never do so by itself."""

import datetime
import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, field_validator

from modelyard import build_pipeline
from modelyard.errors import ConfigError, InputError, PipelineError
from modelyard.generation.grammar import GrammarRule
from modelyard.generation.sampling import Sampling
from modelyard.preprocessors.text import grammars
from tests.checkpoints import save_causal
from tests.encoder_checkpoints import TEXT2TEXT, save_t5

NAME = {"type": "string", "maxLength": 6}
RECORD = {
    "type": "object",
    "properties": {
        "first_name": NAME,
        "is_member": {"type": "boolean"},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["first_name", "is_member", "age"],
}
SEARCHES = [
    {},
    {"temperature": 1, "seed": 1},
    {"temperature": 1, "seed": 1, "num_return_sequences": 3},
    {"num_beams": 3, "num_return_sequences": 3},
]

leaves = st.one_of(
    st.sampled_from(
        [
            {"type": "boolean"},
            {"type": "null"},
            {"type": "string", "format": "date"},
            {"type": "string", "pattern": "^[a-c]{1,3}-\\d$"},
        ]
    ),
    st.builds(
        lambda low, more: {"type": "string", "minLength": low, "maxLength": low + more},
        st.integers(0, 2),
        st.integers(0, 3),
    ),
    st.builds(
        lambda low, more, step: {"type": "integer", "minimum": low, "maximum": low + more, "multipleOf": step},
        st.integers(-50, 50),
        st.integers(3, 90),
        st.integers(1, 3),
    ),
    st.just({"type": "number", "exclusiveMinimum": -1.5, "maximum": 2}),
    st.lists(st.text(max_size=3) | st.integers(-9, 9), min_size=1, max_size=3, unique=True).map(
        lambda values: {"enum": values}
    ),
)


def containers(inner):
    objects = st.dictionaries(st.text('ab"é ', min_size=1, max_size=3), inner, max_size=3)
    return st.one_of(
        st.builds(
            lambda parts, count: {"type": "object", "properties": parts, "required": list(parts)[:count]},
            objects,
            st.integers(0, 3),
        ),
        st.builds(
            lambda item, low: {"type": "array", "items": item, "minItems": low, "maxItems": 2}, inner, st.integers(0, 2)
        ),
        st.lists(inner, min_size=1, max_size=2).map(lambda options: {"anyOf": options}),
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_causal(folder := tmp_path_factory.mktemp("llama"), max_position_embeddings=512)
    return folder


def load(folder, **keywords):
    return build_pipeline(
        "text-generation", folder, **{"device": "cpu", "threads": 1, "max_new_tokens": 200, **keywords}
    )


@pytest.fixture(scope="module")
def pipe(folder):
    return load(folder)


def test_every_finished_answer_validates(pipe):
    finished = []

    @settings(derandomize=True, deadline=None, max_examples=120, database=None)
    @given(st.recursive(leaves, containers, max_leaves=5), st.sampled_from(SEARCHES))
    def check(schema, search):
        result = pipe("Once", schema=schema, **search)
        for each in result.get("sequences", [result]):
            finished.append(each["finish_reason"] == "stop")
            if finished[-1]:
                jsonschema.validate(each["parsed"], schema, format_checker=jsonschema.FormatChecker())
                assert each["parsed"] == json.loads(each["text"])

    check()
    assert sum(finished) > 0.9 * len(finished) > 100


@pytest.mark.parametrize("search", SEARCHES, ids=str)
@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"[A-C]/\d{2}é"}, r"[A-C]/[0-9]{2}é"),
        ({"choices": ["yes", 'no "way"', "你好\x7f"]}, 'yes|no "way"|你好\x7f'),
        ({"grammar": 'start: item ("," item)~1..2\nitem: "(" /[xy]/ ")"'}, r"\([xy]\)(,\([xy]\)){1,2}"),
    ],
)
def test_the_other_forms_hold(pipe, form, pattern, search):
    result = pipe("Once", **form, **search)
    assert all(re.fullmatch(pattern, each["text"]) for each in result.get("sequences", [result]))


@pytest.mark.parametrize("search", SEARCHES[:2], ids=str)
@pytest.mark.parametrize(
    "loading",
    [
        {},
        {"kernels": "portable"},
        {"backend": "torch"},
        {"draft_model": {"precision": "int8"}},
        {"attention_cache_mb": 0.1},
    ],
    ids=str,
)
def test_forced_tokens_take_no_step_and_change_no_text(folder, monkeypatch, loading, search):
    pipe, steps = load(folder, **loading, **search, schema=RECORD), []
    step = pipe.model.engine._decoder.step
    monkeypatch.setattr(pipe.model.engine._decoder, "step", lambda feeds: steps.append(1) or step(feeds))
    result = pipe("Once")
    assert len(steps) < len(result["token_ids"]) * 0.7
    *_, last = chunks = list(pipe.stream_generate("Once"))
    assert ("".join(chunk["delta"] for chunk in chunks), last["parsed"]) == (result["text"], result["parsed"])
    short = pipe("Once", max_new_tokens=4)
    assert (short["token_ids"], short["finish_reason"], short["parsed"]) == (result["token_ids"][:4], "length", None)
    monkeypatch.setattr(Sampling, "is_forced", False)
    assert pipe("Once") == result


def test_a_greedy_search_gets_the_same_text_without_most_masks(pipe, monkeypatch):
    @settings(max_examples=30, deadline=None, derandomize=True, database=None)
    @given(st.recursive(leaves, containers, max_leaves=5))
    def check(schema):
        quick = pipe("Once", schema=schema, repetition_penalty=1.3)
        with monkeypatch.context() as patch:
            patch.setattr(GrammarRule, "surely_allows", lambda *_: False)
            assert pipe("Once", schema=schema, repetition_penalty=1.3) == quick

    check()


def test_neighbours_with_other_grammars_change_nothing(pipe):
    forms = [{"schema": RECORD}, {"regex": "[0-9]{20}"}, {"max_new_tokens": 20}, {"choices": ["a" * 30, "b" * 30]}]
    expected = [pipe("Once", **form)["text"] for form in forms]
    streams = [pipe.stream_generate("Once", **form) for form in forms]
    firsts = [next(stream) for stream in streams]
    assert [[first, *stream][-1]["text"] for first, stream in zip(firsts, streams, strict=True)] == expected


def test_a_pydantic_model_gives_an_instance(pipe):
    class Inner(BaseModel):
        flag: bool

    class Outer(BaseModel):
        parts: list[Inner] = Field(min_length=1, max_length=2)

    class Never(Inner):
        @field_validator("flag")
        @classmethod
        def refuse(cls, value):
            raise ValueError("never")

    assert isinstance(pipe("Once", schema=Outer)["parsed"].parts[0], Inner)
    with pytest.raises(PipelineError, match="not its validators"):
        pipe("Once", schema=Never)


def test_a_call_replaces_the_pipelines_form(folder):
    assert load(folder, schema=RECORD)("Once", choices=["a"])["text"] == "a"


def test_a_required_key_need_not_be_listed(pipe):
    schema = {"allOf": [{"properties": {"a": {"const": 1}}, "required": ["a"]}], "type": "object", "properties": {}}
    assert pipe("Once", schema=schema, max_new_tokens=8)["text"].startswith('{"a": 1')


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"properties": {"a": {"not": {}}}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"schema": {"type": "string", "format": "colour"}}, "format: colour"),
        ({"schema": {"oneOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}}, "oneOf"),
        ({"schema": {"$ref": "other.json"}}, "other.json"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"schema": {"const": object()}}, "not JSON"),
        ({"schema": "{}"}, "JSON Schema as a mapping"),
        ({"schema": {"enum": ["x" * 200_001]}}, "limit is 200,000"),
        ({"schema": {"properties": {"id": {"enum": [2**53 + 1]}}}}, "enum has an integer beyond"),
        ({"schema": {"const": [-(2**60)]}}, "const has an integer beyond"),
        ({"schema": {"type": "object", "minProperties": 2}}, "minProperties"),
        ({"schema": {"name": "record", "schema": RECORD}}, "the JSON Schema itself"),
        ({"regex": "a\ud800"}, "regex"),
        ({"grammar": "start: word\nword[temperature=0.1]: /a+/"}, "temperature"),
        ({"choices": ["a"], "min_new_tokens": 5}, "At token 2, min_new_tokens forbids"),
        ({"choices": ["a"], "min_length": 50, "num_beams": 2}, "min_length forbids"),
        ({"regex": "7{40}", "no_repeat_ngram_size": 1}, "no_repeat_ngram_size forbids"),
        ({"regex": "(?=a)"}, "regex cannot be enforced"),
        ({"grammar": "start: nothing"}, "grammar cannot be enforced"),
        ({"choices": []}, "choices"),
        ({"regex": "a", "choices": ["a"]}, "not both"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_enforced_is_refused(pipe, options, message):
    with pytest.raises(ConfigError, match=message):
        pipe("Once", **options)


@pytest.mark.parametrize("options", [{"schema": {"not": {}}}, {"tools": [{"function": {"name": "f"}}] * 2}], ids=str)
def test_a_wrong_form_fails_the_call_and_not_each_input(pipe, options):
    with pytest.raises(ConfigError):
        pipe(["Once", "Twice"], on_error="return", **options)


def allows(pipe, schema, value):
    lark = grammars.Lark(pipe._grammars)
    matcher = pipe._grammars.matcher(lark.finish(lark.schema(schema)), "schema").deep_copy()
    tokens = pipe.tokenizer.encode_literally(json.dumps(value))
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": '^[^"]*$'}, "a\\b\n", 'a"'),
        ({"pattern": r"^[^-\\]+$"}, '"b', "\\"),
        ({"pattern": r"^\[[^\]]+\]$"}, "[a]", "[]]"),
        ({"format": "time"}, "10:00:59Z", "10:00:60Z"),
        ({"format": "time"}, "10:00:00.123456789-01:00", "10:00:00.1234567890-01:00"),
        ({"format": "date-time"}, "2024-02-29T10:00:59Z", "2023-02-29T10:00:59Z"),
        ({"format": "date-time"}, "2023-12-31T10:00:59+01:00", "2023-12-31T10:00:60+01:00"),
        ({"items": {"format": "date", "pattern": "^19"}}, ["1904-02-29"], ["1900-02-29"]),
        ({"type": "integer", "maximum": 2**53 + 3}, 2**53, 2**53 + 4),
        ({"additionalProperties": {"properties": {"a": {}}}}, {"k": {"a": 1}}, {"k": {"b": 1}}),
        ({"properties": {"p": {"properties": {"a": {}}, "required": ["b"]}}}, {"p": {"b": 1}}, {"p": {}}),
        (
            {"properties": {"a": {}, "b": {}}, "anyOf": [{"properties": {"a": {"const": 1}}}]},
            {"a": 1, "b": 2},
            {"a": 2, "b": 2},
        ),
    ],
    ids=str,
)
def test_a_schema_holds_at_its_edges(pipe, schema, good, bad):
    assert (allows(pipe, schema, good), allows(pipe, schema, bad)) == (True, False)


def test_a_date_is_in_the_calendar(pipe):
    def exists(year, month, day):
        try:
            return bool(datetime.date(year, month, day))
        except ValueError:
            return False

    for year in (0, 4, 400, 1900, 1996, 2000, 2023, 2024, 2100):
        for month, day in ((1, 31), (2, 9), (2, 28), (2, 29), (2, 30), (4, 31), (12, 29)):
            assert allows(pipe, {"format": "date"}, f"{year:04}-{month:02}-{day:02}") == exists(year, month, day)


def test_there_may_be_thousands_of_choices(pipe):
    choices = [f"item {number}" for number in range(5000)]
    assert pipe("Once", choices=choices)["text"] in choices


def test_what_a_stop_string_cut_is_not_a_value(pipe):
    assert pipe("Once", schema={"const": 123}, stop="3")["parsed"] is None
    assert pipe("Once", schema={"const": 123}, stop="4")["parsed"] == 123


def test_the_tokenizers_end_serves_even_if_its_id_is_zero(pipe, monkeypatch):
    monkeypatch.setattr(pipe.tokenizer, "id_of", lambda name: 0)
    assert pipe("Once", choices=["a"], eos_token_id=[])["finish_reason"] == "stop"


def test_a_form_that_spells_a_special_token_gets_its_text(pipe):
    assert pipe("Once", choices=["a </s>"])["text"] == pipe("Once", regex=r"a <\/s>")["text"] == "a </s>"
    assert pipe("Once", schema={"const": {"<s>": "</s>"}})["parsed"] == {"<s>": "</s>"}


def test_a_deep_schema_is_refused(pipe):
    schema = {}
    for _ in range(600):
        schema = {"type": "array", "items": schema}
    with pytest.raises(ConfigError, match="schema"):
        pipe("Once", schema=schema)


def test_a_grammar_that_grows_too_costly_fails_alone(pipe):
    neighbour = pipe.stream_generate("Once", max_new_tokens=60, eos_token_id=[])
    next(neighbour)
    with pytest.raises(InputError, match="too complex"):
        pipe(
            "Once",
            grammar='start: s "!"\ns: s s s | s s | "a"',
            suppress_tokens=pipe.tokenizer.encode("!")[1:],
            max_new_tokens=500,
        )
    assert list(neighbour)[-1]["text"] == pipe("Once", max_new_tokens=60, eos_token_id=[])["text"]


def test_compiled_grammars_are_kept_within_a_bound(folder):
    pipe = load(folder, max_new_tokens=1)
    for number in [0, 0, *range(1, 40)]:
        pipe("Once", choices=[str(number)])
    info = pipe._grammars.matcher.cache_info()
    assert (info.misses, info.currsize) == (40, grammars.CACHED_GRAMMARS)


@pytest.mark.parametrize("beams", [1, 3])
def test_an_encoder_decoder_with_sentencepiece_obeys_too(tmp_path, beams):
    save_t5(tmp_path)
    pipe = build_pipeline(TEXT2TEXT, tmp_path, num_beams=beams, forced_bos_token_id=0, forced_eos_token_id=1)
    assert pipe("fox", choices=["the dog", "a fox"])["text"] in ("the dog", "a fox")
    assert re.fullmatch("[ae]{3} o", pipe("fox", regex="[ae]{3} o")["text"])


@pytest.mark.real
def test_flan_t5_chooses_its_own_words():
    pipe = build_pipeline(TEXT2TEXT, "google/flan-t5-small", choices=["positive", "negative"])
    assert [pipe(f"Review: {text} Is it positive or negative?")["text"] for text in ("I love it.", "Awful.")] == [
        "positive",
        "negative",
    ]
