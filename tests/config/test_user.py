import json
import pickle
import shutil
import sys

import pytest

from modelyard import ModelyardError, build_pipeline
from modelyard.config import read_config
from modelyard.errors import ConfigError, HubError
from tests.isolation import run_python

MODULE = """
from modelyard import Pipeline
from modelyard.registry import PIPELINES

@PIPELINES.register_module("shout", "shout")
class Shout(Pipeline):
    def forward(self, inputs):
        return inputs.upper()
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a config into a folder that is not the working directory."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").mkdir()

    def write(**config):
        path = tmp_path / "configs" / "app.json"
        path.write_text(json.dumps(config))
        return path

    yield write
    for name in ("my_tasks", "nested", "nested.my_tasks"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("source", ["weights", "./weights", "../configs/weights", "weights/"])
def test_a_relative_model_path_starts_at_the_file(write, tiny_llama, source):
    path = write(task="text-generation", model=source)
    shutil.copytree(tiny_llama, path.with_name("weights"))
    assert build_pipeline(config="configs/app.json").config["model"]["source"] == str(path.with_name("weights"))


def test_a_folder_in_the_working_directory_is_not_taken_for_one_beside_the_file(write, tiny_llama):
    shutil.copytree(tiny_llama, "weights")
    with pytest.raises(HubError, match=r"no folder .*configs.weights"):
        build_pipeline(config=write(task="text-generation", model="weights"))


def test_a_preprocessors_folder_starts_at_the_file(write):
    path = write(preprocessor={"type": "text-generation", "model_dir": "words"})
    assert read_config(path)[0].preprocessor[0]["model_dir"] == str(path.with_name("words"))


@pytest.mark.parametrize("source", ["gpt2", "owner/name", "modelscope://owner/name"])
def test_a_hub_id_is_left_alone(write, source):
    assert read_config(write(model=source))[0].model == {"source": source}


@pytest.mark.parametrize(
    ("config", "fragments"),
    [
        ({"modle": "x"}, ["'modle'", "Did you mean 'model'"]),
        ({"task": "text-generaton"}, ["Did you mean 'text-generation'"]),
        ({"device": "cdua"}, ["'device'", "cuda:N"]),
        ({"imports": "a", "nmae": 1}, ["'imports' is 'a'", "Did you mean 'name'"]),
        ({"imports": ["absent"]}, ["'imports'", "No module named 'absent'"]),
        ({"model": {"precison": "int8"}}, ["'model.precison'", "Did you mean 'precision'"]),
        ({"model": {"revison": "main"}}, ["'model.revison'", "Did you mean 'revision'"]),
        ({"model": {"precision": "int7"}}, ["'model.precision' is 'int7'", "'int8'"]),
        ({"model": {"type": "lama"}}, ["'model.type'", "Did you mean 'llama'"]),
        ({"megatron": {"wordl_size": 2}}, ["'megatron.wordl_size'", "Did you mean 'world_size'"]),
        ({"megatron": {"world_size": 0}}, ["'megatron.world_size' is 0"]),
        ({"megatron": {"world_size": 4, "tensor_model_parallel_size": 2}}, ["must equal world_size"]),
        ({"megatron": {"world_size": 2}, "model": {"world_size": 1}}, ["'model.world_size' is 1", "asks for 2"]),
        ({"pipeline": {"max_new_token": 1}}, ["'pipeline.max_new_token'", "Did you mean 'max_new_tokens'"]),
        ({"pipeline": {"top_p": 2}}, ["'pipeline.top_p' is 2"]),
        ({"pipeline": {"precision": "int8"}}, ["'pipeline.precision'", "model section"]),
        ({"pipeline": "text-generaton"}, ["'pipeline.type'", "Did you mean 'text-generation'"]),
        ({"preprocessor": "text-gen-tokeniser"}, ["'preprocessor'", "Did you mean 'text-gen-tokenizer'"]),
        ({"preprocessor": {"type": "text-generation", "first": 1}}, ["'preprocessor'", "'first'"]),
    ],
)
def test_a_mistake_names_the_file_the_key_and_what_is_near(write, tiny_llama, config, fragments):
    path = write(**{"task": "text-generation", **config})
    with pytest.raises(ModelyardError) as caught:
        build_pipeline(model=tiny_llama, config=path)
    assert [part for part in (str(path), *fragments) if part not in str(caught.value)] == []


@pytest.mark.parametrize(
    ("section", "model"),
    [
        ({"world_size": 2}, {"world_size": 2}),
        ({"tensor_model_parallel_size": 2}, {"world_size": 2}),
        ({"checkpoint_tensor_model_parallel_size": 2}, {}),
    ],
)
def test_megatron_s_section_gives_the_world_size(section, model):
    assert read_config({"megatron": section})[0].model == model


def test_a_mistake_in_a_keyword_is_not_blamed_on_the_file(write, tiny_llama):
    with pytest.raises(ConfigError, match=r"^build_pipeline: 'precision' is 'int7'"):
        build_pipeline(model=tiny_llama, config=write(task="text-generation"), precision="int7")


@pytest.mark.parametrize("entry", ["my_tasks", "my_tasks.py", "nested/my_tasks.py", "nested.my_tasks"])
def test_imports_are_found_beside_the_file(write, entry):
    path = write(task="shout", name="loud", imports=[entry])
    folder = path.parent / "nested" if "nested" in entry else path.parent
    folder.mkdir(exist_ok=True)
    (folder / "my_tasks.py").write_text(MODULE)
    search_path = list(sys.path)
    pipe = build_pipeline(config=path)
    assert (pipe("hi"), pipe.config["name"], sys.path) == ("HI", "loud", search_path)


def test_imports_travel_with_a_pickle_to_another_working_directory(write, tmp_path):
    path = write(task="shout", imports=["my_tasks"])
    path.with_name("my_tasks.py").write_text(MODULE)
    pickled = pickle.dumps(build_pipeline(config=path)).hex()
    code = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1]))('hi'))"
    assert run_python(code, pickled, cwd=tmp_path.parent) == "HI"


def test_an_import_that_another_module_hides_is_refused(write):
    path = write(imports=["json"])
    path.with_name("json.py").write_text(MODULE)
    with pytest.raises(ConfigError, match="has its name"):
        read_config(path)
