"""Runs the examples of the two framework manuals, with a tiny checkpoint in the place of each hub model."""

import re
import shutil
from pathlib import Path

import pytest

from tests.encoder_checkpoints import save_bert
from tests.isolation import run_python

DOCS = Path(__file__).parents[1] / "docs"
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("page", ["configs.md", "extending.md"])
def test_the_examples_run(page, tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, tmp_path / HUB_MODEL)  # a folder wins over an id of the same name
    save_bert(tmp_path / "google-bert/bert-base-uncased", max_position_embeddings=256)
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"), re.M | re.S)
    for language, text in blocks:
        if language == "yaml":
            (tmp_path / text.splitlines()[0].removeprefix("# ")).write_text(text)
    program = "".join(text for language, text in blocks if language == "python")
    assert "assert" in program
    run_python(program, cwd=tmp_path)
