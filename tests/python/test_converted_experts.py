"""Tiny mixtures of experts as llama.cpp's own converter writes them."""

import json

import gguf
import numpy as np
import pytest
import torch

import expert_models
import plancha
import test_converted_decoders
import test_converted_recurrent
from expert_models import CASES, PREDICTING, variant
from recurrent_models import save
from test_converted_decoders import convert, settings
from test_decoders import assert_same_logits
from test_prediction import assert_same_guesses
from test_quantised_experts import folder_of_experts_apart, formats, load, mxfp4_folder
from tiny_models import byte_tokenizer

pytestmark = pytest.mark.slow
source, saved = test_converted_decoders.source, expert_models.saved

MERGED = {
    "ffn_gate_up_exps": (1, "ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv_gate": (0, "attn_qkv", "attn_gate"),
    "ssm_beta_alpha": (0, "ssm_beta", "ssm_alpha"),
}


def assert_same_file(ours, theirs):
    ours, theirs = gguf.GGUFReader(ours), gguf.GGUFReader(theirs)
    tensors = {tensor.name: tensor.data for tensor in ours.tensors}
    for merged, (axis, *parts) in MERGED.items():
        for name in [it.name for it in theirs.tensors if merged in it.name]:
            tensors[name] = np.concatenate([tensors.pop(name.replace(merged, it)) for it in parts], axis)
    assert tensors.keys() == {tensor.name for tensor in theirs.tensors}
    for tensor in theirs.tensors:  # two libraries' exponentials may round apart
        slack = 2e-7 * tensor.name.endswith("ssm_a")
        np.testing.assert_allclose(
            tensors[tensor.name].squeeze(), tensor.data.squeeze(), slack, err_msg=tensor.name
        )
    stated = settings(ours)
    for name, value in settings(theirs).items():
        np.testing.assert_array_equal(stated[name], value, name)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        *((case, []) for case in CASES),
        ("qwen3.5-moe", ["--fuse-gate-up-exps"]),
    ],
    ids=str,
)
def test_a_converted_file_equals_its_source_and_our_export(run, saved, source, tmp_path, case, options):
    folder, oracle = saved(case)
    path = convert(source, folder, oracle, tmp_path / "theirs.gguf", *options)
    assert_same_logits(path, oracle, length=40)
    if case in PREDICTING:
        assert_same_guesses(path, oracle)
    run("export", folder, tmp_path / "ours.gguf", "--dtype", "float32")
    assert_same_file(tmp_path / "ours.gguf", path)


def test_mxfp4_has_another_order_of_nibbles(run, source, tmp_path):
    folder, oracle = mxfp4_folder(tmp_path)
    path = convert(source, folder, oracle, tmp_path / "theirs.gguf")
    assert_same_logits(path, oracle, length=21)
    run("export", folder, tmp_path / "ours.gguf")
    assert_same_file(tmp_path / "ours.gguf", path)


def test_nvfp4_has_a_scale_for_each_expert(source, tmp_path):
    folder, oracle = folder_of_experts_apart(tmp_path, "modelopt-nvfp4")
    path = convert(source, folder, oracle, tmp_path / "theirs.gguf")
    assert_same_logits(path, oracle, length=21)
    assert formats(load(path))["FP4"] == formats(load(folder))["FP4"]


THOUGHT, ANSWER, CALL = "I need the weather.", "It is sunny.", "commentary to=functions.weather "
ARGUMENTS = '{"city":"Paris"}'
# What may follow each token, likeliest first. A penalty on what was said makes a second message differ.
HARMONY = {
    "assistant": ["<|channel|>"],
    "<|channel|>": ["analysis", "final", CALL],
    "analysis": ["<|message|>"],
    "final": ["<|message|>"],
    CALL: ["<|constrain|>"],
    "<|constrain|>": ["json"],
    "json": ["<|message|>"],
    "<|message|>": [THOUGHT, ANSWER, ARGUMENTS],
    THOUGHT: ["<|end|>"],
    "<|end|>": ["<|start|>"],
    "<|start|>": ["assistant"],
    ANSWER: ["<|return|>"],
    ARGUMENTS: ["<|call|>"],
}


def test_gpt_oss_reasons_calls_and_answers_in_harmony(source, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(
        [it for it in (*HARMONY, "<|return|>", "<|call|>") if it[0] == "<"], special_tokens=True
    )
    tokenizer.add_tokens([it for it in HARMONY if it[0] != "<"])
    tokenizer.chat_template = (source / "models/templates/openai-gpt-oss-120b.jinja").read_text()
    ids = tokenizer.convert_tokens_to_ids
    model = variant("gpt-oss", vocab_size=len(tokenizer), max_position_embeddings=4096, rms_norm_eps=1e-9)
    for name, weight in model.named_parameters():
        weight.fill_(float("norm" in name))
    for state, (token, following) in enumerate(HARMONY.items()):
        model.model.embed_tokens.weight[ids(token), state] = 1
        model.lm_head.weight[ids(following), state] = (30 - torch.arange(len(following))) / 60**0.5
    folder = save(model, tmp_path / "folder")
    tokenizer.save_pretrained(folder)
    script = test_converted_recurrent.CONVERT.format("gpt-4o")
    llm = plancha.LLM(convert(source, folder, model, tmp_path / "model.gguf", script=script), device="cpu")

    history = [{"role": "user", "content": "Weather?"}]
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [
        {"type": "function", "function": {"name": "weather", "description": "Now", "parameters": schema}}
    ]
    options = {"tools": tools, "frequency_penalty": 2.0, "max_new_tokens": 30}
    reply = llm.chat(history, logit_bias=dict.fromkeys(ids([CALL, ARGUMENTS]), 1.5), **options)
    [call] = reply.tool_calls
    assert (reply.reasoning, str(reply), reply.finish_reason) == (THOUGHT, "", "tool_calls")
    assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Paris"})

    calls = [{"type": "function", "function": {"name": "weather", "arguments": {"city": "Paris"}}}]
    history += [
        {"role": "assistant", "thinking": THOUGHT, "tool_calls": calls},
        {"role": "tool", "content": "Sun"},
    ]
    reply = llm.chat(history, **options)
    assert (reply.reasoning, str(reply), reply.finish_reason) == (THOUGHT, ANSWER, "stop")
    prompt = tokenizer.apply_chat_template(history, tools, add_generation_prompt=True)
    assert reply.prompt_tokens == len(prompt["input_ids"])
