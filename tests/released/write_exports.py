"""Writes exports.tar.xz. Run it in a checkout of the release, as `python -m tests.released.write_exports FILE`."""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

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
    if pipe.task == "auto-speech-recognition":
        segments = pipe(sound(0, 1.5), no_speech_threshold=None, timestamps=False)["segments"]
        return [token for segment in segments for token in segment["token_ids"]][:4]
    result = pipe(CORPUS[0][:12])
    return result["token_ids"] if "token_ids" in result else result["text_embedding"].tolist()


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
