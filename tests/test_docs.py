"""The ready configs, and the examples that use real models, run as they are written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from modelyard import Tasks, build_pipeline
from modelyard.pipelines import Options
from modelyard.registry import PIPELINES

ROOT = Path(__file__).parents[1]
TASKS = [name for key, name in vars(Tasks).items() if not key.startswith("_")]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.real
@pytest.mark.parametrize(
    ("task", "text", "expected"),
    [
        ("text-generation", "The capital of France is", "Paris"),
        ("text2text-generation", "The house is wonderful.", "Das Haus ist wunderbar."),
        ("feature-extraction", "The house is wonderful.", (6, 512)),
        ("sentence-embedding", "The house is wonderful.", (384,)),
    ],
)
def test_the_ready_config_runs(task, text, expected):
    [path] = (ROOT / "configs").glob(f"{task}.*")
    with build_pipeline(config=path) as pipe:
        result = pipe(text)
    assert expected in result["text"] if isinstance(expected, str) else result["text_embedding"].shape == expected


@pytest.mark.real
def test_the_example_answers_from_the_right_document(tmp_path):
    (tmp_path / "ferry.md").write_text("The ferry is blue.\n\nThe ferry leaves from the harbour of Oban every morning.")
    (tmp_path / "rice.txt").write_text("\n\n".join(f"Rice boils for {count} minutes." for count in range(30)))
    command = [sys.executable, ROOT / "examples" / "ask_documents.py", tmp_path, "Where does the ferry leave from?"]
    answer, sources = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split("Sources:")
    assert "Oban" in answer
    assert sources.split()[0] == str(tmp_path / "ferry.md")


def test_every_task_has_a_config():
    assert {path.stem for path in (ROOT / "configs").iterdir()} == {*TASKS, "text-generation-drafts"}


@pytest.mark.real
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/quickstart.md",
        "docs/tasks.md",
        "docs/speed.md",
        "docs/structured.md",
        pytest.param("docs/text-tasks.md", marks=pytest.mark.large),
    ],
)
def test_the_examples_run(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)
    assert blocks
    exec("".join(blocks), {})


@pytest.mark.parametrize("task", TASKS)
def test_every_option_is_documented(task):
    page = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    options = PIPELINES.get(task, task).Options
    assert issubclass(options, Options)
    assert [name for name in options.model_fields if f"`{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
