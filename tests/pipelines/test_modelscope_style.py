"""Classes written the way that ModelScope's plugins are."""

import shutil

import pytest

from modelyard import Model, Pipeline, Preprocessor, build_pipeline, pipeline
from modelyard.errors import ConfigError, RegistryError
from modelyard.pipelines import Options
from modelyard.registry import MODELS, PIPELINES


class Upscaler(Model):
    def __init__(self, model_dir, *args, **kwargs):
        super().__init__(model_dir, *args, **kwargs)
        self.kwargs = kwargs

    def forward(self, inputs, times=1):
        return inputs * self.kwargs["scale"] * times


class Parse(Preprocessor):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

    def __call__(self, data):
        return int(data)


class Upscaling(Pipeline):
    def __init__(self, model, **kwargs):
        model = Model.from_pretrained(model) if isinstance(model, str) else model
        super().__init__(model=model, preprocessor=Parse.from_pretrained(model.model_dir), **kwargs)

    def _sanitize_parameters(self, key="output", **parameters):
        return {}, parameters, {"key": key}

    def postprocess(self, inputs, key):
        return {key: inputs}


@pytest.fixture
def plugin():
    MODELS.register_module("bilibili", "my-custom-model", Upscaler)
    PIPELINES.register_module("bilibili", "my-custom-pipeline", Upscaling)


@pytest.fixture
def folder(model_folder):
    return model_folder(task="bilibili", model={"type": "my-custom-model", "scale": 2})


def test_a_published_configuration_reaches_the_plugin_whole(plugin, test_data, tmp_path):
    shutil.copy(test_data / "configs/modelscope-plugin.configuration.json", tmp_path / "configuration.json")
    pipe = pipeline(model=str(tmp_path))
    assert pipe.model.kwargs == {"scale": 2, "weight_path": "weights_v3/up2x-latest-denoise3x.pth", "half": True}
    assert pipe("4") == {"output": 8}


def test_sanitize_parameters_deals_out_any_option(plugin, folder):
    pipe = build_pipeline(model=folder, config={"model": {"scale": 3}}, times=10)
    assert pipe(["1", "2"], key="y") == [{"y": 30}, {"y": 60}]
    assert list(pipe.stream_generate("1", times=2)) == [{"output": 6}]


def test_the_class_may_be_constructed_directly(plugin, folder):
    pipe = Upscaling(str(folder), times=2)
    assert (pipe.task, pipe("1")) == ("bilibili", {"output": 4})


def test_a_plugins_pipeline_is_saved_and_opened(plugin, folder, tmp_path):
    (folder / "weights.pth").write_text("weights")
    build_pipeline(model=folder, times=5).save_pretrained(tmp_path / "saved")
    shutil.rmtree(folder)
    assert build_pipeline(model=tmp_path / "saved")("1") == {"output": 10}
    assert (tmp_path / "saved/weights.pth").read_text() == "weights"


def test_without_a_registered_model_the_pipeline_gets_the_folder(model_folder):
    PIPELINES.register_module("plain", "plain", Pipeline)
    folder = model_folder(task="plain")
    assert build_pipeline(model=folder).model == str(folder)


def test_a_model_that_takes_no_options_refuses_them(model_folder):
    PIPELINES.register_module("plain", "plain", Pipeline)
    MODELS.register_module("plain", "bare", type("Bare", (Model,), {}))
    with pytest.raises(ConfigError, match="'precision'"):
        build_pipeline("plain", model_folder(model={"type": "bare"}), precision="int8")


def test_a_registered_class_must_extend_its_base():
    PIPELINES.register_module("plain", "plain", dict)
    with pytest.raises(RegistryError, match=r"does not extend modelyard\.Pipeline"):
        build_pipeline("plain")


class Repeat(Pipeline):
    class Options(Options):
        times: int = 1

    def forward(self, inputs, times):
        return self.preprocessor(inputs) * times


def drops_its_keywords(self, model=None, **kwargs):
    Pipeline.__init__(self, model, preprocessor=str.upper)


def takes_no_keywords(self):
    Pipeline.__init__(self, preprocessor=str.upper)


def never_calls_the_base(self, model, device):
    self.preprocessor = str.upper


@pytest.mark.parametrize("constructor", [drops_its_keywords, takes_no_keywords, never_calls_the_base])
def test_defaults_hold_whatever_the_constructor_does(constructor):
    PIPELINES.register_module("repeat", "repeat", type("Custom", (Repeat,), {"__init__": constructor}))
    assert build_pipeline("repeat", times=2)("a") == "AA"


def test_a_preprocessor_that_the_constructor_cannot_take_is_refused():
    PIPELINES.register_module("repeat", "repeat", type("Custom", (Repeat,), {"__init__": takes_no_keywords}))
    with pytest.raises(ConfigError, match="takes no preprocessor"):
        build_pipeline("repeat", preprocessor=str.lower)


def test_a_constructor_gets_its_own_keys_and_calls_do_not(model_folder):
    @PIPELINES.register_module("tiles", "tiles")
    class Tiles(Pipeline):
        def __init__(self, model, overlap=0, **kwargs):
            super().__init__(model, **kwargs)
            self.settings = overlap, kwargs["tile"]

    pipe = build_pipeline("tiles", model_folder(pipeline={"tile": 4}), overlap=1)
    assert pipe.settings == build_pipeline(config=pipe.config).settings == (1, 4)
    assert pipe("a") == "a"
    with pytest.raises(ConfigError, match="Did you mean 'overlap'"):
        build_pipeline("tiles", pipe.model, overlab=1)
