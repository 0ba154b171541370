"""A module per library, each imported only in its own worker.

Every adapter is built with `model` (a Hugging Face id or a folder) and `threads`, and decodes greedily:

- `Generator.generate(prompts, new_tokens)`: a `Completion` for each prompt, in one batch. The prompts are equally
  long, the end token is never chosen, and nothing is reused from an earlier call.
- `Generator.logits(token_ids)`: [tokens, vocabulary]. Needed of the reference and of quantised engines.
- `Translator.translate(prompts, max_new_tokens)`: token ids without the end token, one prompt at a time.
- `Embedder.embed(sentences)`: [sentences, hidden].
- `Transcriber.transcribe(paths)`: the text of each English recording, one at a time.

`Graph.repeat(feeds, calls)` is the exception: its `model` is an ONNX file, and it returns the first output.
"""

from typing import NamedTuple

BATCH_SIZE = 32  # for the peers' encoders; modelyard is left to its default


class Completion(NamedTuple):
    prompt_tokens: int
    token_ids: list[int]
