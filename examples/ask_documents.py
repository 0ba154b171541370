"""Answer a question from a folder of documents: embed to find passages, rerank them, and let a chat model answer.

python examples/ask_documents.py docs "How do I resume a run over a file?"
"""

import argparse
import textwrap
from pathlib import Path

import numpy as np

from modelyard import build_pipeline

PASSAGE_CHARACTERS, SHORTLIST, SOURCES = 800, 20, 3


def read_passages(folder: Path) -> list[tuple[Path, str]]:
    """Each paragraph with its file. A long paragraph is split, so that the models read all of it."""
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".txt", ".md") and path.is_file())
    return [
        (path, passage)
        for path in files
        for paragraph in path.read_text(encoding="utf-8-sig", errors="replace").split("\n\n")
        for passage in textwrap.wrap(paragraph, PASSAGE_CHARACTERS)
    ]


def find_sources(question: str, passages: list[tuple[Path, str]]) -> list[tuple[Path, str]]:
    """The embedder is fast enough for every passage. The reranker is more accurate, and reads only the shortlist."""
    embed, rank = build_pipeline("sentence-embedding"), build_pipeline("text-ranking")
    nearness = embed({"source_sentence": question, "sentences_to_compare": [text for _, text in passages]})["scores"]
    shortlist = [passages[place] for place in np.argsort(nearness)[::-1][:SHORTLIST]]
    scores = rank((question, [text for _, text in shortlist]))["scores"]
    return [shortlist[place] for place in np.argsort(scores)[::-1][:SOURCES]]


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a question from a folder of .txt and .md files.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--model", help="The chat model. The default is small, and a larger one answers better.")
    arguments = parser.parse_args()
    if not (passages := read_passages(arguments.folder)):
        parser.error(f"{arguments.folder} has no text in .txt or .md files.")

    sources = find_sources(arguments.question, passages)
    notes = "\n\n".join(text for _, text in reversed(sources))  # the best comes last, next to the question
    prompt = f"{notes}\n\nUse the text above to answer in one sentence: {arguments.question}"
    chat = build_pipeline("text-generation", arguments.model)
    for chunk in chat.stream_generate([{"role": "user", "content": prompt}], max_new_tokens=120):
        print(chunk["delta"], end="", flush=True)
    print("\n\nSources:", *dict.fromkeys(path for path, _ in sources), sep="\n  ")


if __name__ == "__main__":
    main()
