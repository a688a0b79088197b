"""A random model that must call a tool takes a random walk through its family's syntax.

Each walk that ends must be read back as one call, whose arguments validate.
"""

import json
import shutil

import jsonschema
import pytest

import plancha

TURNS = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
# What a family's template is known by, and its special tokens.
FAMILIES = {
    "hermes": ('<tool_call> "arguments" <think>', ["<tool_call>", "</tool_call>", "<think>", "</think>"]),
    "qwen3-coder": ("<tool_call> <function= <parameter=", ["<tool_call>", "</parameter>", "</function>"]),
    "gemma4": ("<|tool_call> <|channel>thought", ["<|tool_call>", '<|"|>', "<channel|>"]),
    "harmony": ("<|channel|> <|message|> <|end|>", ["<|channel|>", "<|message|>", "<|end|>", "<|call|>"]),
    "muse": ("<atem:invoke <|eom|>", ["<|message|>", "<|eom|>", "</atem:parameter>", "</atem:invoke>"]),
    "lfm2": ("List of tools: <|im_start|>", ["<|tool_call_start|>", "<|tool_call_end|>"]),
    "granite": ("<|tool_call|> <|start_of_role|>", ["<|tool_call|>"]),
    "phi4": ("<|tool|> <|/tool|>", ["<|tool_call|>", "<|/tool_call|>"]),
    "functionary3.1": ("<function= <|start_header_id|>", []),
    "functionary3.2": (">>>all", []),
    "llama": ('<|start_header_id|> "parameters": ', ["<|python_tag|>"]),
    "nemo": ("[TOOL_CALLS]", ["[TOOL_CALLS]"]),
    "mistral": ("[TOOL_CALLS] [ARGS]", ["[TOOL_CALLS]", "[ARGS]"]),
}
PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "code": {"type": "string", "pattern": "^[a-c\n<'\"]+$", "minLength": 2, "maxLength": 4},
        "either": {"anyOf": [{"type": "integer", "minimum": 5, "maximum": 9}, {"enum": ["3", None, True]}]},
        "tags": {"type": "array", "items": {"enum": ["a", "b'", 1]}, "uniqueItems": True},
        "odd key": {
            "type": "object",
            "additionalProperties": {"type": "boolean"},
            "propertyNames": {"maxLength": 2},
            "maxProperties": 2,
        },
    },
    "required": ["code", "either"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "act", "parameters": PARAMETERS}}]
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def speaking(tiny, tmp_path_factory):
    """speaking(family): a random model with that family's template and special tokens."""
    import tiny_models

    def load(family, device="cpu", **options):
        marks, special = FAMILIES[family]
        folder = tmp_path_factory.mktemp(family)
        model = tiny("llama", max_position_embeddings=2048, vocab_size=320)
        shutil.copytree(model.folder, folder, dirs_exist_ok=True)
        tokenizer = tiny_models.byte_tokenizer()
        tokenizer.add_tokens(special, special_tokens=True)
        tokenizer.chat_template = "{# tools " + marks + " #}" + TURNS
        tokenizer.save_pretrained(folder)
        return plancha.LLM(folder, device=device, **options), tokenizer

    return load


def closing(tokenizer, family):
    """Without this, few strings would end."""
    bias = dict.fromkeys(tokenizer.convert_tokens_to_ids(FAMILIES[family][1]), 4.0)
    return bias | {tokenizer.convert_tokens_to_ids(sign): 3.0 for sign in "\"']})"}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("walks", [6, pytest.param(100, marks=pytest.mark.slow)])
def test_a_forced_call_validates(speaking, family, walks):
    llm, tokenizer = speaking(family)
    options = {
        "temperature": 1.0,
        "top_k": 0,
        "max_new_tokens": 500,
        "logit_bias": closing(tokenizer, family),
    }
    replies = [
        llm.chat(HELLO, tools=TOOLS, tool_choice="required", seed=seed, **options) for seed in range(walks)
    ]
    finished = [reply for reply in replies if reply.finish_reason != "length"]
    assert len(finished) >= walks / 3
    for reply in finished:
        [call] = reply.tool_calls
        assert (reply.finish_reason, str(reply), call["name"]) == ("tool_calls", "", "act")
        jsonschema.validate(json.loads(call["arguments"]), PARAMETERS)


def test_a_call_that_the_model_chooses_is_held_and_the_rest_is_not(speaking, device):
    """On a GPU, steps are queued ahead until the call begins."""
    llm, tokenizer = speaking("mistral", device, dtype="float32")
    marker, first = tokenizer.convert_tokens_to_ids(["[TOOL_CALLS]", "a"])
    tools = [{"name": "a", "parameters": {"properties": {"n": {"enum": [7]}}, "required": ["n"]}}]
    options = {"temperature": 1.0, "top_k": 0, "seed": 0, "max_new_tokens": 12}

    prose = {"logit_bias": {marker: -100.0}, **options}
    offered = llm.chat(HELLO, tools=tools, **prose)
    assert offered.tokens == llm.chat(HELLO, **prose).tokens

    blanks = dict.fromkeys(tokenizer.encode(" \t\r\n"), -50.0)
    bias = {marker: 50.0, first: 50.0, tokenizer.convert_tokens_to_ids("[ARGS]"): 20.0} | blanks
    options |= {"max_new_tokens": 30, "logit_bias": bias}
    [call] = llm.chat(HELLO, tools=tools, parallel_tool_calls=False, **options).tool_calls
    assert (call["name"], call["arguments"]) == ("a", '{"n":7}')


def test_an_end_of_a_message_does_not_end_the_reply(speaking):
    llm, tokenizer = speaking("harmony")
    for token, count in [("<|end|>", 3), ("<|call|>", 1)]:
        bias = {tokenizer.convert_tokens_to_ids(token): 100.0}
        assert len(llm.chat(HELLO, logit_bias=bias, max_new_tokens=3).tokens) == count


def test_beams_take_tools_but_cannot_force_one(speaking):
    llm, _ = speaking("hermes")
    assert llm.chat(HELLO, tools=TOOLS, num_beams=2, max_new_tokens=3).tokens
    with pytest.raises(NotImplementedError, match="beam search"):
        llm.chat(HELLO, tools=TOOLS, tool_choice="required", num_beams=2)
