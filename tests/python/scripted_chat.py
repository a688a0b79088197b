"""A Llama whose next token depends on the last alone, so that its template can cue whole replies."""

import json

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ANSWER, THOUGHT = "It is sunny in Paris.", "I need the weather."
ARGUMENTS = {"city": "Paris", "days": 3.141592653589793}  # more digits than a float has
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "number", "maximum": 10.123456789012}},
    "required": ["city"],
}
# Each piece is one token, and may occur once.
SCRIPTS = {
    "answer": ["It is", " sunny", " in Paris."],
    "call": [
        "Let me look.",
        '\n<tool_call>\n{"name": "weather", "arguments": {"city":',
        ' "Paris", "days": 3.14159',
        '2653589793}}\n</tool_call>\n<tool_call>\n{"name": "clock",',
        ' "arguments": {}}\n</tool_call>',
    ],
    "thought answer": ["<think>\nI need the", " weather.\n</think>\n\nIt is sun", "ny in Paris."],
    "thought call": ["<think>\nI need", " the weather.\n</think>\n\n", "Let me look."],
    "ponder": ["<think>\nWell,", " hmm,", " hmm,"],
    "note": ['<tool_call>\n{"name": "desk__note", "arguments": {"input": "a\\n', 'b"}}\n</tool_call>'],
    "<|fim_middle|>": ["return", " 1", "<|endoftext|>", "past the end"],
    None: ["Very", " well."],
}
TEMPLATE = """
{%- if show_from is defined %}{% set seen = {'messages': messages, 'tools': tools} | tojson %}
{{ raise_exception('«' ~ seen[show_from:show_from + 400] ~ '»') }}{% endif %}
{%- if tools %}<s>system
{{ tools | tojson }}
Call with <tool_call>
{"name": NAME, "arguments": OBJECT}
</tool_call></s>{% endif %}
{%- for message in messages %}<s>{{ message.role }}
{% if message.reasoning_content %}<think>
{{ message.reasoning_content }}
</think>

{% endif %}{{ message.content }}
{%- for call in message.tool_calls %}{{ '\\n' }}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}</s>
{%- endfor %}
{%- if add_generation_prompt %}<s>assistant
{% set last = messages[-1] %}
{%- if last.content in ['ponder', 'note'] %}({{ last.content }})
{%- else %}({{ 'thought ' if enable_thinking }}{{ 'call' if tools and last.role != 'tool' else 'answer' }})
{%- endif %}{% endif %}"""
SPECIAL = ["<s>", "</s>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|endoftext|>"]


def successors():
    following = {}
    for name, pieces in SCRIPTS.items():
        cue = name if name in (None, *SPECIAL) else f"({name})"
        for piece, after in zip([cue, *pieces], [*pieces, "</s>"], strict=True):
            following.setdefault(piece, after)
    return following


def make(folder):
    following = successors()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([piece for piece in following if piece not in (None, *SPECIAL)])
    size, width, states = tokenizer.get_vocab_size(), 64, list(following)

    embeddings, head = np.zeros((2, size, width), np.float32)
    for token, id in tokenizer.get_vocab().items():
        embeddings[id, states.index(token if token in following else None)] = 1
    for state, after in enumerate(following.values()):
        head[tokenizer.token_to_id(after), state] = 10
    tensors = {"model.embed_tokens.weight": embeddings, "lm_head.weight": head}
    for name in "norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm":
        tensors[f"model.{name}.weight"] = np.ones(width, np.float32)
    for name in *(f"self_attn.{it}" for it in "qkvo"), "mlp.gate", "mlp.up", "mlp.down":
        tensors[f"model.layers.0.{name}_proj.weight"] = np.zeros((width, width), np.float32)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": size}
    config |= {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 1, "max_position_embeddings": 1 << 18, "tie_word_embeddings": False}
    config |= {"bos_token_id": tokenizer.token_to_id("<s>"), "eos_token_id": tokenizer.token_to_id("</s>")}

    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
