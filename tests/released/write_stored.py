"""Stores files as a user of a release would, with the results that the release gives. See scripts/record-release.

The tiny checkpoints come from the release's own tests. `cases.json` lists what to open, and how to call it.
"""

import importlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from stored import ROOT, Pickler, Unpickler, plain, replace_in_json_files

import modelyard
from modelyard import Model, Preprocessor, build_pipeline, tuning
from modelyard.config import read_config
from modelyard.registry import MODELS, PIPELINES, PREPROCESSORS
from tests.checkpoints import CORPUS, save_causal
from tests.encoder_checkpoints import dense, save_bert, save_sentence_files, save_t5
from tests.gpt3_checkpoints import chinese_tokenizer, save_gpt3
from tests.onnx_files.graphs import write
from tests.single_file.whispers import save_whisper, sound, wav

GENERATION, TEXT2TEXT = "text-generation", "text2text-generation"
FEATURES, SENTENCES = "feature-extraction", "sentence-embedding"
SPEECH, ONNX, KEYWORDS = "auto-speech-recognition", "onnx-base", "keyword-extraction"

TOKENS = {"max_new_tokens": 6}
# Each task's source, and the defaults of its calls.
TASKS = {
    GENERATION: ("llama", {"precision": "fp32", "repetition_penalty": 1.2, **TOKENS}),
    TEXT2TEXT: ("t5", {"num_beams": 2, **TOKENS}),
    FEATURES: ("t5", {"truncation": True}),
    SENTENCES: ("bert", {"truncate_dim": 8}),
    SPEECH: ("whisper", {"temperature": 0, "language": "de"}),
    ONNX: ("linear/model.onnx", {"batch_size": 2}),
}
INPUTS = {SPEECH: f"{ROOT}/sound.wav", ONNX: {"x": [[1, 2, 3]]}, FEATURES: "fox", KEYWORDS: CORPUS[0]}

SUBCLASSES = """
from modelyard.pipelines import DistributedPipeline
from modelyard.registry import PIPELINES


class Shouting(PIPELINES.get("text-generation", "text-generation")):
    def postprocess(self, outputs, **options):
        result = super().postprocess(outputs, **options)
        return {**result, "text": result["text"].upper() + "!"}


@PIPELINES.register_module("lengths", "lengths")
class OverRanks(DistributedPipeline):
    world_size = 1

    @classmethod
    def _instantiate_one(cls, rank, model_dir, **options):
        cls.rank = rank

    @classmethod
    def _forward_one(cls, inputs):
        return {"rank": cls.rank, "length": len(inputs["inputs"])}
"""


def save_sources(sources):
    small = {"num_hidden_layers": 1, "max_position_embeddings": 64}
    save_causal(sources / "llama", hidden_size=32, intermediate_size=32, tie_word_embeddings=True, **small)
    gpt2 = save_causal(sources / "gpt2", "gpt2", n_embd=16, n_layer=1, n_positions=32)
    save_gpt3(sources / "gpt3", gpt2, 2)
    chinese_tokenizer().save(str(sources / "gpt3" / "tokenizer.json"))
    sub_tasks = {"translation_en_to_de": {"prefix": "the: ", "max_length": 8}}
    save_t5(sources / "t5", d_model=16, d_ff=16, num_layers=1, task_specific_params=sub_tasks)
    save_bert(sources / "bert", intermediate_size=32, **small)
    save_sentence_files(sources / "bert", dense(), max_seq_length=32)
    save_whisper(sources / "whisper")
    write(sources / "linear" / "model.onnx", data="model.onnx.data")
    for path in sources.rglob("model.safetensors"):  # coarse weights compress to a fifth
        save_file(
            {name: np.round(each * 16) / 16 + 0 for name, each in load_file(path).items()}, path, {"format": "pt"}
        )


def write_folders(root):
    """Yield each case's name, and the keywords that open it."""
    for task, (source, keywords) in TASKS.items():
        with build_pipeline(task, root / "sources" / source, device="cpu", **keywords) as pipe:
            for kind, method in {"saved": pipe.save_pretrained, "exported": pipe.export}.items():
                if (kind, task) != ("exported", ONNX):
                    method(folder := root / kind / task)
                    yield f"{kind}/{task}", {"model": str(folder)}
            if task == SPEECH:
                pipe.export(root / "whisper.onnx", single_file=True)
                yield "single-file", {"model": str(root / "whisper.onnx")}
    with build_pipeline(GENERATION, root / "sources/gpt3", type="gpt3-generation", device="cpu", **TOKENS) as pipe:
        pipe.save_pretrained(root / "saved/gpt3")
        yield "saved/gpt3", {"model": str(root / "saved/gpt3")}


def copy_configs(root, checkout):
    """Each runs on a tiny model, and in fp32, since rounding to 8 bits differs between processors."""
    for path in sorted(shutil.copytree(checkout / "configs", root / "configs").iterdir()):
        task = read_config(path)[0].task
        source, defaults = TASKS[task]
        exact = {} if task == ONNX else {"precision": "fp32"}
        keywords = {**exact, **(defaults if task in (GENERATION, SPEECH) else {})}
        yield f"configs/{path.name}", {"config": str(path), "model": str(root / "sources" / source), **keywords}


def pipelines_to_pickle(root):
    """Yield a name and a pipeline, for each way to make one."""
    for task, (name, keywords) in TASKS.items():
        source, cls = root / "sources" / name, PIPELINES.get(task, task)
        options = {key: value for key, value in keywords.items() if key != "precision"}
        model = Model.from_pretrained(source, task=task, device="cpu")
        yield task, build_pipeline(task, source, device="cpu", **keywords)
        yield f"{task}-from-its-class", cls(str(source), device="cpu", **options)
        yield f"{task}-from-a-model", build_pipeline(task, model, **options)
        if task != ONNX:
            step = Preprocessor.from_pretrained(source, task=task)
            yield f"{task}-from-a-preprocessor", build_pipeline(task, model, preprocessor=step, **options)
            yield f"{task}-from-an-export", build_pipeline(model=root / "exported" / task, device="cpu")

    def generating(source, **keywords):
        return build_pipeline(GENERATION, root / "sources" / source, device="cpu", **TOKENS, **keywords)

    subclasses = importlib.import_module("released_subclasses")
    yield (
        "named-by-classes",
        generating(
            "llama",
            type=PIPELINES.get(GENERATION, GENERATION),
            config={"model": {"type": MODELS.get("llama", GENERATION)}},
            preprocessor=[str.lower, PREPROCESSORS.get(GENERATION, "nlp")],
        ),
    )
    yield "subclass", subclasses.Shouting(str(root / "sources/llama"), device="cpu", **TOKENS)
    yield "distributed", subclasses.OverRanks(str(root / "sources/gpt2"), device="cpu")
    with generating("llama", preprocessor=[str.upper, GENERATION]) as chained:
        yield "chain", generating("llama", preprocessor=chained.preprocessor)
    yield "draft-model", generating("llama", draft_model={"precision": "int8"})
    yield "torch", generating("gpt2", backend="torch")
    yield "ranks", generating("gpt2", world_size=2)
    yield "gpt3", generating("gpt3", type="gpt3-generation")
    yield "jieba", generating("gpt3", preprocessor=PREPROCESSORS.get("text-gen-jieba-tokenizer", "nlp"))
    yield "translation", build_pipeline(TEXT2TEXT, root / "sources/t5", type="translation_en_to_de", device="cpu")
    yield "single-file", build_pipeline(model=root / "whisper.onnx", device="cpu")
    yield "onnx-encoder", build_pipeline(FEATURES, root / f"exported/{FEATURES}/encoder.onnx", device="cpu")


def write_pickles(root):
    (root / "pickles").mkdir()
    for name, pipe in pipelines_to_pickle(root):
        with pipe, (root / "pickles" / name).open("wb") as file:
            Pickler(file, root).dump(pipe)
        yield f"pickles/{name}"


def outcome(pipe, root):
    with pipe:
        given = INPUTS.get(pipe.task, "Hello there!")
        result = pipe(given.replace(ROOT, str(root)) if isinstance(given, str) else given)
        return {"input": given, "result": plain(result), "config": plain(pipe.config)}


def write_cases(root, checkout):
    cases = {}
    for name, keywords in [*write_folders(root), *copy_configs(root, checkout)]:
        cases[name] = {"keywords": keywords, **outcome(build_pipeline(device="cpu", **keywords), root)}
    for name in list(write_pickles(root)):
        with (root / name).open("rb") as file:
            cases[name] = outcome(Unpickler(file, root).load(), root)
    (root / "cases.json").write_text(json.dumps(cases))


def run(root, name, *arguments):
    """Run the command in `root`, and note its arguments and its output."""
    done = subprocess.run([sys.executable, "-m", "modelyard", *arguments], cwd=root, stdout=subprocess.PIPE, check=True)
    (root / f"{name}.json").write_text(json.dumps({"arguments": arguments, "output": done.stdout.decode()}))


def write_half_a_batch(root):
    """The output stops within its third line, as after a kill. `whole.jsonl` is that of the whole run."""
    (root / "rows.csv").write_text("id,prompt\n" + "".join(f'{n},"{text[:20]}"\n' for n, text in enumerate(CORPUS)))
    files = ["--input", "rows.csv", "--column", "prompt", "--output", "half.jsonl"]
    run(
        root,
        "batch",
        "run",
        GENERATION,
        "-m",
        "sources/llama",
        "--set",
        "max_new_tokens=6",
        "--set",
        "device=cpu",
        *files,
    )
    lines = shutil.copyfile(root / "half.jsonl", root / "whole.jsonl").read_bytes().splitlines(keepends=True)
    (root / "half.jsonl").write_bytes(b"".join(lines[:2]) + lines[2][:30])


def write_plugin(root, checkout):
    """The example plugin, and a folder that it saved."""
    package = checkout / "examples/modelyard-example/modelyard_example"
    shutil.copytree(package, root / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    imports = ["modelyard_example.keywords", "modelyard_example.bigcode"]
    with build_pipeline(KEYWORDS, root / "sources/bert", config={"imports": imports}, device="cpu", top_n=2) as pipe:
        pipe.save_pretrained(root / "saved" / KEYWORDS)
    (root / "keywords.json").write_text(json.dumps({"imports": imports, "model": f"saved/{KEYWORDS}", "device": "cpu"}))
    run(root, "plugin", "run", "keywords.json", "--json", INPUTS[KEYWORDS])


def write_tuning(root):
    results = [
        {"ep": "CUDAExecutionProvider", "validators": {"ORT_VERSION": "1.32.0"}, "results": {"Gemm": {"3x2": 7}}}
    ]
    (root / "tuning").mkdir()
    (root / "tuning/given.json").write_text(json.dumps(results))
    tuning.merge(root / "tuning/merged.json", root / "tuning/given.json")
    tuning.embed(root / "tuning/tuned.onnx", root / "sources/linear/model.onnx", root / "tuning/given.json")


def anonymous(entry):
    return entry.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def main(checkout, target):
    assert Path(modelyard.__file__).is_relative_to(checkout), "PYTHONPATH must name the checkout"
    with tempfile.TemporaryDirectory() as scratch:
        (root := Path(scratch, "stored").resolve()).mkdir()
        os.environ |= {"MODELYARD_CACHE": str(root.with_name("cache")), "PYTHONDONTWRITEBYTECODE": "1"}
        sys.dont_write_bytecode = True
        sys.path.insert(0, str(root))
        (root / "released_subclasses.py").write_text(SUBCLASSES.lstrip())
        (root / "sound.wav").write_bytes(wav(sound(seconds=1)))
        save_sources(root / "sources")
        write_cases(root, checkout)
        write_half_a_batch(root)
        write_plugin(root, checkout)
        write_tuning(root)

        replace_in_json_files(root, root, ROOT)
        with tarfile.open(target, "w:xz", preset=8) as archive:
            for path in sorted(filter(Path.is_file, root.rglob("*"))):
                for folder in (root.parent, checkout):
                    assert os.fsencode(folder) not in path.read_bytes(), f"{path} names {folder}"
                archive.add(path, path.relative_to(root), filter=anonymous)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
