"""What people ask of a chat model."""

import re

from benchmarks import data

QUESTIONS = [
    "Why is the sky blue?",
    "Write a short email that asks my landlord to fix the heating.",
    "How do I reverse a list in Python?",
    "What should I see on a weekend in Lisbon?",
    "Explain inflation to a ten-year-old.",
    "Tell me a story about a lighthouse keeper.",
    "How can I sleep better when I work nights?",
    "What is the difference between a virus and a bacterium?",
    "Suggest a dinner that I can cook with rice, eggs and spinach.",
]

_INSTRUCTIONS = [
    "Repeat this text word for word:\n\n{}",
    "Correct the spelling and grammar of this text:\n\n{}",
    "Rewrite this text with correct punctuation, and change nothing else:\n\n{}",
]
_PARAGRAPH_WORDS = range(70, 110)
_STRIDE = 3  # so that they come from several articles


def templated(request: str) -> str:
    """As SmolLM2's chat template writes it, so that every engine gets the same tokens."""
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    return f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n"


def edits() -> list[str]:
    """Requests to quote or to mend paragraphs of WikiText-2, as many as there are questions."""
    chosen = [text for text in paragraphs() if len(text.split()) in _PARAGRAPH_WORDS][::_STRIDE]
    return [_INSTRUCTIONS[number % len(_INSTRUCTIONS)].format(chosen[number]) for number in range(len(QUESTIONS))]


def paragraphs() -> list[str]:
    """Without the spaces and marks that WikiText-2 puts around punctuation."""
    lines = [line.strip() for line in data.wikitext().splitlines() if line.strip(" =") == line.strip() != ""]
    joined = (re.sub(r" @(.)@ ", r"\1", line) for line in lines)
    return [re.sub(r'" (.*?) "', r'"\1"', re.sub(r" (?=[,.;:)!?%]|'s)|(?<=\() ", "", line)) for line in joined]
