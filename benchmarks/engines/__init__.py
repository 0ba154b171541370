"""A module per library, each imported only in its own worker.

Every adapter is built with `model` (a Hugging Face id or a folder) and `threads`, and decodes greedily by default:

- `Generator.generate(prompts, new_tokens)`: a `Completion` for each prompt, in one batch. The prompts are equally
  long, the end token is never chosen, and nothing is reused from an earlier call.
- `Generator.logits(token_ids)`: [tokens, vocabulary]. Needed of the reference and of quantised engines.
- `Translator.translate(prompts, max_new_tokens)`: token ids without the end token, one prompt at a time.
- `Embedder.embed(sentences)`: [sentences, hidden].
- `Transcriber.transcribe(paths)`: the text of each English recording, one at a time.
- `Summariser.summarise(text, beams, new_tokens)`: token ids, by beam search. `new_tokens` is exact, and counts the
  start and end tokens, which an engine may leave out of its reply.
- `predict(inputs)`, in bulk, and `predict_each(inputs)`, with a call for each input. A peer's `predict` also takes a
  batch size. For each input, a `Classifier` gives the best label, a `Tagger` a list of `Entity`, a `Ranker` the scores
  of a `Query`'s texts, and an `ImageClassifier` a file's five best labels, each with its score.

`Graph.repeat(feeds, calls)` is the exception: its `model` is an ONNX file, and it returns the first output.
"""

from typing import NamedTuple

BATCH_SIZE = 32  # for the peers' encoders; modelyard is left to its default
AGGREGATION = "first"  # of a word's pieces into entities


class Completion(NamedTuple):
    prompt_tokens: int
    token_ids: list[int]


class Final(NamedTuple):
    """Text of a live stream, and the seconds from its start at which that was final."""

    text: str
    time: float
    peak_megabytes: float = 0


class Entity(NamedTuple):
    type: str
    start: int
    end: int


class Query(NamedTuple):
    text: str
    candidates: list[str]


def pairs_of(queries: list[Query]) -> list[tuple[str, str]]:
    return [(query.text, candidate) for query in queries for candidate in query.candidates]


def by_query(queries: list[Query], scores: list[float]) -> list[list[float]]:
    """The scores of `pairs_of(queries)`, in a list for each query."""
    rest = iter(scores)
    return [[next(rest) for _ in query.candidates] for query in queries]
