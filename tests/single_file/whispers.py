"""Tiny random Whisper checkpoints with windows of two seconds, and audio files for them."""

import io
import wave

import numpy as np

from modelyard.pipelines.tasks.speech.single_file.text import byte_alphabet
from tests.checkpoints import CORPUS, randomize

SECONDS, POSITIONS = 2, 40
CODES = ["en", "de", "fr", "es"]
WORDS = sorted({f"Ġ{word}" for word in " ".join(CORPUS).split()})
CONTROLS = ["endoftext", "startoftranscript", *CODES, "translate", "transcribe", "startofprev", "nospeech"]
ID = {name: id for id, name in enumerate([*CONTROLS, "notimestamps"], 256 + len(WORDS))}
END, FIRST_TIME = ID["endoftext"], ID["notimestamps"] + 1
SIZE = FIRST_TIME + SECONDS * 50 + 1
SUPPRESSED, SUPPRESSED_FIRST = [*range(32), *range(127, 256), *range(END + 1, FIRST_TIME - 1)], [32, END]


def save_whisper(folder, *, bins=80, multilingual=True, ends=False):
    """Save a checkpoint in `folder`, and return transformers' model as the reference.

    With `ends`, the end token grows likelier with each position, and plain text has few times, which spell nothing.
    """
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import GenerationConfig, WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

    tokens = {"bos_token_id": END, "eos_token_id": END, "pad_token_id": END, "decoder_start_token_id": END + 1}
    tokens |= {"suppress_tokens": SUPPRESSED, "begin_suppress_tokens": SUPPRESSED_FIRST}
    stacks = {
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 128}.items()
    }
    positions = {"max_source_positions": SECONDS * 50, "max_target_positions": POSITIONS}
    config = WhisperConfig(vocab_size=SIZE, num_mel_bins=bins, d_model=64, **stacks, **positions, **tokens)
    model = randomize(WhisperForConditionalGeneration(config))
    places, words = model.model.decoder.embed_positions.weight, model.model.decoder.embed_tokens.weight
    with torch.no_grad():  # so that the text varies, and is unsure enough for beams to matter
        places *= 5
        words[END] *= 2
        if ends:
            words[FIRST_TIME:] /= 2
            places += torch.linspace(0, 5, POSITIONS)[:, None] * words[END]
    model.generation_config = GenerationConfig(**tokens, is_multilingual=multilingual, max_initial_timestamp_index=5)
    model.save_pretrained(folder)
    WhisperFeatureExtractor(feature_size=bins, chunk_length=SECONDS).save_pretrained(folder)

    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate([*byte_alphabet(), *WORDS])}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in ID])
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


def spell(tokens, *, times=False):
    pieces = [*map(chr, range(256)), *(word.replace("Ġ", " ") for word in WORDS), *[""] * len(ID)]
    pieces += [f"<|{frame * 0.02:.2f}|>" * times for frame in range(SIZE - FIRST_TIME)]
    return "".join(pieces[token] for token in tokens).strip()


def sound(seed=0, seconds=1.5):
    """A gliding tone in noise, as int16."""
    random, time = np.random.default_rng(seed), np.arange(round(seconds * 16_000)) / 16_000
    tone = np.sin(2 * np.pi * random.uniform(100, 3000) * time * (1 + time)) * np.sin(9 * time)
    return (tone * 9000 + random.normal(0, 10 ** random.uniform(0, 3), len(time))).astype(np.int16)


def wav(samples, rate=16_000, channels=1):
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(np.repeat(samples, channels).tobytes())
    return buffer.getvalue()


def encoded(samples, form, codec, rate=16_000, layout="mono"):
    import av

    with av.open(buffer := io.BytesIO(), "w", form) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.rate = 16_000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


def session_of(graph):
    import onnxruntime
    import onnxruntime_extensions

    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def run(session, audio, **inputs):
    feeds = {name: np.array(value, np.float32 if "penalty" in name else np.int32) for name, value in inputs.items()}
    feeds = {name: np.atleast_1d(value) for name, value in feeds.items()}
    return session.run(["text"], {"audio_stream": np.frombuffer(audio, np.uint8)[None], **feeds})[0].tolist()
