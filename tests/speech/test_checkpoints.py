"""The shapes of Whisper that are too large to download, as tiny random checkpoints beside transformers."""

import json
import shutil
from functools import partial

import pytest

from modelyard import build_pipeline
from modelyard.errors import ConfigError, ModelError
from modelyard.generation import GenerationOptions, Request
from tests.single_file.whispers import CODES, END, ID, POSITIONS, SECONDS, save_whisper, sound
from tests.speech.feeding import assert_final, in_step
from tests.speech.sounds import assert_in_order

pytestmark = pytest.mark.usefixtures("one_torch_thread")

TASK = "auto-speech-recognition"
PLAIN = {"timestamps": False, "temperature": 0, "no_speech_threshold": None}
CLIPS = [sound(seed, 1 + seed / 5) for seed in range(6)]


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    found = {}
    for name, settings in {"large-v3": {"bins": 128}, "english": {"multilingual": False}, "turbo": {}}.items():
        reference = save_whisper(folder := tmp_path_factory.mktemp(name), **settings)
        if name == "turbo":  # distilled models keep their teacher's list of heads, too
            del reference.model.decoder.layers[1:]
            reference.config.decoder_layers = 1
            reference.save_pretrained(folder)
            edit(folder / "generation_config.json", alignment_heads=[[0, 1], [1, 2]])
        found[name] = folder, reference
    return found


@pytest.fixture(scope="module")
def pipes(saved, kernels):
    built = {
        name: build_pipeline(TASK, folder, device="cpu", threads=1, kernels=kernels, **PLAIN)
        for name, (folder, _) in saved.items()
    }
    yield built
    for pipe in built.values():
        pipe.close()


def features_of(folder, clip):
    from transformers import WhisperFeatureExtractor

    extractor = WhisperFeatureExtractor.from_pretrained(folder)
    return extractor(clip / 2**15, sampling_rate=16_000, return_tensors="pt").input_features


def expected_tokens(folder, reference, clip, controls, **options):
    import torch
    from transformers import GenerationMixin

    prompt = [ID[name] for name in ["startoftranscript", *controls, "notimestamps"]]
    inputs = {"input_features": features_of(folder, clip), "decoder_input_ids": torch.tensor([prompt])}
    [row] = GenerationMixin.generate(reference, **inputs, max_length=POSITIONS, **options).tolist()
    return [token for token in row if token < END]


def tokens_of(result):
    [segment] = result["segments"]
    return segment["token_ids"]


@pytest.mark.parametrize("name", ["large-v3", "english", "turbo"])
def test_greedy_tokens_are_transformers(name, saved, pipes):
    controls = [] if name == "english" else ["en", "transcribe"]
    expected = [expected_tokens(*saved[name], clip, controls) for clip in CLIPS]
    assert len(set(map(tuple, expected))) > 1
    assert [tokens_of(result) for result in pipes[name](CLIPS, language="en")] == expected
    assert [tokens_of(pipes[name](clip, language="en")) for clip in CLIPS] == expected


@pytest.mark.parametrize(
    ("options", "controls", "theirs"),
    [
        ({"num_beams": 3}, ["en", "transcribe"], {"num_beams": 3, "early_stopping": True}),
        ({"repetition_penalty": 2}, ["en", "transcribe"], {"repetition_penalty": 2.0}),
        ({"no_repeat_ngram_size": 2}, ["en", "transcribe"], {"no_repeat_ngram_size": 2}),
        ({"language": "French", "translate": True}, ["fr", "translate"], {}),
    ],
)
def test_options_give_transformers_tokens(options, controls, theirs, saved, pipes):
    pipe, clips = pipes["large-v3"], CLIPS[:3]
    tokens = [tokens_of(result) for result in pipe(clips, **{"language": "en", **options})]
    assert tokens == [expected_tokens(*saved["large-v3"], clip, controls, **theirs) for clip in clips]
    assert tokens != [tokens_of(result) for result in pipe(clips, language="en")]


def test_the_detected_language_is_the_likeliest(saved, pipes):
    import torch

    folder, reference = saved["large-v3"]
    start = torch.tensor([[ID["startoftranscript"]]])
    for clip in CLIPS:
        logits = reference(features_of(folder, clip), decoder_input_ids=start).logits[0, 0]
        assert pipes["large-v3"](clip)["language"] == max(CODES, key=lambda code: logits[ID[code]])


@pytest.mark.parametrize("name", ["large-v3", "english", "turbo"])
@pytest.mark.parametrize("timestamps", [True, "word"])
def test_times_are_in_order_whatever_the_model_writes(name, timestamps, pipes):
    seconds = 3.3 * SECONDS
    result = pipes[name](sound(0, seconds), timestamps=timestamps, temperature=(0, 1), seed=0)
    assert result["segments"][-1]["end"] > 2 * SECONDS
    assert result["duration"] == seconds
    assert_in_order(result)


def test_the_alignment_is_transformers_attention_whether_or_not_the_engine_holds_the_window(saved, pipes):
    import torch

    (folder, reference), model = saved["large-v3"], pipes["large-v3"].model
    tokens, features = [ID["startoftranscript"], *range(70, 90)], features_of(folder, CLIPS[0])
    reference.set_attn_implementation("eager")
    with torch.no_grad():
        output = reference(features, decoder_input_ids=torch.tensor([tokens]), output_attentions=True)
    states = model.hidden_states(features[0].numpy())
    for _ in range(2):
        scores, logits = model.alignment(states, tokens)
        torch.testing.assert_close(torch.tensor(scores).softmax(-1), output.cross_attentions[1][0], atol=2e-3, rtol=0)
        torch.testing.assert_close(torch.tensor(logits), output.logits[0], atol=1e-2, rtol=0)
        model.engine.submit(request := Request(tokens[:1], GenerationOptions(max_new_tokens=1), 2, context=states))
        model.engine.wait(partial(getattr, request, "done"))


def test_a_part_of_a_window_is_heard_without_the_rest(saved, pipes):
    import torch

    (folder, reference), model, start = saved["large-v3"], pipes["large-v3"].model, ID["startoftranscript"]
    states, parts = model.hidden_states(features_of(folder, CLIPS[0])[0].numpy()), [range(25), range(50, 100)]
    for part, logits in zip(parts, model.logits_in_parts(states, start, parts), strict=True):
        with torch.no_grad():
            heard = (torch.tensor(states[None, part]),)
            expected = reference(encoder_outputs=heard, decoder_input_ids=torch.tensor([[start]])).logits[0, 0]
        torch.testing.assert_close(torch.tensor(logits), expected, atol=1e-2, rtol=0)


def test_what_a_checkpoint_cannot_do_is_refused(pipes):
    assert pipes["english"](CLIPS[0])["language"] == "en"
    for name, options, message in [
        ("english", {"language": "de"}, "German: it knows English alone"),
        ("english", {"translate": True}, "cannot translate"),
        ("english", {"multilingual": True}, "cannot be multilingual"),
        ("turbo", {"language": "yue"}, "no token for Cantonese"),
        ("turbo", {"language": "Germen"}, "Did you mean 'german'"),
        ("turbo", {"timestamps": "words"}, "timestamps"),
        ("turbo", {"temperature": -1}, "temperature"),
        ("turbo", {"beam_size": 5}, "beam_size"),
    ]:
        with pytest.raises(ConfigError, match=message):
            pipes[name](CLIPS, on_error="return", **options)


@pytest.mark.parametrize(
    "settings",
    [{"language": "spanish", "task": "translate"}, {"forced_decoder_ids": [[1, ID["es"]], [2, ID["translate"]]]}],
)
def test_a_fine_tuned_checkpoint_keeps_its_language_and_task(settings, saved, pipes, tmp_path, kernels):
    shutil.copytree(saved["turbo"][0], folder := tmp_path / "tuned")
    edit(folder / "generation_config.json", **settings)
    with build_pipeline(TASK, folder, device="cpu", threads=1, kernels=kernels, **PLAIN) as pipe:
        assert pipe(CLIPS[0]) == pipes["turbo"](CLIPS[0], language="es", translate=True)
        assert pipe(CLIPS[0], language="auto", translate=False) == pipes["turbo"](CLIPS[0])


@pytest.mark.parametrize("settings", [{"feature_size": 128}, {"chunk_length": 30}, {"hop_length": 80}])
def test_audio_settings_that_do_not_fit_are_refused(settings, saved, tmp_path):
    shutil.copytree(saved["turbo"][0], folder := tmp_path / "odd")
    edit(folder / "preprocessor_config.json", **settings)
    with pytest.raises(ModelError, match=r"do not match|hop_length"):
        build_pipeline(TASK, folder, device="cpu", threads=1)


@pytest.mark.parametrize("name", ["large-v3", "english"])
def test_live_text_is_final_whatever_the_model_writes(name, pipes):
    options = {"live": True, "timestamps": "word", "initial_prompt": "so", "condition_on_prev_tokens": True}
    chunks = in_step(lambda blocks: pipes[name].stream_generate(blocks, **options), sound(0, 3.3 * SECONDS))
    assert chunks[-1]["text"]
    assert_final(chunks)
