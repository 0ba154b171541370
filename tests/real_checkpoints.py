"""The published checkpoint on which each architecture is compared with transformers, and the docs' table of them.

`python -m tests.real_checkpoints` writes that table.
"""

import re
from collections import defaultdict
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
REAL = {
    "bart": "facebook/bart-large-mnli",
    "bert": "sentence-transformers/all-MiniLM-L6-v2",
    "deberta-v2": "cross-encoder/nli-deberta-v3-xsmall",
    "dinov2": "facebook/dinov2-small",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "gpt2": "openai-community/gpt2",
    "gpt_neox": "EleutherAI/pythia-160m",
    "llama": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "modernbert": "answerdotai/ModernBERT-base",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "resnet": "microsoft/resnet-50",
    "roberta": "deepset/roberta-base-squad2",
    "t5": "google-t5/t5-small",
    "vit": "google/vit-base-patch16-224",
    "wav2vec2": "facebook/wav2vec2-base-960h",
    "whisper": "openai/whisper-tiny",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
}


def architectures():
    """The tasks of each built-in model type that has a graph."""
    from modelyard.registry import MODELS, PIPELINES
    from modelyard.registry.tasks import task_named

    tasks = defaultdict(list)
    for task in sorted(PIPELINES.modules):
        if getattr(task_named(task).pipeline, "__module__", "").startswith("modelyard."):
            for name, cls in MODELS.modules.get(task_named(task).model_task, {}).items():
                if cls.__module__.startswith("modelyard.") and cls.backend_kind == "graphs":
                    tasks[name.lower()].append(task)  # ModelScope spells some in capitals
    return {name: list(dict.fromkeys(tasks[name])) for name in sorted(tasks)}


def current_page():
    rows = ["| `model_type` | Tasks | Checked on real weights |", "|---|---|---|"]
    for name, tasks in architectures().items():
        rows.append(f"| `{name}` | {', '.join(tasks)} | {REAL.get(name, 'No')} |")
    table = "\n".join(["", *rows, ""])
    page, count = re.subn(
        r"(?s)(?<=<!-- architectures -->).*(?=<!-- /architectures -->)", table, PAGE.read_text("utf-8")
    )
    assert count == 1
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
