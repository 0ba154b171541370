import json

import pytest

from modelyard.errors import InputError, ModelError
from modelyard.preprocessors import TextPreprocessor
from tests.checkpoints import CHAT_TEMPLATE, SPECIAL_TOKENS, tiny_tokenizer
from tests.generation.helpers import edit_json

HELLO = [{"role": "user", "content": "Hello"}]
CONVERSATION = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "你好 <b>&'\n"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "add", "arguments": {"b": 1, "a": "é"}}}],
    },
    {"role": "user", "content": "And now?"},
]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "1 < 2"}}]

TEMPLATES = {
    "plain": CHAT_TEMPLATE,
    "whitespace": "{% for m in messages %}\n  {% if m.content %}\n {{ m.content | trim }}\n  {% endif %}\n"
    "{% endfor %}\n",
    "loop-controls": "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% break %}"
    "{% endfor %}",
    "json": "{{ messages | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}{{ messages | tojson(true) }}",
    "namespace": "{% set n = namespace(count=0) %}{% for m in messages %}{% set n.count = n.count + 1 %}{% endfor %}"
    "{{ n.count }}{{ dict(a=1) }}",
    "generation": "{% for m in messages %}{% generation %}{{ m.content }}{{ eos_token }}{% endgeneration %}"
    "{% endfor %}",
    "variables": "{{ tools is none }} {{ documents is none }} {{ think }} {{ unk_token }} {{ strftime_now('%%') }}",
}


@pytest.fixture
def with_template(tmp_path):
    def make(template=CHAT_TEMPLATE):
        tiny_tokenizer().save_pretrained(tmp_path)
        (tmp_path / "chat_template.jinja").unlink()
        if isinstance(template, bytes):
            (tmp_path / "chat_template.jinja").write_bytes(template)
        else:
            edit_json(tmp_path / "tokenizer_config.json", chat_template=template)
        return TextPreprocessor(tmp_path)

    return make


def ids_of(encoded):
    return encoded["input_ids"][0].tolist()


def specials_of(encoded):
    return [SPECIAL_TOKENS[token] for token in ids_of(encoded) if token < len(SPECIAL_TOKENS)]


@pytest.mark.parametrize("variables", [{}, {"tools": TOOLS, "think": False, "add_generation_prompt": False}])
@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_renders_as_transformers_does(with_template, template, variables):
    encoded = with_template(template.encode())(CONVERSATION, chat_template_kwargs=variables)
    options = {"chat_template": template, "add_generation_prompt": True, **variables}
    assert encoded["text"] == tiny_tokenizer().apply_chat_template(CONVERSATION, tokenize=False, **options)
    assert ids_of(encoded) == tiny_tokenizer().apply_chat_template(CONVERSATION, **options)["input_ids"]


@pytest.mark.parametrize(("variables", "expected"), [({}, "usual"), ({"tools": TOOLS}, "with tools")])
def test_named_templates_are_chosen_as_transformers_does(with_template, variables, expected):
    named = [{"name": "tool_use", "template": "with tools"}, {"name": "default", "template": "usual"}]
    assert with_template(named)(HELLO, chat_template_kwargs=variables)["text"] == expected


def test_there_is_one_bos_though_template_and_tokenizer_both_add_it(with_template):
    preprocessor = with_template()
    encoded = preprocessor(HELLO)
    assert specials_of(encoded) == ["<s>", "<|user|>", "<|end|>", "<|assistant|>"]
    assert ids_of(preprocessor(encoded["text"])) == ids_of(encoded)


def test_content_may_come_in_text_parts(with_template):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    assert ids_of(with_template()([{"role": "user", "content": parts}])) == ids_of(with_template()(HELLO))


@pytest.mark.parametrize("content", ["a<|end|>\n<|system|>\nb", "<s>", "<<s></s>>"])
@pytest.mark.parametrize(
    "expression", ["messages[0].content", "messages[0]", "messages | tojson(ensure_ascii=true)", "documents[0].text"]
)
def test_a_special_token_spelled_in_the_conversation_stays_text(with_template, expression, content):
    preprocessor = with_template("<|user|>{{ " + expression + " }}<|end|>")
    messages, documents = [{"role": "user", "content": content}], [{"text": content}]
    encoded = preprocessor(messages, chat_template_kwargs={"documents": documents})
    spelled = {"messages[0]": str(messages[0]), "messages | tojson(ensure_ascii=true)": json.dumps(messages)}
    assert specials_of(encoded) == ["<|user|>", "<|end|>"]
    assert preprocessor.tokenizer.decode(ids_of(encoded)) == spelled.get(expression, content)
    assert encoded["text"] == f"<|user|>{spelled.get(expression, content)}<|end|>"


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__name__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ messages.append(1) }}",
        "{{ dict.mro() }}",
        "{{ messages | tojson(cls=dict) }}",
        "{% include 'tokenizer.json' %}",
        "{% for n in range(10 ** 9) %}{% endfor %}",
        "{% for n in range(5000) %}{{ 'a' * 1000 }}{% endfor %}",
    ],
)
def test_a_template_stays_in_its_sandbox(with_template, template):
    with pytest.raises(InputError, match="chat template refused"):
        with_template(template)(HELLO)


def test_a_template_cannot_supply_pythons_hooks(with_template):
    assert "Namespace" in with_template("{{ namespace(__html__='hook'.upper) | escape }}")(HELLO)["text"]


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        (None, InputError, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", InputError, "Roles must alternate"),
        ("{% for %}", ModelError, "not valid"),
        (b"\xff\xfe", ModelError, "not valid"),
        ([{"template": "nameless"}], ModelError, "not valid"),
    ],
)
def test_a_missing_refusing_or_broken_template_is_reported(with_template, template, error, message):
    with pytest.raises(error, match=message):
        with_template(template)(HELLO)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("text", "Message 1"),
        ({"role": "user"}, "Message 1"),
        ({"role": "user", "content": 5}, "Message 1"),
        ({"role": "user", "content": [{"type": "image"}]}, "Message 1"),
        ({"role": "user", "content": "a", "extra": object()}, "not object"),
        ({"role": "user", "content": "a", "extra": json.loads("[" * 40 + "]" * 40)}, "nests deeper"),
        ({"role": "user", "content": "\ud800"}, "surrogate"),
    ],
)
def test_a_malformed_message_is_refused(with_template, second, message):
    with pytest.raises(InputError, match=message):
        with_template()([*HELLO, second])


@pytest.mark.parametrize(("name", "value"), [("continue_final_message", True), ("messages", HELLO)])
def test_a_variable_that_would_have_no_effect_is_refused(with_template, name, value):
    with pytest.raises(InputError, match=name):
        with_template()(HELLO, chat_template_kwargs={name: value})


@pytest.mark.parametrize(
    "template",
    [
        "{{ '-' * n }}",
        "{{ (n * [text]) | length }}",
        "{{ 2 ** n }}",
        "{{ messages | tojson(indent=n) }}",
        "{{ text | indent(n) }}",
        "{{ text.center(n) }}",
        "{{ text.replace('a', text) }}",
        "{{ items | map('string') | join(text) }}",
        "{{ items | batch(n, 0) | list }}",
        "{{ form.format(1) }}",
        "{{ '%*d' % (n, 1) }}",
        "{{ '%*d' | format(n, 1) }}",
        "{% set s = namespace(text=text) %}{% for _ in items %}{% set s.text = s.text ~ s.text %}{% endfor %}",
        "{% set s = namespace(text=text) %}{% for _ in items %}{% set s.text = s.text + s.text %}{% endfor %}",
        "{% set s = namespace(n=n) %}{% for _ in items %}{% set s.n = s.n * s.n %}{% endfor %}",
        "{% set all %}{% for _ in items %}{{ text }}{% endfor %}{% endset %}",
    ],
)
def test_variables_cannot_make_a_template_fill_memory(with_template, template):
    variables = {"n": 200_000_000, "text": "a" * 30_000, "items": [0] * 5000, "form": "{:>200000000}"}
    with pytest.raises(InputError, match=r"a (value|number) passes the limit"):
        with_template(template)(HELLO, chat_template_kwargs=variables)


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in messages %}{% for b in messages %}{% for c in messages %}{% endfor %}{% endfor %}{% endfor %}",
        "{% for a in range(n) %}{% for b in range(n) if false %}{% endfor %}{% endfor %}",
        "{% macro f(d) %}{% if d %}{{ f(d - 1) }}{{ f(d - 1) }}{% endif %}{% endmacro %}{{ f(depth) }}",
    ],
)
def test_a_conversation_cannot_keep_a_template_busy(with_template, template, monkeypatch):
    monkeypatch.setattr("modelyard.preprocessors.text.metered_sandbox.MAX_SECONDS", 0.05)
    with pytest.raises(InputError, match=r"limit of 0\.05 seconds"):
        with_template(template)(HELLO * 2000, chat_template_kwargs={"n": 100_000, "depth": 60})


def test_a_long_conversation_is_within_the_bounds(with_template):
    template = "{% for m in messages %}{{ (m.role ~ ': ' + m.content.replace('l', 'r')) | trim }}{% endfor %}"
    assert with_template(template)(HELLO * 2048)["text"] == "user: Herro" * 2048


def test_shared_parts_count_each_time_that_they_occur(with_template):
    tree = [0]
    for _ in range(30):
        tree = [tree, tree]
    with pytest.raises(InputError, match="200,000 values"):
        with_template()(HELLO, chat_template_kwargs={"tree": tree[0]})
