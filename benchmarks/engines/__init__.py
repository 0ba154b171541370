"""A module per library, each imported only in its own worker.

Every adapter is built with `model` (a Hugging Face id) and `threads`, and decodes greedily:

- `Generator.generate(prompts, new_tokens)`: a `Completion` for each prompt, in one batch. The prompts are equally
  long, and the end token is never chosen.
- `Generator.logits(token_ids)`: [tokens, vocabulary]. Needed of the reference and of quantised engines.
- `Translator.translate(prompts, max_new_tokens)`: token ids without the end token, one prompt at a time.
- `Encoder.encode(sentences)`: [tokens, hidden] for each sentence.
- `Embedder.embed(sentences)`: [sentences, hidden].
- `Transcriber.transcribe(paths)`: the text of each English recording, one at a time.
- `Transcriber.words(path)`: a `Word` for each word.
- `Transcriber.tokens(path)`: a short clip's token ids, with no timestamps and no second try.

`Graph.repeat(feeds, calls)` is the exception: its `model` is an ONNX file, and it returns the first output.
"""

from typing import NamedTuple

BATCH_SIZE = 32  # for the peers' encoders; modelyard is left to its default


class Completion(NamedTuple):
    prompt_tokens: int
    token_ids: list[int]


class Word(NamedTuple):
    text: str
    start: float
    end: float
