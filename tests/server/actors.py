"""A tiny chat model that says what a test wants, as far as the request's grammar lets it."""

from tests.checkpoints import save_causal, tiny_tokenizer
from tests.server.harness import named

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "The weather in a city", "parameters": CITY}
OSLO, ROME = '{"city": "Oslo"}', '{"city": "Rome"}'

_TEMPLATE = """\
{% for m in messages %}{{ m.role }}: {% if m.reasoning_content %}({{ m.reasoning_content }}) {% endif %}{{ m.content }}
{% endfor %}assistant:{{ '<think></think>' if enable_thinking is false }}"""
_END = 2


def call(arguments, name="weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def thinking(thoughts):
    return f"<think>\n{thoughts}\n</think>\n\n"


class Actor:
    """It wants its `lines` in turn, and the last one from then on. `prompts` are those that it was given."""

    def __init__(self, folder, name="actor", template=_TEMPLATE):
        save_causal(folder, max_position_embeddings=4096)
        tokenizer = tiny_tokenizer.__wrapped__()
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)
        self.pipe = named(name, "text-generation", folder, max_new_tokens=400)
        self._spellings = list(map(self.pipe.tokenizer.spell, range(self.pipe.model.vocabulary_size)))
        self._request, self.pipe._request = self.pipe._request, self._wanting
        self.says("")

    def says(self, *lines):
        self._lines, self.prompts = lines, []

    def _wanting(self, prompt, options):
        text = self._lines[min(len(self.prompts), len(self._lines) - 1)]
        self.prompts.append(self.pipe.tokenizer.decode(prompt.tokens))

        def prefer(tokens, scores):
            rest = text.removeprefix("".join(self._spellings[id] for id in tokens[len(prompt.tokens) :]))
            scores += [1000 + 50 * len(each) if each and rest.startswith(each) else 0 for each in self._spellings]
            scores[_END] += 500

        request = self._request(prompt, options)
        request.search.rules.append(prefer)
        return request
