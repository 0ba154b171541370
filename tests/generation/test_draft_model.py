"""A draft model changes how many steps a result takes, and nothing else."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from modelyard import build_pipeline
from modelyard.errors import ConfigError, ModelyardError
from modelyard.generation.draft_model import DraftModel
from modelyard.generation.scheduler import FULL_BATCH
from tests.checkpoints import CORPUS, save_causal
from tests.encoder_checkpoints import save_t5
from tests.generation.helpers import load, reference_logits, reference_model, streamed

ITSELF = {"precision": "int8"}
PLAIN = {"max_new_tokens": 60, "eos_token_id": [], "prompt_lookup_num_tokens": 0}


@pytest.fixture(autouse=True)
def _a_low_cost(monkeypatch):
    """A tiny model's graph is about as large in every precision."""
    init = DraftModel.__init__
    monkeypatch.setattr(DraftModel, "__init__", lambda self, decoder, _, *rest: init(self, decoder, 0.1, *rest))


@pytest.fixture
def drafts(monkeypatch):
    """How many tokens of each draft were accepted, and how many it had."""
    outcomes, record = [], DraftModel.record
    monkeypatch.setattr(DraftModel, "record", lambda self, *counts: (outcomes.append(counts), record(self, *counts)))
    return outcomes


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """Another architecture, with fewer positions and some unused tokens."""
    folder = tmp_path_factory.mktemp("stranger")
    save_causal(folder, "gpt2", seed=1, vocab_size=448, n_positions=200)
    return folder


@pytest.mark.parametrize(
    "options", [{}, {"repetition_penalty": 1.3}, {"temperature": 0.8, "seed": 1}, {"top_p": 0.9, "top_k": 0, "seed": 2}]
)
def test_results_are_the_same_and_most_guesses_hit(tiny_llama, options, drafts):
    pipe, plain = (load(tiny_llama, **PLAIN, **options, **more) for more in ({"draft_model": ITSELF}, {}))
    assert [pipe(text) for text in CORPUS] == plain(CORPUS)
    assert sum(accepted for accepted, _ in drafts) > 100  # of 240 tokens
    assert any(accepted < proposed for accepted, proposed in drafts)
    assert streamed(pipe, "Once upon")


def test_samples_follow_transformers_distribution_whatever_is_guessed(tiny_llama, stranger, drafts):
    """The second token is the first that a draft can reach."""
    allowed, runs = [100, 101, 102], 1500
    others = [token for token in range(384) if token not in allowed]
    pipe = load(tiny_llama, draft_model=stranger, temperature=2, max_new_tokens=3, suppress_tokens=others)
    model, ids = reference_model(tiny_llama), pipe.tokenizer.encode("Hi")

    def chances(*tokens):
        weights = np.exp(reference_logits(model, [*ids, *tokens])[-1, allowed] / 2)
        return weights / weights.sum()

    expected = runs * np.array(
        [[chances()[a] * chances(x)[b] * chances(x, y) for b, y in enumerate(allowed)] for a, x in enumerate(allowed)]
    )
    counts = np.zeros((3, 3, 3))
    for seed in range(runs):
        counts[tuple(token - 100 for token in pipe("Hi", seed=seed)["token_ids"])] += 1
    assert ((counts - expected) ** 2 / expected).sum() < 54  # chi-squared with 26 degrees of freedom, at 0.1%
    assert min(drafts.count((0, 1)), drafts.count((1, 1))) > 100


def test_it_backs_off_when_its_guesses_miss(tiny_llama, stranger, drafts):
    pipe = load(tiny_llama, draft_model=stranger, **{**PLAIN, "max_new_tokens": 250})
    assert [pipe(text[:9]) for text in CORPUS] == load(tiny_llama, **{**PLAIN, "max_new_tokens": 250})(
        [text[:9] for text in CORPUS]
    )
    assert 0 < len(drafts) < 15


def test_it_backs_off_when_answers_end_before_a_guess_hits(tiny_llama, stranger, drafts):
    first, second = load(tiny_llama, **PLAIN)("Hi")["token_ids"][:2]
    pipe = load(tiny_llama, draft_model=stranger, **{**PLAIN, "eos_token_id": second})
    assert [pipe("Hi")["token_ids"] for _ in range(40)] == [[first]] * 40
    assert 0 < len(drafts) < 15


def test_it_rests_beside_other_requests_and_beams(tiny_llama, drafts):
    pipe = load(tiny_llama, draft_model=ITSELF, **PLAIN)
    pipe(["Hi"] * FULL_BATCH)
    pipe("Hi", num_beams=2)
    assert not drafts


def test_t5_drafts_for_each_source(tmp_path, drafts):
    save_t5(tmp_path)
    pipe, plain = (
        build_pipeline("text2text-generation", tmp_path, **PLAIN, **more) for more in ({"draft_model": ITSELF}, {})
    )
    assert [pipe(text) for text in CORPUS] == plain(CORPUS)
    assert sum(accepted for accepted, _ in drafts) > 0.5 * 60 * len(CORPUS)


def test_it_survives_pickling(tiny_llama, drafts):
    pickle.loads(pickle.dumps(load(tiny_llama, draft_model=ITSELF, **PLAIN)))("Hi")
    assert drafts


def test_a_model_that_cannot_draft_is_refused(tiny_llama, tmp_path):
    save_causal(tmp_path / "large", vocab_size=2000)
    save_t5(tmp_path / "t5")
    for draft, message in [
        (tmp_path / "large", "must share a tokenizer"),
        (tmp_path / "t5", "T5 cannot draft for a Llama"),
        ({"precison": "int8"}, "precision"),
        ({"draft_model": ITSELF}, "of its own"),
    ]:
        with pytest.raises(ConfigError, match=f"(?s)draft_model.*{message}"):
            load(tiny_llama, draft_model=draft)


@pytest.mark.parametrize(
    ("draft", "message"),
    [
        ("", "'draft_model' is '': should be a name, a folder, or a section"),
        (5, "'draft_model' is 5: should be a name, a folder, or a section"),
        ({"source": ""}, "'draft_model.source' is ''"),
        ({"backend": "torch"}, "'draft_model.backend' is 'torch': should be 'onnx'"),
        ({"prefix_cache_mb": 5}, "drop 'draft_model.prefix_cache_mb'"),
        ({"revision": "main"}, "drop 'draft_model.revision': without a 'source'"),
        ({"model_dir": "x"}, "unknown key 'draft_model.model_dir'"),
        ({"sorce": "x"}, "unknown key 'draft_model.sorce'. Did you mean 'source'"),
    ],
)
def test_a_wrong_section_is_refused_before_the_weights_are_needed(tiny_llama, tmp_path, draft, message):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    for path in tiny_llama.glob("tokenizer*"):
        shutil.copy(path, tmp_path)
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, draft_model=draft)


def test_an_export_drafts_for_an_export(tiny_llama, tmp_path, drafts):
    plain = load(tiny_llama, **PLAIN)
    plain.export(tmp_path / "exact")
    load(tiny_llama, **ITSELF).export(tmp_path / "rough")
    assert build_pipeline(model=tmp_path / "exact", draft_model=tmp_path / "rough")("Hi") == plain("Hi")
    assert sum(accepted for accepted, _ in drafts) > 20


def test_local_files_only_holds_for_the_draft_model_too(tiny_llama, stranger):
    pipe = load(tiny_llama, draft_model=stranger, local_files_only=True)
    assert pipe.config["model"]["draft_model"] == {"source": str(stranger), "local_files_only": True}
    with pytest.raises(ModelyardError, match=r"^draft_model: .*gone"):
        load(tiny_llama, draft_model=stranger / "gone", local_files_only=True)


@pytest.mark.real
def test_the_ready_config_gives_fp32s_tokens(drafts):
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    with build_pipeline(config=Path(__file__).parents[2] / "configs" / "text-generation-drafts.yaml") as pipe:
        tokens, ids = pipe(chat, max_new_tokens=32)["token_ids"], pipe.preprocessor(chat)["input_ids"][0].tolist()
        assert pipe.model.logits(ids + tokens)[len(ids) - 1 : -1].argmax(axis=1).tolist() == tokens
    assert sum(accepted for accepted, _ in drafts) > 16
