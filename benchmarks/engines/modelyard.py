"""modelyard, through its public API."""

import time
from contextlib import closing
from itertools import cycle, islice
from typing import Any

import numpy as np

from benchmarks.engines import AGGREGATION, Completion, Entity
from modelyard import build_pipeline
from modelyard.generation import Feed
from modelyard.graphs.native.blocks import WINDOW
from modelyard.subtitles import to_srt


class Generator:
    def __init__(self, model: str, threads: int, precision: str, **options: str | int) -> None:
        self._pipe = build_pipeline(
            "text-generation", model, device="cpu", threads=threads, precision=precision, **options
        )

    def generate(self, prompts: list[str], new_tokens: int, **form: str) -> list[Completion]:
        lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
        results = self._pipe(prompts, batch_size=len(prompts), **lengths, **form)
        return [Completion(result["usage"]["prompt_tokens"], result["token_ids"]) for result in results]

    def logits(self, token_ids: list[int]) -> np.ndarray:
        return self._pipe.model.logits(token_ids)

    def logits_in_steps(self, token_ids: list[int]) -> np.ndarray:
        return self._pipe.model.logits(token_ids, step=4)

    def differing_logits(self, rows: list[list[int]]) -> int:
        """How many logits change by so much as a bit, when the rows share a batch or are fed in steps as drafts are."""
        model = self._pipe.model
        alone = np.concatenate([model.logits(row) for row in rows])
        others = [model.batch_logits(rows, [None] * len(rows))]
        others += [[model.logits(row, step=step) for row in rows] for step in (1, 3, 5)]
        return sum(np.count_nonzero(np.concatenate(other).view(np.uint32) != alone.view(np.uint32)) for other in others)

    def window_bytes(self, lengths: list[int]) -> list[int]:
        """What the windowed layers hold while a sequence of each length writes a token. It reads a private pool."""
        decoder, sizes = self._pipe.model.new_decoder(), []
        [slot], [pool] = decoder.open([None]), [lane.pool for lane in decoder.lanes if lane.prefix == WINDOW]
        for length in lengths:
            while slot.length < length:
                decoder.step([Feed(slot, [9] * min(512, length - slot.length), 1)])
            decoder.step([Feed(slot, [9], 1)])
            sizes.append(pool.used * pool.block_bytes)
        return sizes

    def two_turns(self, *texts: str) -> list[float]:
        """The seconds until each answer starts."""
        messages, seconds = [], []
        for text in texts:
            messages.append({"role": "user", "content": text})
            start = time.perf_counter()
            chunks = self._pipe.stream_generate(messages, max_new_tokens=32)
            first = next(chunks)
            seconds.append(time.perf_counter() - start)
            messages.append({"role": "assistant", "content": [first, *chunks][-1]["text"]})
        return seconds


class ConstrainedGenerator(Generator):
    def generate_matching(self, regex: str, prompts: list[str], new_tokens: int) -> list[Completion]:
        return self.generate(prompts, new_tokens, regex=regex)

    def first_token(self, prompt: str, options: list[dict[str, Any]]) -> float:
        """The mean seconds until a stream's first chunk, over one call with each set of options."""
        seconds = 0.0
        for each in options:
            start = time.perf_counter()
            with closing(self._pipe.stream_generate(prompt, **each)) as chunks:
                next(chunks)
                seconds += time.perf_counter() - start
        return seconds / len(options)


class Translator:
    def __init__(self, model: str, threads: int) -> None:
        self._pipe = build_pipeline("text2text-generation", model, device="cpu", threads=threads)

    def translate(self, prompts: list[str], max_new_tokens: int) -> list[list[int]]:
        return [self._pipe(prompt, max_new_tokens=max_new_tokens)["token_ids"] for prompt in prompts]


class Embedder:
    def __init__(self, model: str, threads: int, precision: str) -> None:
        self._pipe = build_pipeline("sentence-embedding", model, device="cpu", threads=threads, precision=precision)

    def embed(self, sentences: list[str]) -> np.ndarray:
        return np.stack([result["text_embedding"] for result in self._pipe(sentences)])

    def drain(self, sentences: list[str], count: int) -> int:
        """Embed `count` sentences from a generator, keep nothing, and return the number of results."""
        # Each line is a new string, as from a file, so a pipeline that held on to its inputs would pay for it.
        lines = (f"{sentence}\n" for sentence in islice(cycle(sentences), count))
        return sum(1 for _ in self._pipe(lines))


class Summariser:
    def __init__(self, model: str, threads: int) -> None:
        self._pipe = build_pipeline("text-summarization", model, device="cpu", threads=threads, precision="fp32")

    def summarise(self, text: str, beams: int, new_tokens: int) -> list[int]:
        return self._pipe(text, num_beams=beams, min_new_tokens=new_tokens, max_new_tokens=new_tokens)["token_ids"]


class _Predictor:
    def __init__(self, task: str, model: str, threads: int, **options: str) -> None:
        self._pipe = build_pipeline(task, model, device="cpu", threads=threads, **options)

    def predict(self, inputs: list[Any]) -> list[Any]:
        return [self._answer(result) for result in self._pipe(inputs)]

    def predict_each(self, inputs: list[Any]) -> list[Any]:
        return [self._answer(self._pipe(each)) for each in inputs]

    def _answer(self, result: dict[str, Any]) -> Any:
        raise NotImplementedError


class Classifier(_Predictor):
    def __init__(self, model: str, threads: int, precision: str) -> None:
        super().__init__("text-classification", model, threads, precision=precision)

    def _answer(self, result: dict[str, Any]) -> str:
        return result["labels"][0]


class Tagger(_Predictor):
    def __init__(self, model: str, threads: int, precision: str) -> None:
        super().__init__("token-classification", model, threads, precision=precision, aggregation_strategy=AGGREGATION)

    def _answer(self, result: dict[str, Any]) -> list[Entity]:
        return [Entity(each["type"], each["start"], each["end"]) for each in result["output"]]


class Ranker(_Predictor):
    def __init__(self, model: str, threads: int, precision: str) -> None:
        super().__init__("text-ranking", model, threads, precision=precision)

    def _answer(self, result: dict[str, Any]) -> list[float]:
        return result["scores"]


class ImageClassifier(_Predictor):
    def __init__(self, model: str, threads: int) -> None:
        super().__init__("image-classification", model, threads, precision="fp32")

    def _answer(self, result: dict[str, Any]) -> list[tuple[str, float]]:
        return list(zip(result["labels"], result["scores"], strict=True))


class Transcriber:
    def __init__(self, model: str, threads: int, precision: str) -> None:
        self._pipe = build_pipeline(
            "auto-speech-recognition", model, device="cpu", threads=threads, precision=precision, language="en"
        )

    def transcribe(self, paths: list[str]) -> list[str]:
        return [self._pipe(path)["text"] for path in paths]

    def result(self, path: str, options: dict[str, Any]) -> dict[str, Any]:
        return self._pipe(path, **options)

    def texts(self, languages: dict[str, str]) -> list[str]:
        """For each path. The seed makes these the words that `subtitles` hears."""
        return [self._pipe(path, language=language, seed=0)["text"] for path, language in languages.items()]

    def subtitles(self, languages: dict[str, str]) -> list[str]:
        results = (self._pipe(path, language=code, seed=0, timestamps="word") for path, code in languages.items())
        return [to_srt(result["segments"]) for result in results]


class CtcTranscriber(Transcriber):
    def __init__(self, model: str, threads: int, precision: str) -> None:
        self._pipe = build_pipeline(
            "auto-speech-recognition", model, device="cpu", threads=threads, precision=precision
        )


class Graph:
    def __init__(self, model: str, threads: int) -> None:
        self._pipe = build_pipeline("onnx-base", model, device="cpu", threads=threads)

    def repeat(self, feeds: dict[str, np.ndarray], calls: int) -> np.ndarray:
        for _ in range(calls):
            outputs = self._pipe(feeds)
        return next(iter(outputs.values()))
