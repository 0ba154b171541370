"""Writes a speech pipeline as a single file."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from modelyard.errors import ConfigError, ModelError
from modelyard.files import STAGING_SUFFIX, staged_file
from modelyard.graphs.files import MAX_SINGLE_FILE, graph_files
from modelyard.hub.onnx_files import SUFFIX, is_onnx
from modelyard.pipelines.tasks.speech.controls import Controls
from modelyard.pipelines.tasks.speech.options import SpeechOptions
from modelyard.pipelines.tasks.speech.single_file.graph import SpeechGraph
from modelyard.pipelines.tasks.speech.single_file.manifest import Manifest, check_honoured, check_language
from modelyard.pipelines.tasks.speech.single_file.text import byte_alphabet
from modelyard.preprocessors import Tokenizer
from modelyard.preprocessors.audio.preprocessor import AudioPreprocessor
from modelyard.preprocessors.base import steps_of

_LEAST_BYTES = {"fp32": 4, "int8": 1, "int4": 0.5}  # of a weight, in each precision that can be written
_OWN_BYTES = 2**23  # more than the graph adds to the model's


def export_single_file(pipe: Any, path: str | os.PathLike[str], export_options: Mapping[str, Any]) -> None:
    """The options of `pipe`, a speech pipeline, become the defaults of the graph's inputs."""
    options: SpeechOptions = pipe._plan({}).stream["options"]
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
        whole = SpeechGraph(
            lambda name: onnx.load(Path(parts) / graph_files(name)[0]),
            audio.log_mel,
            controls,
            spellings,
            model.max_positions,
            model.generation_defaults,
        ).write(defaults)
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
    manifest = Manifest(
        seconds=audio.log_mel.chunk_length,
        precision=model.precision,
        start=[*[controls.previous] * bool(context), *context, controls.start],
        languages=controls.languages,
        tasks={"transcribe": controls.transcribe, "translate": controls.translate} if controls.languages else {},
        no_timestamps=controls.no_times,
        options=check_honoured(given),
    )
    check_language(manifest, options.language, translate=options.translate)
    return manifest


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
    return spellings + [f"<|{frame / 50:.2f}|>".encode() for frame in range(size - controls.first_time)]
