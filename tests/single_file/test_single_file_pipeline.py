"""Writing the file, and running it with `build_pipeline` and from the command line."""

import difflib
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from modelyard import build_pipeline
from modelyard.errors import ConfigError, DeviceError, InputError, ModelError, StorageError
from modelyard.pipelines.tasks.speech.single_file import export
from modelyard.pipelines.tasks.speech.single_file.pipeline import SpeechFile
from tests.generation.helpers import row_error
from tests.isolation import run_python
from tests.single_file.whispers import ID, encoded, run, session_of, sound, wav

TASK = "auto-speech-recognition"
ROOT = Path(__file__).parents[2]
PLAIN = {"temperature": 0, "no_speech_threshold": None, "logprob_threshold": None, "compression_ratio_threshold": None}


def write(source, path, **options):
    with build_pipeline(TASK, source, device="cpu", **options) as pipe:
        pipe.export(path, single_file=True)
    return path


@pytest.fixture(scope="module")
def pipe(multilingual):
    with build_pipeline(model=multilingual.path) as pipe:
        yield pipe


def outline(result):
    return {**result, "segments": [(each["start"], each["end"], each["text"]) for each in result["segments"]]}


@pytest.mark.parametrize("timestamps", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"language": "French", "translate": True}, {"num_beams": 4}, {"repetition_penalty": 1.5}], ids=str
)
def test_results_are_the_ordinary_pipelines(multilingual, pipe, options, timestamps):
    clips, options = [sound(seed, 1.4) for seed in range(3)], {**PLAIN, **options, "timestamps": timestamps}
    with build_pipeline(TASK, multilingual.source) as ordinary:
        wanted = ordinary(clips, **options)
    assert any(result["text"] for result in wanted)
    assert list(map(outline, pipe(clips, **options))) == list(map(outline, wanted))


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_lower_precision_is_kept(english, tmp_path, precision):
    with build_pipeline(TASK, english.source, precision=precision, device="cpu", kernels="portable") as ordinary:
        ordinary.export(path := tmp_path / "small.onnx", single_file=True)
        wanted = ordinary(sound(), timestamps=False, **PLAIN)["text"]
    [found] = run(session_of(path), wav(sound()))
    # The file computes its own features, and rows of 7 bits make enough of their last digits to turn a near tie.
    assert difflib.SequenceMatcher(None, found, wanted).ratio() >= (1 if row_error() == 1 else 0.9)
    assert path.stat().st_size < english.path.stat().st_size


def test_audio_may_have_any_form(pipe, tmp_path):
    samples = sound()
    (path := tmp_path / "clip.wav").write_bytes(wav(samples))
    forms = [path, wav(samples, channels=6), encoded(samples, "aiff", "pcm_s16be"), samples / 32768]
    result = pipe({"array": samples, "sampling_rate": 16_000})
    assert result["text"]
    assert pipe(forms) == [result] * len(forms)
    assert pipe(wav(samples[:8000], rate=8000))["duration"] == 1
    assert list(pipe.stream_generate(path)) == [{**result, "delta": result["text"], "position": 1.5}]
    assert pickle.loads(pickle.dumps(pipe))(path) == result


@pytest.mark.parametrize("seconds", [0, 2])
def test_silence_has_no_words(pipe, seconds):
    assert pipe(np.zeros(16_000 * seconds)) == {"text": "", "language": None, "duration": seconds, "segments": []}


def test_what_the_model_leaves_open_is_heard_again(pipe, monkeypatch):
    texts = iter(["<|de|><|0.00|> Eins<|1.20|><|1.20|>", "<|0.10|> zwei<|0.60|><|0.60|> drei"])
    monkeypatch.setattr(SpeechFile, "run", lambda *_: {"text": [next(texts)]})
    assert outline(pipe(sound(0, 2))) == {
        "text": "Eins zwei drei",
        "language": "de",
        "duration": 2,
        "segments": [(0, 1.2, "Eins"), (1.3, 1.8, "zwei"), (1.8, 2, "drei")],
    }


def test_long_audio_is_refused_and_the_rest_goes_on(pipe):
    too_long, fits = pipe([sound(0, 2 + 1 / 16_000), sound(0, 2)], on_error="return")
    assert isinstance(too_long, InputError)
    assert "limit of 2 seconds. A single file" in str(too_long)
    assert fits["duration"] == 2
    with pytest.raises(InputError, match="limit of 1 seconds"):
        pipe(sound(), max_duration=1)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"timestamps": "word"}, "no word timestamps"),
        ({"temperature": [0, 0.5]}, "cannot honour 'temperature'"),
        ({"logprob_threshold": 0}, "cannot honour 'logprob_threshold'"),
        ({"no_repeat_ngram_size": 2}, "cannot honour 'no_repeat_ngram_size'"),
        ({"language": "Dutch"}, "no token for Dutch"),
    ],
)
def test_an_option_is_never_passed_over(multilingual, pipe, tmp_path, options, problem):
    with pytest.raises(ConfigError, match=problem):
        pipe([], **options)
    with pytest.raises(ConfigError, match=problem):
        build_pipeline(model=multilingual.path, **options)
    with pytest.raises(ConfigError, match=problem):
        write(multilingual.source, tmp_path / "out.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_an_english_model_knows_no_other_language(english):
    with build_pipeline(TASK, english.path) as pipe:
        assert pipe(sound())["language"] == pipe(sound(), language="en")["language"] == "en"
        for options in {"language": "de"}, {"translate": True}:
            with pytest.raises(ConfigError, match="English alone"):
                pipe(sound(), **options)


def test_the_pipelines_options_become_the_defaults(multilingual, tmp_path):
    search = {"num_beams": 3, "repetition_penalty": 1.25}
    options = {"language": "es", "translate": True, "initial_prompt": "Hi", "timestamps": True, **search}
    path = write(multilingual.source, tmp_path / "new" / "out.onnx", **options)
    prompt = [ID["startofprev"], *b" Hi", ID["startoftranscript"], ID["es"], ID["translate"]]
    wanted = run(multilingual.session, wav(sound()), decoder_input_ids=[prompt], logits_processor=1, **search)
    assert run(session_of(path), wav(sound())) == wanted
    with build_pipeline(model=path) as pipe, build_pipeline(TASK, multilingual.source, **options) as ordinary:
        assert outline(pipe(sound(0, 1.4))) == outline(ordinary(sound(0, 1.4), **PLAIN))
        with pytest.raises(ConfigError, match="Set it when you export"):
            pipe(sound(), initial_prompt="Other")


def test_an_exported_folder_gives_the_same_file(english, tmp_path):
    with build_pipeline(TASK, english.source, device="cpu") as pipe:
        pipe.export(tmp_path / "folder")
    assert write(tmp_path / "folder", tmp_path / "out.onnx").read_bytes() == english.path.read_bytes()


def test_a_saved_pipeline_opens_again(pipe, tmp_path):
    pipe.save_pretrained(tmp_path / "saved")
    with build_pipeline(model=tmp_path / "saved") as saved:
        assert saved(sound()) == pipe(sound())


def test_what_cannot_be_written_is_refused_and_nothing_is_lost(english, tmp_path, monkeypatch):
    (path := tmp_path / "out.onnx").write_text("earlier")
    with pytest.raises(ConfigError, match="this pipeline is fp16"):
        write(english.source, path, precision="fp16")
    with pytest.raises(ConfigError, match="preprocessor of your own"):
        write(english.source, path, preprocessor=lambda audio: audio)
    with pytest.raises(ConfigError, match="Shorten it"):
        write(english.source, path, initial_prompt="x" * 30)
    with build_pipeline(TASK, english.source, device="cpu") as pipe:
        with pytest.raises(ConfigError, match=r"must end in \.onnx"):
            pipe.export(tmp_path / "out", single_file=True)
        with pytest.raises(ConfigError, match="'external_data' does not go with"):
            pipe.export(path, single_file=True, external_data=True)
        with pytest.raises(StorageError):
            pipe.export(path / "inside.onnx", single_file=True)

        monkeypatch.setattr(export, "MAX_SINGLE_FILE", export._OWN_BYTES + english.path.stat().st_size * 0.8)
        with pytest.raises(ConfigError, match="holds 2 GB"):  # found once it is built
            pipe.export(path, single_file=True)
        monkeypatch.undo()
        medium = {"d_model": 1024, "encoder_layers": 24, "decoder_layers": 24, "vocab_size": 51_865}
        pipe.model.settings = pipe.model.settings.model_copy(update=medium)
        with pytest.raises(ConfigError, match=r"at least 2\.8 GB"):  # found before
            pipe.export(path, single_file=True)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "earlier"


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        ("modelyard.format_version", "2", "format version 2"),
        ("modelyard.speech", "{", "is damaged"),
        ("modelyard.speech", None, "was not written by"),
    ],
)
def test_a_file_of_another_kind_is_refused(english, tmp_path, key, value, problem):
    model = onnx.load(english.path)
    metadata = {entry.key: entry.value for entry in model.metadata_props} | {key: value}
    onnx.helper.set_model_props(model, {key: value for key, value in metadata.items() if value})
    onnx.save(model, tmp_path / "other.onnx")
    with pytest.raises(ModelError, match=problem):
        build_pipeline(model=tmp_path / "other.onnx")


def test_it_runs_on_a_cpu_alone(english):
    with pytest.raises(DeviceError, match="runs on a CPU"):
        SpeechFile(english.path, device="cuda")


@pytest.mark.real
def test_the_manual_runs_as_it_is_written(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    page = (ROOT / "docs" / "single-file.md").read_text(encoding="utf-8")
    writing, running = (line.split()[1:] for line in re.findall(r"^modelyard .*", page, re.M))
    bare, piped = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    command = "import sys; from modelyard.cli import main; sys.argv[1:] = {}; main()"
    alone = "import sys; assert not {'modelyard', 'av'} & sys.modules.keys()"

    run_python(command.format(writing), cwd=tmp_path)
    for program in bare + alone, piped, command.format(running):
        assert "This short recording was made by a computer" in " ".join(run_python(program, cwd=tmp_path).split())
