"""whisper-tiny and whisper-small, on the project's own clip and on public speech."""

import re
from pathlib import Path

import numpy as np
import pytest

from modelyard import build_pipeline
from modelyard.errors import ModelyardWarning
from modelyard.subtitles import to_cues
from tests.speech.sounds import EXAMPLE, FORMS, RATE, Pipe, assert_in_order, decoded, encoded, noise, silence, speech

pytestmark = pytest.mark.real

ROOT = Path(__file__).parents[2]
MODEL = "openai/whisper-tiny"
SAID = "hello and welcome this short recording was made by a computer to show how speech becomes text"


def plain(text):
    return " ".join(re.findall(r"[\w']+", text.lower()))


@pytest.fixture(scope="module")
def pipe():
    with build_pipeline("auto-speech-recognition", MODEL, device="cpu", threads=1, seed=0) as built:
        yield built


@pytest.fixture(scope="module")
def reference(one_torch_thread):
    return reference_for(MODEL)


def reference_for(name):
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained(name)
    extractor = WhisperFeatureExtractor.from_pretrained(name)

    def generate(clip, **options):
        inputs = extractor(clip, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
        return model.generate(**inputs, **options)

    return generate


@pytest.fixture(scope="module")
def german(test_data):
    return decoded(test_data / "speech/fleurs/fleurs-de-001.ogg")


def tokens_of(result):
    return [token for segment in result["segments"] for token in segment["token_ids"]]


def text_tokens(pipe, output):
    return pipe.controls.text_of(output[0].tolist())


@pytest.mark.parametrize("timestamps", [False, True])
def test_greedy_tokens_are_transformers(pipe, reference, timestamps):
    result = pipe(EXAMPLE, timestamps=timestamps, temperature=0)
    assert (plain(result["text"]), result["language"]) == (SAID, "en")
    assert tokens_of(result) == text_tokens(pipe, reference(speech(), language="en", return_timestamps=timestamps))


@pytest.mark.large
def test_whisper_small_gives_transformers_tokens_and_times_its_words(one_torch_thread):
    name, clip = "openai/whisper-small", speech()[: int(1.9 * RATE)]
    with build_pipeline("auto-speech-recognition", name, device="cpu", threads=1, temperature=0) as small:
        result = small(clip, timestamps="word")
        assert tokens_of(result) == text_tokens(small, reference_for(name)(clip, language="en", return_timestamps=True))
    words = [word for segment in result["segments"] for word in segment["words"]]
    assert (result["language"], [plain(word["word"]) for word in words]) == ("en", SAID.split()[:3])
    assert [words[0]["start"], words[-1]["end"]] == pytest.approx([0, 1.55], abs=0.4)


def test_a_translation_is_transformers(pipe, reference, german):
    result = pipe(german, language="German", translate=True, timestamps=False, temperature=0)
    assert "a big dinosaur" in result["text"]
    assert tokens_of(result) == text_tokens(pipe, reference(german, language="de", task="translate"))


def test_words_are_timed_where_they_are_spoken(pipe):
    first, second = np.split(speech(), [int(1.9 * RATE)])
    result = pipe(np.concatenate([silence(5), first, silence(1.5), second]), timestamps="word")
    assert_in_order(result)
    words = [word for segment in result["segments"] for word in segment["words"]]
    assert " ".join(word["word"] for word in words) == result["text"]
    assert all(0 < word["probability"] <= 1 and word["start"] < word["end"] for word in words)
    edges = [words[0]["start"], words[2]["end"], words[3]["start"], words[-1]["end"]]
    assert edges == pytest.approx([5, 6.55, 8.6, 13.3], abs=0.5)


def test_a_prompt_with_beams_gives_transformers_tokens(pipe, reference):
    import torch

    prompt = "hello and good morning to all of you here is the news of the day"
    ids = torch.tensor([pipe.controls.previous, *pipe.tokenizer.encode(f" {prompt}", add_special_tokens=False)])
    expected = reference(speech(), language="en", prompt_ids=ids, num_beams=2, early_stopping=True)
    result = pipe(EXAMPLE, initial_prompt=prompt, num_beams=2, timestamps=False, temperature=0)
    assert result["text"].startswith("hello and welcome")
    assert tokens_of(result) == text_tokens(pipe, expected)


def test_no_words_are_invented(pipe):
    hum = 0.1 * np.sin(np.arange(12 * RATE) * 2 * np.pi * 60 / RATE)
    clips = [silence(12), noise(12, 1e-3), noise(12, 0.05), hum, silence(0), np.concatenate([speech(), silence(20)])]
    assert [plain(result["text"]) for result in pipe(clips)] == ["", "", "", "", "", SAID]
    clips = [clips[-1], np.concatenate([speech(), noise(20, 1e-3)])]
    assert [plain(result["text"]) for result in pipe(clips, timestamps=False)] == [SAID, SAID]


def test_the_language_and_times_after_a_long_silence(pipe, german):
    result = pipe(np.concatenate([silence(40), german]))
    assert (result["language"], "Wasser" in result["text"]) == ("de", True)
    assert 39 < result["segments"][0]["start"] < 43


def test_a_script_without_spaces_has_words_of_whole_characters(pipe, test_data):
    result = pipe(test_data / "speech/fleurs/fleurs_zh_1883_clip5.wav", timestamps="word")
    words = [word["word"] for segment in result["segments"] for word in segment["words"]]
    assert (result["language"], len(words) > 15) == ("zh", True)
    assert "".join(words) == result["text"].replace(" ", "")
    assert not any("\N{REPLACEMENT CHARACTER}" in word for word in words)


def test_a_long_sentence_becomes_cues_that_fit_a_screen(pipe, test_data):
    result = pipe(test_data / "speech/fleurs/fleurs-es-000.ogg", timestamps="word")
    cues = to_cues(result["segments"])
    assert " ".join(cue.text for cue in cues).split() == result["text"].split()
    assert len(cues) >= 3
    assert all(cue.end - cue.start <= 7 and re.fullmatch(r".{1,42}(\n.{1,42})?", cue.text) for cue in cues)


def test_joined_clips_come_each_in_its_language_or_with_a_warning(pipe, german, test_data):
    spanish, french = (decoded(test_data / f"speech/fleurs/fleurs-{name}.ogg") for name in ("es-002", "fr-000"))
    audio, said = np.concatenate([speech(), german, spanish, french]), dict[str, str]()
    for segment in pipe(audio, multilingual=True, temperature=0)["segments"]:
        said[segment["language"]] = said.get(segment["language"], "") + segment["text"]
    assert list(said) == ["en", "de", "es", "fr"]
    assert all(
        word in text for word, text in zip(["welcome", "Wasser", "gente", "accident"], said.values(), strict=True)
    )
    with pytest.warns(ModelyardWarning, match="multilingual=True") as seen:
        pipe(audio, temperature=0)
    assert len(seen) == 1


def test_a_word_that_was_added_to_the_vocabulary_is_text(one_torch_thread, tmp_path):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    model, processor = WhisperForConditionalGeneration.from_pretrained(MODEL), WhisperProcessor.from_pretrained(MODEL)
    [old] = processor.tokenizer.encode(" computer", add_special_tokens=False)
    processor.tokenizer.add_tokens([" glorbian"])
    table = model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False).weight.data
    table[-1] = table[old]  # as if it had been trained to say the new word for the old
    model.generation_config.suppress_tokens.append(old)
    model.save_pretrained(tmp_path / "tuned")
    processor.save_pretrained(tmp_path / "tuned")
    with build_pipeline("auto-speech-recognition", tmp_path / "tuned", threads=1, temperature=0) as tuned:
        results = [tuned(EXAMPLE, timestamps=timestamps) for timestamps in (False, True, "word")]
        tuned.export(tmp_path / "tuned.onnx", single_file=True)
    with build_pipeline(model=tmp_path / "tuned.onnx", threads=1) as single:
        results.append(single(EXAMPLE, timestamps=True))
    assert {plain(result["text"]) for result in results} == {SAID.replace("computer", "glorbian")}
    assert "glorbian" in [word["word"] for segment in results[2]["segments"] for word in segment["words"]]


@pytest.mark.parametrize("timestamps", [False, True])
def test_a_word_across_30_seconds_comes_once(pipe, test_data, timestamps):
    clip = decoded(test_data / "speech/formats/1272-128104-0004-8k.wav")  # "bath" is said from 27.4 to 27.8 s
    text = plain(pipe(np.concatenate([noise(2.4, 0.01), clip]), timestamps=timestamps)["text"])
    assert text.endswith("turkish bath next man")
    assert [text.count(word) for word in ("pictures", "landscapes", "cheerful", "turkish", "bath", "next")] == [1] * 6


def test_a_clip_that_is_cut_inside_a_word_keeps_its_times_in_order(pipe):
    result = pipe(speech()[: int(4.2 * RATE)], timestamps="word")
    assert plain(result["text"]).startswith("hello and welcome this short recording")
    assert_in_order(result)


def test_the_forms_that_lose_most_give_the_same_words(pipe, test_data):
    clip = decoded(test_data / "speech/formats/jfk.flac")
    inputs = [Pipe(encoded(clip, FORMS[name])) for name in ("8-bit.wav", "mu-law.wav", "a.webm", "video.mp4")]
    said = "and so my fellow americans ask not what your country can do for you ask what you can do for your country"
    assert [plain(result["text"]) for result in pipe(inputs, timestamps=False)] == [said] * 4


def test_the_ready_config_runs():
    with build_pipeline(config=ROOT / "configs/auto-speech-recognition.yaml", threads=1) as pipe:
        result = pipe(EXAMPLE)
    assert plain(" ".join(word["word"] for segment in result["segments"] for word in segment["words"])) == SAID


@pytest.mark.parametrize(("page", "ending"), [("speech", SAID), ("subtitles", "becomes text")])
def test_the_manuals_examples_run(pipe, page, ending, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("modelyard.build_pipeline", lambda task, model: {(pipe.task, MODEL): pipe}[task, model])
    exec("".join(re.findall(r"^```python\n(.*?)^```", Path(f"docs/{page}.md").read_text("utf-8"), re.M | re.S)), {})
    assert plain(capsys.readouterr().out).endswith(ending)
