"""transformers on PyTorch, in fp32: the reference."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.engines import AGGREGATION, BATCH_SIZE, Completion, Entity
from benchmarks.engines.checkpoints import download
from benchmarks.recordings import samples_of


def _load(kind: Any, model: str, threads: int, dtype: str = "float32") -> tuple[Any, Any]:
    torch.set_num_threads(threads)
    return transformers.AutoTokenizer.from_pretrained(model), kind.from_pretrained(model, dtype=dtype)


class Generator:
    def __init__(self, model: str, threads: int, dtype: str = "float32") -> None:
        self._tokenizer, self._model = _load(transformers.AutoModelForCausalLM, model, threads, dtype)

    @torch.inference_mode()
    def generate(self, prompts: list[str], new_tokens: int) -> list[Completion]:
        inputs = self._tokenizer(prompts, return_tensors="pt")
        rows = self._model.generate(**inputs, do_sample=False, max_new_tokens=new_tokens, min_new_tokens=new_tokens)
        length = inputs["input_ids"].shape[1]
        return [Completion(length, row[length:]) for row in rows.tolist()]

    @torch.inference_mode()
    def logits(self, token_ids: list[int]) -> np.ndarray:
        return self._model(torch.tensor([token_ids])).logits[0].numpy()


class RandomModel:
    """Of any shape, with the tokenizer of `model`."""

    def __init__(self, model: str, threads: int) -> None:
        self._source = download(model)

    def save(self, folder: str, shape: dict[str, Any]) -> None:
        config = transformers.AutoConfig.for_model(**shape, bos_token_id=1, eos_token_id=2)
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(self._source / name, Path(folder, name))


class Translator:
    def __init__(self, model: str, threads: int) -> None:
        self._tokenizer, self._model = _load(transformers.AutoModelForSeq2SeqLM, model, threads)

    @torch.inference_mode()
    def translate(self, prompts: list[str], max_new_tokens: int) -> list[list[int]]:
        translations = []
        for prompt in prompts:
            inputs = self._tokenizer(prompt, return_tensors="pt")
            [[_start, *tokens]] = self._model.generate(
                **inputs, do_sample=False, max_new_tokens=max_new_tokens
            ).tolist()
            translations.append([token for token in tokens if token != self._tokenizer.eos_token_id])
        return translations


class Summariser:
    def __init__(self, model: str, threads: int) -> None:
        self._tokenizer, self._model = _load(transformers.AutoModelForSeq2SeqLM, model, threads)

    @torch.inference_mode()
    def summarise(self, text: str, beams: int, new_tokens: int) -> list[int]:
        inputs = self._tokenizer(text, return_tensors="pt")
        lengths = dict.fromkeys(("min_length", "max_length"), 1 + new_tokens)  # with the decoder's first input
        return self._model.generate(**inputs, num_beams=beams, **lengths)[0, 1:].tolist()


class _Pipeline:
    def __init__(self, task: str, model: str, threads: int, **options: str) -> None:
        torch.set_num_threads(threads)
        self._pipe = transformers.pipeline(task, model, device="cpu", dtype=torch.float32, **options)


class _TextPipeline(_Pipeline):
    @torch.inference_mode()
    def predict(self, texts: list[str], batch_size: int = BATCH_SIZE) -> list[Any]:
        # Left alone, it pads batches in the order given. Sorting first is what a careful user would do.
        order = np.argsort([len(ids) for ids in self._pipe.tokenizer(texts)["input_ids"]])
        results = self._pipe([texts[index] for index in order], batch_size=batch_size)
        return [self._answer(results[index]) for index in np.argsort(order)]

    @torch.inference_mode()
    def predict_each(self, texts: list[str]) -> list[Any]:
        return [self._answer(self._pipe(text)) for text in texts]

    def _answer(self, result: Any) -> Any:
        raise NotImplementedError


class Classifier(_TextPipeline):
    def __init__(self, model: str, threads: int) -> None:
        super().__init__("text-classification", model, threads)

    def _answer(self, result: Any) -> str:
        return (result[0] if isinstance(result, list) else result)["label"]  # a lone text's comes in a list


class Tagger(_TextPipeline):
    def __init__(self, model: str, threads: int) -> None:
        super().__init__("token-classification", model, threads, aggregation_strategy=AGGREGATION)

    def _answer(self, result: Any) -> list[Entity]:
        return [Entity(each["entity_group"], int(each["start"]), int(each["end"])) for each in result]


class ImageClassifier(_Pipeline):
    def __init__(self, model: str, threads: int) -> None:
        super().__init__("image-classification", model, threads)

    @torch.inference_mode()
    def predict(self, paths: list[str], batch_size: int = BATCH_SIZE) -> list[list[tuple[str, float]]]:
        results = self._pipe(paths, batch_size=batch_size)
        return [[(each["label"], each["score"]) for each in result] for result in results]


class CtcTranscriber(_Pipeline):
    """It is given samples, since for a file it would start the ffmpeg program."""

    def __init__(self, model: str, threads: int) -> None:
        super().__init__("automatic-speech-recognition", model, threads)

    @torch.inference_mode()
    def transcribe(self, paths: list[str]) -> list[str]:
        return [self._pipe(samples_of(path))["text"] for path in paths]


class Normaliser:
    """Whisper's own rules for English spelling, numbers and punctuation."""

    def __init__(self, model: str, threads: int) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def words(self, texts: list[str]) -> list[list[str]]:
        return [self._tokenizer.normalize(text).split() for text in texts]
