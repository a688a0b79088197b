"""Chat templates against jinja2, as transformers configures it."""

import json

import pytest
from tokenizers import Tokenizer, models
from transformers.utils.chat_template_utils import render_jinja_template

import plancha
from template_cases import ERRORS, EXPRESSIONS, STATEMENTS, VARIABLES

HELLO = [{"role": "user", "content": "Hi {{ 1 }} {% x"}]
TOOLS = [
    {
        "type": "function",
        "function": {"name": "météo", "parameters": {"type": "object", "z": 1.0, "a": "<b>"}},
    }
]
HISTORY = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "<think>\nold\n</think>\n\nOne."},
    {"role": "user", "content": "Rain?"},
    {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Ask.",
        "tool_calls": [{"function": {"name": "météo", "arguments": {"city": "Köln", "days": [1, 2]}}}],
    },
    {"role": "tool", "content": '{"rain": true}'},
]
# Reasoning is kept only after the last question, as in Qwen3's template.
THINKING = """
{%- set seen = namespace(question=0) %}
{%- for turn in messages if turn.role != 'tool' %}
    {%- if turn.role == 'user' %}{% set seen.question = loop.index %}{% endif %}
{%- endfor %}
{{- bos_token }}
{% if tools %}
{{ tools | map('tojson') | join('\\n') }}
{% endif %}
{% for turn in messages %}
    {% set thought = turn.reasoning_content | default(turn.content.partition('</think>')[0]) %}
<{{ turn.role }}>
    {% if turn.role == 'assistant' and loop.index > seen.question %}
<think>{{ thought.strip('\\n') }}</think>
    {% endif %}
{{ turn.content.split('</think>')[-1] | trim }}
    {% for call in turn.tool_calls %}
<tool_call>{{ call.function | tojson }}</tool_call>
    {% endfor %}
{% endfor %}
{{- '<assistant>' ~ ('<think></think>' if enable_thinking is false) if add_generation_prompt }}
"""


@pytest.fixture
def load(tmp_path):
    """load(source, **tokenizer_config): a tokenizer whose chat_template.jinja is `source`."""

    def with_template(source, **config):
        Tokenizer(models.BPE({"<s>": 0, "a": 1}, [])).save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "config.json").write_text('{"model_type": "llama"}')
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", **config}))
        if source is not None:
            (tmp_path / "chat_template.jinja").write_bytes(source.encode())
        return plancha.Tokenizer(tmp_path)

    return with_template


def oracle(source, messages, **options):
    return render_jinja_template([messages], chat_template=source, bos_token="<s>", **options)[0][0]


@pytest.mark.parametrize(
    "source", ["{{ " + it + " }}" for it in EXPRESSIONS] + STATEMENTS, ids=lambda it: it[:40]
)
def test_constructs(load, source):
    assert load(source).apply_chat_template(HELLO, **VARIABLES) == oracle(source, HELLO, **VARIABLES)


@pytest.mark.parametrize(("source", "cause"), ERRORS)
def test_errors(load, source, cause):
    with pytest.raises(Exception):  # noqa: B017
        oracle(source, HELLO, **VARIABLES)
    with pytest.raises(Exception, match=f"chat template.*{cause}"):
        load(source).apply_chat_template(HELLO, **VARIABLES)


@pytest.mark.parametrize(
    "options", [{}, {"enable_thinking": False}, {"enable_thinking": True, "tools": TOOLS}]
)
@pytest.mark.parametrize("messages", [HELLO, HISTORY])
def test_thinking_and_calls_in_the_history(load, messages, options):
    ours = load(THINKING).apply_chat_template(messages, add_generation_prompt=True, **options)
    assert ours == oracle(THINKING, messages, add_generation_prompt=True, **options)


@pytest.mark.parametrize("name", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_has_the_names_that_templates_look_for(load, name):
    messages, source = [{"role": "assistant", name: "Hm.", "content": "Yes."}], "{{ messages | tojson }}"
    with_null = [messages[0] | {"tool_calls": None}]
    assert load(source).apply_chat_template(with_null) == oracle(source, messages)


def test_the_right_template_is_chosen(load):
    with pytest.raises(Exception, match="no chat template"):
        load(None).apply_chat_template(HELLO)
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    assert load(None, chat_template=named).apply_chat_template(HELLO) == "plain"
    assert load(None, chat_template=named).apply_chat_template(HELLO, tools=TOOLS) == "tools"
    assert load("file", chat_template="config").apply_chat_template(HELLO) == "file"
