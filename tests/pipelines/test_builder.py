import json
import multiprocessing
import operator
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest

from modelyard import Model, Pipeline, Preprocessor, build_pipeline, pipeline
from modelyard.errors import ConfigError, ModelError, PipelineError, RegistryError
from modelyard.models import CausalModel
from modelyard.registry import MODELS, PIPELINES, PREPROCESSORS

TASK = "text-generation"


@pytest.fixture
def llama(tiny_llama, tmp_path):
    """A copy to change. model_folder writes into the same place."""
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.mark.parametrize("levels", range(6))
def test_each_level_of_precedence_beats_those_below(llama, model_folder, levels):
    checkpoint, folder, config, argument, call = ({"max_new_tokens": n + 1} if n < levels else {} for n in range(5))
    (llama / "generation_config.json").write_text(json.dumps({"suppress_tokens": [2], **checkpoint}))
    pipe = build_pipeline(TASK, model_folder(pipeline=folder), config={"pipeline": config}, **argument)
    tokens = pipe("a", **call)["token_ids"]
    assert len(tokens) == levels if levels else len(tokens) > 200


@pytest.mark.parametrize(("levels", "precision"), [(0, "fp32"), (1, "int8"), (2, "int4"), (3, "fp16")])
def test_load_keys_have_the_same_precedence(llama, model_folder, levels, precision):
    folder, config, argument = ({"precision": p} if n < levels else {} for n, p in enumerate(["int8", "int4", "fp16"]))
    pipe = build_pipeline(TASK, model_folder(model=folder), config={"model": config}, device="cpu", **argument)
    assert pipe.model.precision == precision


def test_the_config_is_plain_and_rebuilds_the_pipeline(tiny_llama):
    pipe = build_pipeline(model=tiny_llama, precision="int8", max_new_tokens=4, stop=("zz",))
    assert pipe.config == {
        "task": TASK,
        "device": "auto",
        "model": {"source": str(tiny_llama), "precision": "int8"},
        "pipeline": {"type": TASK, "max_new_tokens": 4, "stop": ["zz"]},
    }
    pipe.config["pipeline"]["stop"].clear()
    for again in (build_pipeline(config=pipe.config), pickle.loads(pickle.dumps(pipe))):
        assert (again.config, again("fox")) == (pipe.config, pipe("fox"))
        assert again.config["pipeline"]["stop"] == ["zz"]


def test_a_pipeline_is_sent_to_a_spawned_process(tiny_llama):
    pipe = build_pipeline(TASK, tiny_llama, max_new_tokens=4)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(operator.call, pipe, "fox").result() == pipe("fox")


def test_a_class_that_is_not_registered_is_rebuilt_too():
    class Upper(Pipeline):
        def forward(self, inputs):
            return [text.upper() for text in inputs]

    assert build_pipeline(config=Upper(preprocessor=str.strip, batch_size=2).config)(" ab ") == "AB"


def test_pipeline_takes_modelscopes_keywords(tiny_llama, tmp_path):
    path = tmp_path / "a.yaml"
    path.write_text("pipeline: {max_new_tokens: 2}")
    pipe = pipeline(task=TASK, model=str(tiny_llama), config_file=path, pipeline_name=TASK, device="cpu")
    assert len(pipe("fox")["token_ids"]) == 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"model_revision": "v1"}, "no revision 'v1'"),
        ({"model_revision": "v1", "revision": "v2"}, "given twice"),
        ({"framework": "pytorch"}, "ONNX Runtime"),
        ({"pipeline_name": "other"}, "'other' is not registered"),
        ({"precison": "int8"}, "Did you mean 'precision'"),
    ],
)
def test_pipeline_ignores_no_keyword(tiny_llama, keywords, message):
    with pytest.raises((ConfigError, RegistryError), match=message):
        pipeline(TASK, tiny_llama, **keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "No task was given"),
        ({"task": "two"}, "several pipelines.*: a, b"),
        ({"task": "two", "type": "a", "threads": 1}, "'model.threads'.*no 'source'"),
        ({"task": "two", "model": 3}, "not int"),
        ({"task": "two", "type": "a", "preprocessor": 3}, "or a callable"),
        ({"config": 3}, "a path or a mapping"),
    ],
)
def test_arguments_that_do_not_make_a_pipeline(keywords, message):
    for name in "ab":
        PIPELINES.register_module("two", name, type(name, (Pipeline,), {}))
    with pytest.raises(ConfigError, match=message):
        build_pipeline(**keywords)


class TestModelObjects:
    def test_one_is_shared_and_outlives_its_pipelines(self, tiny_llama):
        model = Model.from_pretrained(tiny_llama, precision="int8", device="cpu")
        with build_pipeline(model=model, max_new_tokens=3) as first:
            expected = first("fox")
        second = build_pipeline(TASK, model, max_new_tokens=3)
        assert second.model is model
        assert second.config["device"] == "cpu"
        assert second("fox") == build_pipeline(config=second.config)("fox") == expected

    def test_a_pipeline_closes_the_one_that_it_loaded(self, tiny_llama):
        with build_pipeline(TASK, tiny_llama) as pipe:
            assert pipe.model.sessions
        assert not pipe.model.sessions

    def test_one_cannot_be_loaded_differently_or_moved(self, tiny_llama):
        model = CausalModel.from_pretrained(tiny_llama, device="cpu")
        with pytest.raises(ConfigError, match="loaded already"):
            build_pipeline(TASK, model, precision="int8")
        model.device = "cuda:0"
        with pytest.raises(PipelineError, match="already on cuda:0"):
            build_pipeline(TASK, model, device="cpu")

    @pytest.mark.parametrize("registered", [True, False])
    def test_a_subclass_loads_itself_and_is_rebuilt_as_itself(self, tiny_llama, registered):
        mine = type("Mine", (MODELS.get("llama", TASK),), {})
        if registered:
            MODELS.register_module(TASK, "mine", mine)
        for model in (mine.from_pretrained(tiny_llama), mine(tiny_llama)):
            assert type(build_pipeline(config=build_pipeline(TASK, model).config).model) is mine

    def test_a_folder_without_a_model_says_what_it_lacks(self, tmp_path):
        with pytest.raises(ModelError, match=r"no config\.json with a model_type"):
            build_pipeline(TASK, tmp_path)


class TestPreprocessors:
    @pytest.fixture(autouse=True)
    def _register(self, restored_registries):
        PIPELINES.register_module("echo", "echo", Pipeline)

        @PREPROCESSORS.register_module("nlp", "suffix")
        class Suffix(Preprocessor):
            def __init__(self, text="!", **keywords):
                super().__init__(**keywords)
                self.text = text

            def __call__(self, data):
                return data + self.text

        PREPROCESSORS.register_module("audio", "upper", lambda: str.upper)

    def test_steps_of_every_kind_are_chained_in_order(self):
        steps = [str.strip, {"type": "suffix", "text": "x"}, "upper", PREPROCESSORS.get("suffix", "nlp")]
        assert build_pipeline("echo", preprocessor=steps)(" a ") == "AX!"

    def test_the_highest_level_replaces_the_others(self, model_folder):
        folder = model_folder(preprocessor={"train": {"type": "absent"}, "val": {"type": "suffix", "unused": 1}})
        config = {"preprocessor": "upper"}
        assert build_pipeline("echo", folder)("a") == Preprocessor.from_pretrained(folder)("a") == "a!"
        assert build_pipeline("echo", folder, config=config)("a") == "A"
        assert build_pipeline("echo", folder, config=config, preprocessor=len)("a") == 1

    def test_the_tasks_own_preprocessor_ends_the_chain(self, tiny_llama):
        plain, suffixed = (build_pipeline(TASK, tiny_llama, preprocessor=p, max_new_tokens=4) for p in (None, "suffix"))
        assert suffixed("fox") == plain("fox!") != plain("fox")

    def test_from_pretrained_finds_the_checkpoints_tokenizer(self, tiny_llama):
        assert Preprocessor.from_pretrained(tiny_llama)("fox")["input_ids"][0, 0] == 1

    def test_a_class_without_a_constructor_takes_no_keys(self):
        with pytest.raises(ConfigError, match="no argument 'size'"):
            build_pipeline("echo", preprocessor={"type": type("Bare", (Preprocessor,), {}), "size": 1})


class TestModelFolders:
    def test_keys_that_mean_nothing_here_are_passed_over(self, llama, model_folder):
        folder = model_folder(
            framework="pytorch",
            task=TASK,
            train={"epochs": 1},
            model={"type": "llama", "language": "zh"},
            pipeline={"type": TASK, "sequence_length": 9, "max_new_tokens": 2},
            preprocessor={"type": "text-gen-tokenizer", "first_sequence": "prompt", "padding": True},
        )
        assert len(build_pipeline(model=folder)({"prompt": "fox"})["token_ids"]) == 2

    def test_choices_made_for_another_task_do_not_apply(self, llama, model_folder):
        folder = model_folder(task="chat", model={"type": "x"}, pipeline={"type": "y"}, preprocessor={"type": "z"})
        assert type(build_pipeline(TASK, folder).model) is MODELS.get("llama", TASK)

    def test_one_runs_no_code_and_sets_nothing_about_the_machine(self, llama, model_folder, tmp_path):
        marker = tmp_path / "marker"
        (llama / "ms_wrapper.py").write_text(f"open({str(marker)!r}, 'w')")
        machine = {"session_options": {"optimized_model_filepath": str(marker)}, "threads": 0, "providers": ["x"]}
        elsewhere = {"device": "cuda:9", "source": "/absent", "model_dir": "/absent", "model": "/absent"}
        folder = model_folder(
            imports=["ms_wrapper"],
            allow_remote=True,
            device="cuda:9",
            model=machine | elsewhere,
            pipeline=machine | elsewhere,
            preprocessor={"type": TASK, "model_dir": "/absent"},
        )
        pipe = build_pipeline(TASK, folder)
        assert pipe.config["model"] == {"source": str(folder)}
        assert not marker.exists()

    @pytest.mark.parametrize("wants", ["plugins", "allow_remote"])
    @pytest.mark.parametrize("key", ["task", "model", "pipeline", "preprocessor"])
    def test_a_missing_class_explains_that_no_code_was_run(self, llama, model_folder, key, wants):
        folder = model_folder(**{"task": TASK, key: "custom" if key == "task" else {"type": "custom"}, wants: True})
        with pytest.raises(RegistryError, match=f"'custom'.*asks for {wants}, but modelyard never"):
            build_pipeline(model=folder)
