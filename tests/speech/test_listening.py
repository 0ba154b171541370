"""What the pipeline makes of each way that a model behaves in a window."""

import numpy as np
import pytest

from modelyard.errors import ModelyardWarning
from tests.single_file.whispers import FIRST_TIME, ID
from tests.speech.scripted import beeps, words
from tests.speech.sounds import RATE, assert_in_order, babble, noise, silence

LOOP = " again" * 100
both_modes = pytest.mark.parametrize("timestamps", [True, False])


def invent(hearing):
    return hearing.write([(0, 100, " Thanks for watching.")])


def loop(hearing):
    return hearing.write([(0, 100, LOOP)])


@both_modes
@pytest.mark.parametrize("count", [479_999, 480_000, 480_001, 1_496_000])
@pytest.mark.parametrize("lead", [0, 0.4, 0.7], ids=["before", "up to", "across"])
def test_every_word_comes_once_around_30_seconds(scripted, lead, count, timestamps):
    numbers = range(int(count / RATE - lead + 0.95))
    result = scripted(np.concatenate([silence(lead), beeps(range(99))])[:count], timestamps=timestamps)
    assert result["text"] == words(numbers)
    assert result["duration"] == count / RATE
    assert_in_order(result)
    if timestamps:
        assert [segment["start"] for segment in result["segments"]] == pytest.approx([lead + n for n in numbers])


def test_without_timestamps_a_window_is_one_segment(scripted, script):
    segments = scripted(beeps(range(70)), timestamps=False)["segments"]
    assert [segment["end"] - segment["start"] for segment in segments] == pytest.approx(
        [len(hearing.samples) / RATE for hearing in script.hearings]
    )
    assert len(segments) == 3


def test_a_clip_is_trimmed_only_where_times_are_wanted(scripted, script):
    clip = np.concatenate([silence(5), beeps([1]), silence(5)])
    assert [scripted(clip, timestamps=timestamps)["text"] for timestamps in (True, False)] == ["1", "1"]
    assert [len(hearing.samples) / RATE for hearing in script.hearings] == pytest.approx([1.6, 11], abs=0.1)


@both_modes
def test_words_stay_apart_where_a_fine_tuned_model_writes_no_first_space(scripted, script, timestamps, monkeypatch):
    script.say = lambda hearing: hearing.write([(0, 1499, "".join(text for *_, text in hearing.beeps).strip())])
    assert scripted(beeps(range(40)), timestamps=timestamps)["text"] == words(range(40))
    monkeypatch.setattr("modelyard.pipelines.tasks.speech.attempts.UNSPACED", {"es"})  # this checkpoint has no Chinese
    assert "28 2930 31" in scripted(beeps(range(40)), timestamps=timestamps, language="es")["text"]


@pytest.mark.parametrize("audio", [silence(0), silence(0.001), silence(12), noise(12, 1e-3), silence(70) + 0.1])
def test_silence_never_reaches_the_model(scripted, script, audio):
    assert scripted(audio) == {"text": "", "language": None, "duration": len(audio) / RATE, "segments": []}
    assert script.most_windows == 0


def test_text_placed_in_silence_or_past_the_end_is_dropped(scripted, script):
    script.say = lambda hearing: hearing.write([(0, 30, " a"), (200, 300, " b"), (500, 700, " c"), (700, 900, " d")])
    result = scripted(beeps([0, 1], every=10)[: 11 * RATE])
    assert [(each["start"], each["end"], each["text"]) for each in result["segments"]] == [(0, 0.6, "a"), (10, 11, "c")]


@pytest.mark.parametrize(
    ("audio", "no_speech", "unsure", "options", "dropped"),
    [
        (noise(5, 0.05), 0.4, False, {}, True),
        (babble(2), 0.4, False, {}, False),
        (babble(2), 0.9, False, {}, False),
        (babble(2), 0.9, True, {}, True),
        (babble(2), 0.9, True, {"no_speech_threshold": None, "temperature": 0}, False),
    ],
)
def test_the_signal_and_the_model_together_say_that_nothing_was_said(
    scripted, script, audio, no_speech, unsure, options, dropped
):
    script.say, script.no_speech, script.unsure = invent, lambda _: no_speech, lambda _: unsure
    assert scripted(audio, **options)["text"] == ("" if dropped else "Thanks for watching.")


@pytest.mark.parametrize("before", [silence(40), noise(40, 0.02)], ids=["silence", "hiss"])
def test_the_language_comes_from_the_first_speech_and_stays(scripted, script, before):
    languages = iter(["de", "fr", "es"])
    script.no_speech = lambda samples: 0.01 if samples.max() > 0.2 else 0.9
    script.language = lambda samples: next(languages) if samples.max() > 0.2 else "en"
    with pytest.warns(ModelyardWarning, match="changes language"):
        result = scripted(np.concatenate([before, beeps(range(60))]))
    assert (result["language"], result["text"], result["segments"][0]["start"]) == ("de", words(range(60)), 40)
    assert {hearing.prompt[1] for hearing in script.hearings} == {ID["de"]}


@pytest.mark.parametrize("language", ["fr", "French", "FR", "fr-CA", "<|fr|>"])
def test_a_language_is_a_code_or_a_name(scripted, script, language):
    assert scripted(beeps([1]), language=language, translate=True)["language"] == "fr"
    assert script.hearings[0].prompt == [ID["startoftranscript"], ID["fr"], ID["translate"]]


@both_modes
def test_a_window_that_loops_is_tried_again_without_the_carried_text(scripted, script, timestamps):
    script.say = lambda hearing: loop(hearing) if hearing.context.endswith("29") else hearing.write(hearing.beeps)
    result = scripted(beeps(range(70)), condition_on_prev_tokens=True, initial_prompt="Sums.", timestamps=timestamps)
    assert result["text"] == words(range(70))
    first, second, again, third = (hearing.context for hearing in script.hearings)
    assert (first, second, again) == (" Sums.", f" Sums. {words(range(30))}", " Sums.")
    assert third == f" Sums. {words(range(30, 59))}"
    assert [result["segments"][place]["temperature"] for place in (0, len(result["segments"]) // 2)] == [0, 0.2]
    assert script.longest < 300  # the loop was stopped early


@both_modes
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"num_beams": 2}])
def test_a_window_that_always_loops_is_left_behind(scripted, script, options, timestamps):
    script.say = lambda hearing: loop(hearing) if hearing.beeps[0][2] == " 0" else hearing.write(hearing.beeps)
    result = scripted(beeps(range(40)), condition_on_prev_tokens=True, timestamps=timestamps, **options)
    assert result["text"].endswith(words(range(30, 40)))
    assert result["segments"][0]["compression_ratio"] > 2.4
    assert {hearing.context for hearing in script.hearings} == {""}
    assert len(script.hearings) == (2 if "temperature" in options else 7)


def test_a_sample_that_does_not_loop_beats_a_likelier_one_that_does(scripted, script):
    script.say = loop
    logits = script.logits_for

    def with_a_way_out(slot, fed, wanted):
        scores = logits(slot, fed, wanted)
        if slot["tokens"][-3:] == list(b"ain") and len(slot["tokens"]) < 15:
            scores[ID["endoftext"]] = -0.2
        return scores

    script.logits_for = with_a_way_out
    result = scripted(beeps([0]), timestamps=False, temperature=(0, 1), best_of=16)
    assert result["text"] == "again"


def test_text_that_scores_badly_is_tried_again(scripted, script):
    script.unsure = lambda _: len(script.hearings) < 3
    [segment] = scripted(beeps([100, 200, 300]), timestamps=False)["segments"]
    assert (segment["text"], segment["temperature"]) == ("100 200 300", 0.4)
    assert segment["avg_logprob"] == pytest.approx(0, abs=1e-3)


def test_the_threshold_and_the_seed_govern_the_fallback(scripted, script):
    script.unsure = lambda _: True
    audio = beeps([100, 200, 300])
    [segment] = scripted(audio, timestamps=False, logprob_threshold=None)["segments"]
    assert (segment["temperature"], len(script.hearings)) == (0, 1)
    assert segment["avg_logprob"] == pytest.approx(np.log(1 / 5) * 12 / 13, abs=0.02)
    texts = [scripted(audio, timestamps=False, temperature=1, seed=seed)["text"] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize("ending", ["stops", "opens a segment"])
def test_what_the_model_leaves_out_is_heard_again(scripted, script, ending):
    def first_five(hearing):
        tokens = hearing.write(hearing.beeps[:5])
        return tokens + tokens[-1:] * (ending != "stops" and len(hearing.beeps) > 5)

    script.say = first_five
    result = scripted(beeps(range(18)))
    assert result["text"] == words(range(18))
    assert [segment["start"] for segment in result["segments"]] == list(range(18))


@pytest.mark.parametrize("kept", [0, 4])
def test_a_passage_that_the_model_skips_is_heard_again(scripted, script, kept):
    script.say = lambda hearing: hearing.write(each[:kept] + each[12:] if len(each := hearing.beeps) == 18 else each)
    result = scripted(beeps(range(18)))
    assert result["text"] == words(range(18))
    assert [round(segment["start"]) for segment in result["segments"]] == list(range(18))


def test_a_model_that_gets_nowhere_is_not_asked_for_ever(scripted, script):
    script.say = lambda hearing: [FIRST_TIME, *b" a", FIRST_TIME + 1, FIRST_TIME + 1]
    assert scripted(beeps(range(10)))["text"] == "a"


@both_modes
def test_prompt_carried_text_and_output_share_448_positions(scripted, script, timestamps):
    """Here a character is a token, and a window has more of them than fit."""

    def long(number):
        return f" {number}:{np.random.default_rng(int(number)).bytes(5).hex()}"

    script.say = lambda hearing: hearing.write([(start, end, long(text.strip())) for start, end, text in hearing.beeps])
    prompt = words(range(1000, 1160)) + "."
    with pytest.warns(ModelyardWarning, match="801 tokens, and only the last 223 fit"):
        result = scripted(beeps(range(50)), initial_prompt=prompt, condition_on_prev_tokens=True, timestamps=timestamps)
    assert result["text"] == "".join(map(long, range(50))).strip()
    assert {hearing.context for hearing in script.hearings} == {prompt[-223:]}
    assert script.longest == 447


def test_a_prompt_that_is_too_long_warns_once_for_a_call(scripted):
    with pytest.warns(ModelyardWarning) as caught:
        scripted([beeps([0]), beeps([1])], initial_prompt="x" * 300)
    assert len(caught) == 1


def test_carried_text_gets_the_room_that_the_prompt_leaves(scripted, script):
    scripted(beeps(range(40)), initial_prompt="x" * 213, condition_on_prev_tokens=True)
    assert script.hearings[-1].context == f" {'x' * 213} 27 28 29"


def test_a_control_token_in_a_prompt_is_only_text(scripted, script):
    scripted(beeps([0]), initial_prompt="<|translate|>")
    assert script.hearings[0].context == " <|translate|>"
