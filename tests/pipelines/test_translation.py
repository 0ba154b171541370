import json
import pickle
from pathlib import Path

import pytest

import modelyard
from modelyard import Model, Tasks, build_pipeline
from modelyard.cli import main
from modelyard.errors import ConfigError, InputError, ModelyardWarning, RegistryError
from modelyard.integrations.ray.worker import Recipe
from modelyard.models.architectures.t5 import T5
from modelyard.registry import MODELS
from tests.bart_checkpoints import generated, save_bart, save_marian
from tests.encoder_checkpoints import TEXT2TEXT, V1_1, load, save_t5, write_json
from tests.generation.helpers import edit_json
from tests.server.harness import named, refusal, serving
from tests.tokenizer_checkpoints import save_marian_pieces

GERMAN, FRENCH = "translation_en_to_de", "translation_en_to_fr"
SUB_TASKS = {
    "summarization": {"prefix": "one after another: "},
    GERMAN: {"prefix": "Hello: ", "max_length": 5},
    FRENCH: {"prefix": "the lazy dog: ", "max_length": 7, "num_beams": 2},
}


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    save_t5(folder := tmp_path_factory.mktemp("t5"), task_specific_params=SUB_TASKS, **V1_1)
    return folder


@pytest.fixture(scope="module")
def answers(t5):
    pipe = load(TEXT2TEXT, t5)
    results = {GERMAN: pipe("fox", sub_task=GERMAN, num_beams=4), FRENCH: pipe("fox", sub_task=FRENCH)}
    assert results[GERMAN] != results[FRENCH]
    return {name: {**result, "translation": result["text"]} for name, result in results.items()}


def test_the_pair_chooses_t5s_sub_task(t5, answers):
    assert load(GERMAN, t5)("fox") == answers[GERMAN]
    assert load(GERMAN, t5)("fox", tgt_lang="fr") == answers[FRENCH]
    assert load(None, t5, config={"task": FRENCH})("fox") == answers[FRENCH]
    assert load(FRENCH, t5, config={"task": GERMAN, "pipeline": {"tgt_lang": "de"}})("fox") == answers[FRENCH]
    assert load("translation", t5, sub_task=FRENCH)("fox") == answers[FRENCH]
    assert load("translation_eng_to_fra", t5, backend="torch")("fox") == answers[FRENCH]


def test_t5_refuses_a_wrong_pair_and_does_not_guess_one(t5):
    for task, options in (("translation_de_to_en", {}), (GERMAN, {"sub_task": FRENCH})):
        with pytest.raises(ConfigError, match=f"It has {GERMAN}, {FRENCH}"):
            load(task, t5, **options)
    with pytest.raises(ConfigError, match="several pairs"):
        load("translation", t5)("fox")
    with pytest.raises(RegistryError, match="unknown task"):
        load("translation_en_to_", t5)


def test_the_pair_survives_configs_pickles_saves_and_exports(t5, answers, tmp_path):
    pipe = load(FRENCH, t5)
    pipe.save_pretrained(tmp_path / "saved")
    pipe.export(tmp_path / "export")
    copies = [build_pipeline(config=pipe.config), pickle.loads(pickle.dumps(pipe))]
    for copy in (*copies, load(None, tmp_path / "saved"), load("translation", tmp_path / "export")):
        assert (copy.task, copy("fox")) == ("translation", answers[FRENCH])
    assert load(GERMAN, tmp_path / "export")("fox") == answers[GERMAN]
    assert modelyard.verify(pipe, texts=["fox"]).checks[-1].name == "greedy answers"


def test_a_folder_may_name_the_pair_and_the_models_class(t5, answers, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS.modules[TEXT2TEXT], "own", own := type("Own", (T5,), {}))
    load("translation", t5).save_pretrained(tmp_path)
    edit_json(tmp_path / "configuration.json", task=FRENCH, model={"type": "own"})
    pipe = load(None, tmp_path)
    assert (type(pipe.model), pipe("fox")) == (own, answers[FRENCH])
    assert type(Model.from_pretrained(t5, task=FRENCH)) is T5


def test_the_pair_reaches_a_ray_worker(t5, answers):
    pytest.importorskip("ray")
    assert Recipe.of(task=FRENCH, model=t5, threads=1).build()("fox") == answers[FRENCH]


def test_the_command_line_takes_the_pair(t5, answers, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["modelyard", "run", FRENCH, "fox", "--model", str(t5), "--json"])
    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 0
    assert json.loads(capsys.readouterr().out).items() >= answers[FRENCH].items()


def test_the_server_takes_the_pair_from_the_path(t5, answers):
    with serving(named("t5", GERMAN, t5)) as server:
        for name, pair in (("t5", GERMAN), ("translation", GERMAN), (FRENCH, FRENCH)):
            assert server.post(f"pipelines/{name}", input="fox").json() == answers[pair]
        assert "no translation" in str(refusal(server.post("pipelines/translation_en_to_es", input="fox")))
        assert (
            server.post("completions", model="t5", prompt="fox").json()["choices"][0]["text"] == answers[GERMAN]["text"]
        )
    with serving(named("de", GERMAN, t5), named("fr", FRENCH, t5)) as server:
        assert server.post(f"pipelines/{FRENCH}", input="fox").json() == answers[FRENCH]


@pytest.mark.parametrize("options", [{}, {"num_beams": 1}], ids=str)
def test_every_chunk_of_a_stream_has_the_translation(t5, options):
    pipe = load(FRENCH, t5, suppress_tokens=range(90, 256), **options)
    chunks = list(pipe.stream_generate("fox"))
    assert all(chunk["translation"] == chunk["text"] for chunk in chunks)
    assert "".join(chunk["delta"] for chunk in chunks) == pipe("fox")["translation"] != ""


def test_modelscopes_separator_is_refused_and_not_translated(t5):
    with pytest.raises(InputError, match="Pass a list"):
        load(GERMAN, t5)("fox<SENT_SPLIT>dog")


def test_with_no_task_marian_translates_and_t5_does_not(t5, tmp_path):
    reference = save_marian(tmp_path)
    pipe = load(None, tmp_path, max_new_tokens=6)
    assert (pipe.task, load(None, t5).task) == (Tasks.translation, TEXT2TEXT)
    assert pipe("fox")["token_ids"] == generated(reference, pipe.tokenizer.encode("fox"), num_beams=4, max_new_tokens=6)


@pytest.mark.parametrize("stated", [("en", "es"), ("eng", "spa")], ids=str)
def test_marian_takes_only_its_own_pair(tmp_path, stated):
    save_marian(tmp_path, *stated)
    pipe = load("translation_en_to_es", tmp_path, max_new_tokens=4)
    assert pipe("fox") == load("translation", tmp_path, max_new_tokens=4)("fox")
    with pytest.raises(ConfigError, match="not into fr"):
        load(FRENCH, tmp_path)
    with pytest.raises(ConfigError, match="not from de"):
        pipe("fox", src_lang="de")


def test_a_marian_for_many_languages_gets_the_targets_token(tmp_path):
    save_marian(tmp_path, "gem", "mul")
    (tmp_path / "tokenizer.json").unlink()
    write_json(tmp_path / "tokenizer_config.json", {"source_lang": "gem", "target_lang": "mul"})
    save_marian_pieces(tmp_path)
    pipe = load("translation", tmp_path, max_new_tokens=4)
    assert pipe("fox", tgt_lang="fra") == pipe(">>fr<< fox") != pipe("fox")
    with pytest.raises(ConfigError, match="not into es"):
        pipe("fox", tgt_lang="es")
    with pytest.warns(ModelyardWarning, match="cannot tell"):
        pipe("fox", src_lang="en", tgt_lang="fr")


def test_a_checkpoint_that_states_no_languages_refuses_a_pair(tmp_path):
    save_bart(tmp_path)
    with pytest.raises(ConfigError, match="does not state its languages"):
        load(GERMAN, tmp_path)


@pytest.mark.real
def test_the_ready_config_translates():
    pipe = build_pipeline(config=Path(__file__).parents[2] / "configs/translation.yaml")
    assert pipe("The house is wonderful.")["translation"] == "Das Haus ist wunderbar."
    assert pipe("The house is wonderful.", tgt_lang="fr")["translation"] == "La maison est merveilleuse."
