"""A program that was written against a release keeps working: today's surface holds each recorded one."""

import json
from pathlib import Path

import pytest

import modelyard
from modelyard import build_pipeline
from modelyard.registry import MODELS
from tests.isolation import restored_registries  # noqa: F401
from tests.released import surface

RECORDINGS = {
    path.parent.name: json.loads(path.read_text()) for path in Path(__file__).parent.glob("recordings/*/surface.json")
}
FIRST = RECORDINGS["54dbdfd"]

# Plumbing that no released page names.
REMOVED = {
    "member modelyard.Model.stands_in",
    *(f"member modelyard.models.pytorch.Transformers{kind}.tasks" for kind in ("Causal", "Encoder", "Seq2Seq")),
    "models ranks/rank-folder",
    "member modelyard.pipelines.DistributedPipeline.model_task",
}


@pytest.mark.parametrize("release", sorted(RECORDINGS))
def test_the_released_surface_holds(release):
    faults = [f"{key}: {why}" for key, why in surface.faults(RECORDINGS[release]).items() if key not in REMOVED]
    assert not faults, "\n".join(faults)


def faults_of(key):
    surface.members.cache_clear()
    try:
        return surface.faults(FIRST).get(key)
    finally:
        surface.members.cache_clear()


@pytest.mark.parametrize(
    ("released", "today", "fault"),
    [
        (lambda a, b=1: 0, lambda a, b=1, c=2, *, d=3, **more: 0, None),
        (lambda a, *, b: 0, lambda a=0, b=1: 0, None),
        (lambda a, /, *rest, **more: 0, lambda b, /, *others, **options: 0, None),
        (lambda a, b: 0, lambda a: 0, "b is gone"),
        (lambda a, b: 0, lambda a, c=0: 0, "b is gone"),
        (lambda a, b: 0, lambda b, a: 0, "a is gone or has moved"),
        (lambda a, b: 0, lambda a, *, b: 0, "b is gone or has moved"),
        (lambda a, b: 0, lambda a, b, /: 0, "a is gone or has moved"),
        (lambda a, **more: 0, lambda a: 0, "more is gone"),
        (lambda a, *rest: 0, lambda a, b=0, *rest: 0, "b takes what went to *rest"),
        (lambda a: 0, lambda a, *, b: 0, "b is a new required parameter"),
        (lambda a=1: 0, lambda a: 0, "the default of a was 1 and is gone"),
        (lambda a=1: 0, lambda a=2: 0, "the default of a was 1 and is 2"),
    ],
)
def test_which_changes_of_a_signature_are_faults(monkeypatch, released, today, fault):
    monkeypatch.setattr(modelyard, "probe", today, raising=False)
    found = surface.faults({"import modelyard.probe": surface.describe(released)})
    assert fault in found["import modelyard.probe"] if fault else not found


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("import modelyard.errors.InputError", lambda patch: patch.delattr("modelyard.errors.InputError")),
        ("import modelyard.errors.ConfigError", lambda patch: patch.setattr("modelyard.errors.ConfigError", KeyError)),
        ("import modelyard.pipelines.Options", lambda patch: patch.setattr(modelyard.pipelines, "Options", dict)),
        ("import modelyard.pipeline", lambda patch: patch.setattr(modelyard.pipelines, "pipeline", build_pipeline)),
        ("member modelyard.Tasks.onnx_base", lambda patch: patch.setattr(modelyard.Tasks, "onnx_base", "onnx")),
        ("member modelyard.Pipeline.collate", lambda patch: patch.setattr(modelyard.Pipeline, "collate", None)),
        ("models text-generation/llama", lambda patch: patch.delitem(MODELS.modules["text-generation"], "llama")),
    ],
)
def test_damage_to_the_package_is_found(monkeypatch, key, damage):
    assert faults_of(key) is None
    with monkeypatch.context() as patch:
        damage(patch)
        assert faults_of(key)


@pytest.mark.parametrize(
    ("key", "fact", "value"),
    [
        ("config LoadOptions precision", "choices", ["fp64"]),
        ("options text-generation/text-generation top_k", "default", "49"),
        ("command modelyard run --format", "choices", ["pdf"]),
        ("command modelyard run --chat", "kind", "value"),
        ("route POST /v1/audio/transcriptions response_format", "choices", ["pdf"]),
        ("models text-generation/llama", "path", "modelyard.models.gpt2.GPT2"),
    ],
)
def test_a_key_a_flag_or_a_field_that_differs_or_is_gone_is_found(key, fact, value):
    assert fact in FIRST[key]
    assert surface.faults({key: {fact: value}, f"{key}-old": {}}).keys() == {key, f"{key}-old"}


def test_a_new_required_field_is_found():
    key = "route POST /v1/embeddings input"
    assert (
        surface.faults({name: facts for name, facts in FIRST.items() if name != key})[key] == "it is new and required"
    )
