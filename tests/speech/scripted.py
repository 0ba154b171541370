"""A Whisper whose words a test decides. It hears a window's samples as they are, and each beep in them is a word."""

from typing import NamedTuple

import numpy as np

from tests.single_file.whispers import END, FIRST_TIME, ID
from tests.speech.sounds import RATE, silence

VOCABULARY = FIRST_TIME + 1501
_FRAME = RATE // 50
_RIVALS = list(b"#$%&")


def beeps(numbers, every=1.0):
    """A beep of 0.6 s for each number below 500, which its pitch encodes."""
    time = np.arange(round(0.6 * RATE)) / RATE
    tones = (0.3 * np.sin(2 * np.pi * (200 + 10 * number) * time).astype(np.float32) for number in numbers)
    return np.concatenate([part for tone in tones for part in (tone, silence(every - 0.6))])


def words(numbers):
    return " ".join(map(str, numbers))


class Hearing(NamedTuple):
    """One attempt at a window."""

    samples: np.ndarray
    prompt: list[int]

    @property
    def context(self):
        return bytes(self.prompt[1 : self.prompt.index(ID["startoftranscript"])]).decode()

    @property
    def beeps(self):
        """Each one's first frame, last frame and text."""
        frames = self.samples[: len(self.samples) // _FRAME * _FRAME].reshape(-1, _FRAME)
        found = []
        for start, end in np.flatnonzero(np.diff(frames.max(axis=1) > 0.2, prepend=0, append=0)).reshape(-1, 2):
            pitch = np.abs(np.fft.rfft(frames[start:end].ravel(), RATE // 2)).argmax() * 2
            found.append((start, end, f" {round((pitch - 200) / 10)}"))
        return found

    def write(self, segments):
        timed = ID["notimestamps"] not in self.prompt
        pieces = ([FIRST_TIME + start, *text.encode(), FIRST_TIME + end] for start, end, text in segments)
        return [token for piece in pieces for token in (piece if timed else piece[1:-1])]


class Script:
    """The engine's decoder. `say` gives a hearing's tokens, and those that it is `unsure` of have close rivals."""

    def __init__(self):
        self.say = lambda hearing: hearing.write(hearing.beeps)
        self.unsure = lambda hearing: False
        self.language = lambda samples: "en"
        self.no_speech = lambda samples: 0.001
        self.hearings, self.most_windows, self.longest = [], 0, 0

    def open(self, contexts):
        return [{"samples": samples, "tokens": []} for samples in contexts]

    def fork(self, slot):
        return dict(slot)

    def release(self, slot):
        slot.clear()

    def reset(self):
        self.hearings.clear()

    def step(self, feeds):
        self.most_windows = max(self.most_windows, len({id(feed.slot["samples"]) for feed in feeds}))
        rows = [self.logits_for(feed.slot, feed.tokens, feed.logit_count) for feed in feeds]
        return np.array([row for row, feed in zip(rows, feeds, strict=True) if feed.logit_count], np.float32)

    def logits_in_parts(self, samples, token, parts):
        slots = self.open([samples[part.start * _FRAME : part.stop * _FRAME] for part in parts])
        return np.array([self.logits_for(slot, [token], 1) for slot in slots], np.float32)

    def logits_for(self, slot, fed, wanted):
        slot["tokens"] = tokens = [*slot["tokens"], *fed]
        self.longest = max(self.longest, len(tokens))
        logits = np.full(VOCABULARY, -60.0)
        if not wanted:
            return logits
        if tokens == [ID["startoftranscript"]]:
            chance = self.no_speech(slot["samples"])
            heard = self.language(slot["samples"])
            for code, share in ({heard: 1} if isinstance(heard, str) else heard).items():
                logits[ID[code]] = np.log(share * (1 - chance))
            logits[ID["nospeech"]] = np.log(chance)
            return logits
        if "line" not in slot:
            self.hearings.append(hearing := Hearing(slot["samples"], tokens))
            slot["line"], slot["unsure"] = [*tokens, *self.say(hearing), END], self.unsure(hearing)
        token = slot["line"][min(len(tokens), len(slot["line"]) - 1)]
        logits[token] = 0
        if slot["unsure"] and token < END:
            logits[_RIVALS] = -0.01
        return logits
