"""wav2vec2 beside transformers: tiny random checkpoints of both forms, and wav2vec2-base-960h."""

import json
import shutil
import string
from functools import partial

import numpy as np
import openai
import pytest

import modelyard
from modelyard import build_pipeline
from modelyard.errors import ConfigError, InputError, ModelError
from modelyard.subtitles import to_srt
from modelyard.verification import VerificationError
from tests.server.harness import named, serving
from tests.speech.feeding import assert_final, in_step
from tests.speech.sounds import EXAMPLE, RATE, assert_in_order, babble, silence, speech
from tests.speech.test_checkpoints import edit

pytestmark = pytest.mark.usefixtures("one_torch_thread")

TASK, MODEL = "auto-speech-recognition", "facebook/wav2vec2-base-960h"
FORMS = {
    "base": {"num_conv_pos_embeddings": 16},
    "xls-r": {
        "num_conv_pos_embeddings": 7,
        "feat_extract_norm": "layer",
        "do_stable_layer_norm": True,
        "conv_bias": True,
    },
}
CLIPS = [babble(seconds, seed) for seed, seconds in enumerate([0.3, 2.005, 4.7])]  # the second has 100 frames


def save(folder, **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.Wav2Vec2Config(conv_dim=[32] * 7, num_conv_pos_embedding_groups=4, **shape, **settings)
    model = transformers.Wav2Vec2ForCTC(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # so that no gain is 1, and no bias 0
            parameter += 0.05 * torch.randn_like(parameter)
        model.lm_head.bias[[0, 4]] += 1  # the blank, and the space
    model.save_pretrained(folder)
    labels = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
    (folder / "vocab.json").write_text(json.dumps({token: label for label, token in enumerate(labels)}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


def theirs(model, clips):
    import transformers

    pipe = transformers.pipeline("automatic-speech-recognition", str(model), device="cpu")
    results = (pipe(clip, return_timestamps="word") for clip in clips)
    return [[(word["text"], *word["timestamp"]) for word in result["chunks"]] for result in results]


def timed(result):
    return [(word["word"], word["start"], word["end"]) for each in result["segments"] for word in each["words"]]


def load(model, **options):
    return build_pipeline(TASK, model, device="cpu", threads=1, **options)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: save(tmp_path_factory.mktemp(name), **settings) for name, settings in FORMS.items()}


@pytest.fixture(scope="module")
def pipe(folders):
    with load(folders["base"]) as built:
        yield built


@pytest.mark.parametrize("form", FORMS)
def test_words_and_times_are_transformers(folders, form, kernels):
    expected = theirs(folders[form], CLIPS)
    assert len(expected[-1]) > 3
    with load(folders[form], kernels=kernels) as pipe:
        results = pipe(CLIPS, timestamps="word", batch_size=2)
        assert modelyard.verify(pipe, audio=CLIPS).passed
    assert list(map(timed, results)) == expected
    assert [result["text"] for result in results] == [" ".join(word for word, *_ in each) for each in expected]


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
@pytest.mark.parametrize("form", FORMS)
def test_every_precision_verifies(folders, form, precision, kernels):
    with load(folders[form], precision=precision, kernels=kernels) as pipe:
        assert modelyard.verify(pipe).checks[1].difference > 1e-5


def test_verify_notices_other_weights(pipe, folders):
    with pytest.raises(VerificationError, match="logits"):
        modelyard.verify(pipe, reference=folders["xls-r"])


@pytest.mark.parametrize("write", ["export", "save_pretrained"])
def test_a_written_folder_opens_by_itself(pipe, folders, tmp_path, write):
    getattr(pipe, write)(tmp_path / "out")
    with build_pipeline(model=tmp_path / "out") as again:
        assert timed(again(CLIPS[2], timestamps="word")) == timed(pipe(CLIPS[2], timestamps="word"))
        assert modelyard.verify(again, reference=folders["base"]).passed


def test_a_single_file_is_refused(pipe, tmp_path):
    with pytest.raises(ConfigError, match="single_file"):
        pipe.export(tmp_path / "out.onnx", single_file=True)


def test_the_head_names_the_task(folders):
    with build_pipeline(model=folders["base"]) as pipe:
        assert pipe.task == TASK


@pytest.mark.parametrize(
    "option",
    [
        {"language": "en"},
        {"multilingual": True},
        {"translate": True},
        {"initial_prompt": "so"},
        {"condition_on_prev_tokens": True},
        {"num_beams": 2},
        {"temperature": 0.5},
        {"no_speech_threshold": 0.6},
    ],
    ids=str,
)
def test_whispers_options_are_refused_by_name(pipe, folders, option):
    message = f"'{next(iter(option))}' is an option of Whisper"
    with pytest.raises(ConfigError, match=message):
        pipe(CLIPS[0], **option)
    with pytest.raises(ConfigError, match=message):
        pipe.stream_generate(CLIPS, live=True, **option)
    with pytest.raises(ConfigError, match=message):
        load(folders["base"], **option)


def test_options_that_are_switched_off_are_taken(pipe):
    off = {"language": "auto", "translate": False, "multilingual": False, "num_beams": 1, "temperature": 0}
    assert pipe(CLIPS[1], **off) == pipe(CLIPS[1])


def test_the_audio_routes_serve_it(folders):
    with named("ctc", TASK, folders["base"]) as pipe, serving(pipe) as server:
        create = partial(server.openai.audio.transcriptions.create, model="ctc", file=EXAMPLE)
        result = pipe(EXAMPLE, timestamps="word")
        verbose = create(response_format="verbose_json", timestamp_granularities=["word"])
        assert [(word.word, word.start, word.end) for word in verbose.words] == timed(result)
        assert create(response_format="srt") == to_srt(result["segments"])
        with pytest.raises(openai.BadRequestError, match="'language' is an option of Whisper"):
            create(language="en")


def test_a_long_recording_is_its_windows_in_order(pipe):
    samples = np.concatenate([babble(25), silence(40), babble(25, 1), silence(0.5), babble(20, 2)])
    chunks = list(pipe.stream_generate(samples, timestamps="word"))
    result = pipe(samples, timestamps="word")
    assert {key: chunks[-1][key] for key in result} == result
    assert "".join(chunk["delta"] for chunk in chunks) == result["text"] == " ".join(word for word, *_ in timed(result))
    assert (result["duration"], result["language"]) == (110.5, None)
    assert not any(26 < start < 64 for _, start, _ in timed(result))
    assert timed(result)[-1][1] > 105
    assert_in_order(result)


def test_each_chinese_character_is_a_word(pipe, folders, tmp_path):
    wide = str.maketrans(string.ascii_uppercase, "".join(map(chr, range(0x4E00, 0x4E1A))))
    path = shutil.copytree(folders["base"], tmp_path / "copy") / "vocab.json"
    path.write_text(path.read_text().translate(wide), "utf-8")
    with load(path.parent) as chinese:
        result = chinese(CLIPS[2], timestamps="word")
    assert result["text"] == pipe(CLIPS[2])["text"].translate(wide)
    assert {len(word) for word, *_ in timed(result) if not word.isascii()} == {1}


def test_a_range_keeps_the_recordings_clock(pipe):
    part, alone = pipe(CLIPS[2], start=1, end=4, timestamps="word"), pipe(CLIPS[2][RATE : 4 * RATE], timestamps="word")
    assert timed(part) == [(word, round(start + 1, 3), round(end + 1, 3)) for word, start, end in timed(alone)]
    with pytest.raises(InputError, match="limit of 2 seconds"):
        pipe(CLIPS[2], max_duration=2)


@pytest.mark.parametrize("samples", [silence(0), CLIPS[0][:399], silence(3)], ids=len)
def test_no_sound_gives_no_text(pipe, samples):
    assert pipe(samples) == {"text": "", "language": None, "duration": len(samples) / RATE, "segments": []}


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("config.json", {"add_adapter": True}, "add_adapter"),
        ("config.json", {"conv_kernel": [10, 3, 3, 3, 3, 3, 2]}, "Convolution 5"),
        ("config.json", {"conv_stride": [5, 2]}, "conv_stride"),
        ("config.json", {"architectures": ["Wav2Vec2ForSequenceClassification"]}, "SequenceClassification"),
        ("preprocessor_config.json", {"sampling_rate": 8000}, "sampling_rate"),
        ("tokenizer_config.json", {"tokenizer_class": "Wav2Vec2PhonemeCTCTokenizer"}, "tokenizer_class"),
        ("tokenizer_config.json", {"pad_token": "[PAD]"}, "blank"),
    ],
)
def test_what_is_not_supported_is_named(folders, tmp_path, file, settings, message):
    edit(shutil.copytree(folders["base"], tmp_path / "copy") / file, **settings)
    with pytest.raises(ModelError, match=message):
        load(tmp_path / "copy")


@pytest.mark.real
def test_the_real_checkpoint():
    [expected] = theirs(MODEL, [speech()])
    with load(MODEL) as pipe:
        result = pipe(EXAMPLE, timestamps="word")
        chunks = in_step(lambda blocks: pipe.stream_generate(blocks, live=True), speech(), 2)
    assert timed(result) == expected
    assert "SHORT RECORDING" in to_srt(result["segments"])
    assert chunks[-1]["text"] == result["text"]
    assert chunks[-2]["text"]
    assert_final(chunks)


@pytest.mark.large
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "int4"])
def test_the_real_checkpoint_verifies(precision, kernels):
    with load(MODEL, precision=precision, kernels=kernels) as pipe:
        assert modelyard.verify(pipe).passed
        assert modelyard.verify(pipe, audio=[EXAMPLE]).passed
