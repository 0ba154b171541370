"""Writes exports.tar.xz. Run it in a checkout of the release, as `python -m tests.released.write_exports FILE`."""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from modelyard import build_pipeline
from tests.checkpoints import CORPUS, save_causal
from tests.encoder_checkpoints import save_bert, save_t5
from tests.single_file.whispers import save_whisper, sound

NARROW = {"hidden_size": 8, "intermediate_size": 16, "head_dim": 8, "tie_word_embeddings": True}
TOKENS = {"max_new_tokens": 12}

# Each one's task, checkpoint, and keywords. The first has a shortlisted head, and the second a graph for prompts.
EXPORTS = {
    "llama-fp32": ("text-generation", lambda folder: save_causal(folder, vocab_size=8192, **NARROW), TOKENS),
    "llama-int8": ("text-generation", save_causal, {"precision": "int8", **TOKENS}),
    "t5-fp32": ("text2text-generation", lambda folder: save_t5(folder, d_model=8, d_ff=16), {"num_beams": 2, **TOKENS}),
    "bert-int8": (
        "sentence-embedding",
        lambda folder: save_bert(folder, max_position_embeddings=64),
        {"precision": "int8"},
    ),
    "whisper-int4": (
        "auto-speech-recognition",
        save_whisper,
        {"precision": "int4", "temperature": 0, "language": "en"},
    ),
}


def answer(pipe):
    """Numbers, and not tokens: a near tie can fall either way on another processor."""
    if pipe.task == "sentence-embedding":
        return pipe(CORPUS[0])["text_embedding"].tolist()
    source = [5, 6, 7] if pipe.task == "text2text-generation" else None
    if hears := pipe.task == "auto-speech-recognition":
        source = pipe.model.hidden_states(np.sin(np.arange(80 * 200, dtype=np.float32)).reshape(80, 200))
    assert "text" in pipe(sound() if hears else CORPUS[0])
    return pipe.model.logits(list(range(10, 20)), source)[:, :30].tolist()


def main(path):
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(path, "w:xz") as archive:
        for name, (task, save, keywords) in EXPORTS.items():
            source, export = Path(scratch, "sources", name), Path(scratch, name)
            save(source)
            build_pipeline(task, source, device="cpu", **keywords).export(export)
            Path(scratch, f"{name}.json").write_text(json.dumps(answer(build_pipeline(model=export))))
            archive.add(export, name)
            archive.add(Path(scratch, f"{name}.json"), f"{name}.json")


if __name__ == "__main__":
    main(sys.argv[1])
