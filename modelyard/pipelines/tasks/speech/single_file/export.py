"""Writes a speech pipeline as a single file: the graph's inputs and their checks, and its parts in order."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from modelyard.errors import ConfigError, ModelError
from modelyard.files import STAGING_SUFFIX, staged_file
from modelyard.generation.options import MAX_SEQUENCES
from modelyard.graphs.files import MAX_SINGLE_FILE, graph_files
from modelyard.hub.onnx_files import SUFFIX, is_onnx
from modelyard.pipelines.tasks.speech.attempts import Controls
from modelyard.pipelines.tasks.speech.options import SpeechOptions
from modelyard.pipelines.tasks.speech.single_file.audio import features_of, samples_of
from modelyard.pipelines.tasks.speech.single_file.manifest import DETECT_AND_TELL, Manifest, check_honoured
from modelyard.pipelines.tasks.speech.single_file.script import Script, Term
from modelyard.pipelines.tasks.speech.single_file.search import Rules, Search, among
from modelyard.pipelines.tasks.speech.single_file.text import byte_alphabet, texts_of
from modelyard.preprocessors import Tokenizer
from modelyard.preprocessors.audio import AudioPreprocessor, LogMel
from modelyard.preprocessors.base import steps_of

_LEAST_BYTES = {"fp32": 4, "int8": 1, "int4": 0.5}  # of a weight, in each precision that can be written
_OWN_BYTES = 2**23  # more than the graph adds to the model's


def export_single_file(pipe: Any, path: str | os.PathLike[str], export_options: Mapping[str, Any]) -> None:
    """The options of `pipe`, a speech pipeline, become the defaults of the graph's inputs."""
    options: SpeechOptions = pipe._plan({"initial_prompt": None}).stream["options"]  # a call only warns of a long one
    options = options.model_copy(update={"initial_prompt": pipe._defaults.get("initial_prompt")})
    model, audio, controls, target = pipe.model, pipe.audio, pipe.controls, Path(path).expanduser().absolute()
    if export_options:
        raise ConfigError(f"export: {next(iter(export_options))!r} does not go with single_file. Leave it out.")
    if not is_onnx(target.name):
        raise ConfigError(f"A single file is known by its suffix, so {target.name!r} must end in {SUFFIX}.")
    if [type(step) for step in steps_of(pipe.preprocessor)] != [AudioPreprocessor]:
        raise ConfigError("A single file cannot hold a preprocessor of your own. Export a pipeline without it.")
    _check_model(model)
    manifest = _manifest(model, audio, controls, options)
    defaults = {
        "decoder_input_ids": manifest.prompt(options.language, translate=options.translate),
        "num_beams": options.num_beams,
        "repetition_penalty": options.repetition_penalty,
        "logits_processor": int(manifest.options.get("timestamps", False)),
    }
    spellings = _spellings(audio.tokenizer, controls, model.vocabulary_size)

    with staged_file(target) as staging, tempfile.TemporaryDirectory(STAGING_SUFFIX, ".", staging.parent) as parts:
        model.export(Path(parts))
        whole = SpeechGraph(Path(parts), audio.log_mel, controls, spellings, model).write(defaults)
        _check_size(sum(len(tensor.raw_data) for tensor in whole.graph.initializer), model.precision)
        onnx.helper.set_model_props(whole, manifest.metadata())
        staging.write_bytes(whole.SerializeToString())


def _check_model(model: Any) -> None:
    """Refuse before anything is built, where that can be told."""
    if model.device != "cpu" or model.precision not in _LEAST_BYTES:
        raise ConfigError(
            f"A single file runs on a CPU, in {', '.join(_LEAST_BYTES)}; this pipeline is {model.precision} on "
            f"{model.device}. Build it with device='cpu' and one of those."
        )
    s = model.settings
    weights = s.d_model * (s.vocab_size + s.d_model * (12 * s.encoder_layers + 16 * s.decoder_layers))
    _check_size(weights * _LEAST_BYTES[model.precision], model.precision)


def _check_size(size: float, precision: str) -> None:
    if size + _OWN_BYTES > MAX_SINGLE_FILE:
        raise ConfigError(
            f"In {precision} the weights take at least {size / 2**30:.1f} GB, and one ONNX file holds 2 GB. "
            "Choose a lower precision or a smaller model, or export a folder."
        )


def _manifest(model: Any, audio: AudioPreprocessor, controls: Controls, options: SpeechOptions) -> Manifest:
    given = options.model_dump(include=options.model_fields_set - {"initial_prompt"})
    context = controls.text_of(audio.tokenizer.encode_literally(f" {(options.initial_prompt or '').strip()}".rstrip()))
    if len(context) > (room := model.max_positions // 2 - 1):
        raise ConfigError(f"initial_prompt has {len(context):,} tokens, and {room} fit. Shorten it.")
    return Manifest(
        seconds=audio.log_mel.chunk_length,
        precision=model.precision,
        start=[*[controls.previous] * bool(context), *context, controls.start],
        languages=controls.languages,
        tasks={"transcribe": controls.transcribe, "translate": controls.translate} if controls.languages else {},
        no_timestamps=controls.no_times,
        options=check_honoured(given),
    )


def _spellings(tokenizer: Tokenizer, controls: Controls, size: int) -> list[bytes]:
    """The bytes of each token. Of the control tokens, only languages and times have any."""
    byte_of: Mapping[str, int] = {character: byte for byte, character in enumerate(byte_alphabet())}
    try:
        spellings = [
            bytes(byte_of[character] for character in tokenizer._backend.id_to_token(id) or "")
            for id in range(controls.end)
        ]
    except KeyError as error:
        raise ModelError("A single file needs a byte-level vocabulary, as Whisper's own is.") from error
    codes = {token: code for code, token in controls.languages.items()}
    spellings += [
        f"<|{codes[id]}|>".encode() if id in codes else b"" for id in range(controls.end, controls.first_time)
    ]
    spellings += [f"<|{frame / 50:.2f}|>".encode() for frame in range(len(controls.times))]
    return [*spellings[:size], *(tokenizer.decode([id]).encode() for id in range(controls.times.stop, size))]


@dataclass(frozen=True)
class SpeechGraph:
    parts: Path  # the folder that has the model's own graphs
    log_mel: LogMel
    controls: Controls
    spellings: Sequence[bytes]  # of every token
    model: Any

    def part(self, name: str) -> onnx.ModelProto:
        return onnx.load(self.parts / graph_files(name)[0])

    def write(self, defaults: Mapping[str, Any]) -> onnx.ModelProto:
        """`defaults` has a value for each input that depends on the pipeline's options."""
        s, controls = Script("speech_to_text"), self.controls
        s.use("ai.onnx.contrib", 1)
        stream = s.input("audio_stream", np.uint8, [1, "bytes"])
        search, count = self._inputs(s, defaults)
        features = features_of(samples_of(stream), self.log_mel)
        memory = s.include(self.part("memory"), s.include(self.part("encoder"), {"input_features": features}))

        language, tokens, scores = self._search(search, memory)
        problem = "too few sequences were found: the masks forbid them, or the audio is not finite"
        tokens = tokens.cut(0, count).checked(scores.cut(0, count) > -np.inf, problem)
        is_text = (tokens < controls.end) | (tokens >= controls.times.stop)
        shown = is_text | (search.rules.timestamps & (tokens >= controls.first_time))
        told = s.where(search.prompt.equals(DETECT_AND_TELL).any(), language, controls.end)
        rows = s.join(s.op("Expand", told, s.join(count, [1])), s.where(shown, tokens, controls.end), axis=1)
        s.output("text", texts_of(rows, self.spellings), object, ["num_return_sequences"])
        return s.model

    def _inputs(self, s: Script, defaults: Mapping[str, Any]) -> tuple[Search, Term]:
        """The search that the inputs ask for, and how many sequences to return."""
        size, positions, controls = len(self.spellings), self.model.max_positions, self.controls

        def number(name: str, default: int, least: int, most: int) -> Term:
            value = s.input(name, np.int32, [1], [defaults.get(name, default)]).cast(np.int64)
            return value.checked(value.within(least, most), f"{name} must be from {least} to {most}")

        def penalty(name: str, least: float, most: float) -> Term:
            value = s.input(name, np.float32, [1], [defaults.get(name, 1)])
            return value.checked(value.within(least, most), f"{name} must be from {least:g} to {most:g}")

        def mask(name: str, shape: list[int], suppressed: str) -> Term:
            given = s.input(name, np.int32, shape, np.ones(shape)).reshape(-1).cast(bool)
            return ~given | among(self.model.generation_defaults.get(suppressed) or (), size)

        max_length, min_length = number("max_length", positions, 2, positions), number("min_length", 0, 0, positions)
        width, count = (number(name, 1, 1, MAX_SEQUENCES) for name in ("num_beams", "num_return_sequences"))
        length_penalty, repetition = penalty("length_penalty", -10.0, 10.0), penalty("repetition_penalty", 0.01, 100.0)
        prompt = s.input("decoder_input_ids", np.int32, [1, "length"], [defaults["decoder_input_ids"]]).cast(np.int64)
        forbidden = mask("vocab_mask", [size], "suppress_tokens")
        forbidden_first = mask("prefix_vocab_mask", [1, size], "begin_suppress_tokens")
        timestamps = number("logits_processor", 0, 0, 1).equals(1)

        least = DETECT_AND_TELL if controls.languages else 0
        prompt = prompt.checked(prompt.within(least, size - 1), f"decoder_input_ids must be from {least} to {size - 1}")
        prompt = prompt.keep(~(timestamps & prompt.equals(controls.no_times)).reshape(-1), axis=1)
        prompt = prompt.checked(prompt.size(1) > 0, "decoder_input_ids is empty")
        max_length = max_length.checked(max_length > prompt.size(1), "max_length leaves no room after the prompt")
        min_length = min_length.checked(min_length <= max_length, "min_length is more than max_length")
        width = width.checked(width >= count, "num_return_sequences is more than num_beams")
        rules = Rules(min_length, repetition, forbidden, forbidden_first, timestamps)
        return Search(prompt, max_length, width, length_penalty, rules), count

    def _search(self, asked: Search, memory: Mapping[str, Term]) -> list[Term]:
        """The detected language's token, and what `Search.run` gives.

        Detection is a search too, for one token among the languages'. It is the first of two turns of a loop, since a
        second copy of the decoder would take as much memory again.
        """
        s, controls, size = asked.prompt.script, self.controls, len(self.spellings)
        others = ~among(list(controls.languages.values()), size)
        unknown = asked.prompt < 0

        def search(turn: Term, language: Term, *_: Term) -> list[Any]:
            detecting = unknown.any() & turn.equals(0)

            def either(to_detect: Any, otherwise: Term) -> Term:
                return s.branch(detecting, lambda: s.constant(to_detect), otherwise)

            prompt = either([[controls.start]], s.where(unknown, language, asked.prompt))
            rules = Rules(*map(either, ([0], [1.0], others, others, [False]), asked.rules))
            chosen = Search(
                prompt, either([2], asked.max_length), either([1], asked.width), asked.length_penalty, rules
            )
            tokens, scores = chosen.run(self.part("decoder"), memory, controls, size)
            return [detecting, s.where(detecting, tokens.reshape(-1).cut(0, 1), language), tokens, scores]

        return s.loop(s.constant(2), search, [controls.end], [[controls.end]], [0.0])
