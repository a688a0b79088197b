"""Recurrent models from step to step and from turn to turn: their states, snapshots and guesses."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

import gates
import plancha
import recurrent_models
from conftest import BUILD
from oracle import assert_greedy_tokens
from recurrent_models import Predictor, save, variant
from test_decoders import load
from tiny_models import random_ids

saved = recurrent_models.saved
each_family = pytest.mark.parametrize("case", ["qwen3.5-1", "lfm2"])
PLAIN = {"mtp": False, "prompt_lookup": False}
# Guesses share their noise with the check, so at this heat even a random layer's are often right.
HOT = {"max_new_tokens": 100, "temperature": 4, "top_k": 0, "seed": 1, "eos_token_ids": []}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look_up",
            "parameters": {
                "type": "object",
                "properties": {"city": {"enum": ["Oslo", "Lima"]}},
                "required": ["city"],
                "additionalProperties": False,
            },
        },
    }
]
# Like Qwen3.5's, it keeps reasoning only since the user last spoke.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ tools | tojson if loop.first }}"
    "{% set later = messages[loop.index:] | map(attribute='role') | list %}"
    "{% if message.role == 'assistant' and 'user' not in later %}"
    "<think>\n{{ message.reasoning_content }}\n</think>\n\n{% endif %}{{ message.content }}"
    '{% for call in message.tool_calls %}<tool_call>{"arguments": {{ call.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


def metrics(model):
    return model.info()["metrics"]


@each_family
@pytest.mark.slow_on_vulkan
def test_past_key_values_cut_anywhere_equal_one_pass(saved, device, case):
    folder, oracle = saved(case)
    model, ids, sizes = load(folder, device), random_ids(2, 150), [1, 2, 67, 1, 1, 5, 6, 64, 3]
    past, logits = None, []
    for part in ids.split(sizes, dim=1):
        output = model(part, past_key_values=past)
        past = output.past_key_values
        logits.append(output.logits)
    gates.assert_float32(torch.cat(logits, 1), oracle(input_ids=ids).logits)
    assert metrics(model)["cached_tokens"] == 2 * sum(sum(sizes[:count]) for count in range(len(sizes)))


@each_family
@pytest.mark.slow
def test_batches_and_beams_equal_transformers(saved, case):
    folder, oracle = saved(case)
    model, ids = load(folder, dtype="float32"), random_ids(2, 45)
    for row, tokens in zip(ids, model.generate(ids, max_new_tokens=40, min_new_tokens=40), strict=True):
        assert_greedy_tokens(
            tokens[45:].tolist(), oracle, input_ids=row[None], max_new_tokens=40, min_new_tokens=40
        )
    beams = {"input_ids": ids[:1], "max_new_tokens": 25, "num_beams": 3, "num_return_sequences": 3}
    assert model.generate(**beams).tolist() == oracle.generate(**beams).tolist()


@each_family
@pytest.mark.parametrize("loading", [{}, {"cache_type": "q8"}, {"device": "cpu,cpu"}], ids=str)
def test_drafts_lookups_and_a_small_cache_change_no_reply(saved, case, loading):
    def start(**options):
        return plancha.LLM(saved(case)[0], **{"device": "cpu", "dtype": "float32"} | loading | options)

    if "cache_type" in loading:
        loading = loading | {"dtype": "auto"}
    plain, prompts = start(**PLAIN), ["ab" * count for count in (9, 20, 21)]
    few = {"temperature": 0.5, "logit_bias": dict.fromkeys(plain.tokenizer.encode("ab"), 12)}
    expected = plain.generate(prompts, **HOT | few)
    for guessing in (start(), start(mtp=False), start(draft=str(saved("qwen3.5-3")[0]))):
        assert guessing.generate(prompts, **HOT | few) == expected
        assert 0 < metrics(guessing)["accepted_tokens"] < metrics(guessing)["drafted_tokens"]

    alone = start()
    alone.generate("a", max_new_tokens=1)
    page, state = metrics(alone)["page_bytes"], metrics(alone)["pages_cached"] - 1
    small = start(cache_bytes=page * (4 * state + 5))
    assert small.generate(prompts, **HOT | few) == expected
    assert metrics(small)["preemptions"] > 0


@pytest.mark.slow_on_vulkan
def test_the_prediction_layer_changes_no_reply(tmp_path, device):
    model = variant("qwen3.5-1", max_position_embeddings=2000)
    folder = save(model, tmp_path, Predictor(model))
    schema = {"type": "array", "items": {"enum": ["river", "rain", 7]}, "minItems": 12}
    plain, guessing = (
        plancha.LLM(folder, device=device, dtype="float32", prompt_lookup=False, mtp=mtp)
        for mtp in (False, True)
    )
    for options in (
        {},
        {"temperature": 0, "max_new_tokens": 300},
        {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 1, "no_repeat_ngram_size": 2},
        {"json_schema": schema},
        {"tools": TOOLS, "tool_choice": "required"},
    ):
        before = metrics(guessing)["accepted_tokens"]
        assert guessing.chat("Why?", **HOT | options).tokens == plain.chat("Why?", **HOT | options).tokens
        assert metrics(guessing)["accepted_tokens"] > before or "temperature" in options
    assert metrics(plain)["drafted_tokens"] == 0


def real_template():
    folder = Path(os.environ.get("LLAMA_CPP", BUILD / "llama.cpp"))
    subprocess.run([Path(__file__).parents[2] / "scripts/llama_cpp.sh", folder, "--source-only"], check=True)
    return (folder / "src/models/templates/Qwen3.5-4B.jinja").read_text()


@pytest.fixture(scope="module", params=["similar", pytest.param("real", marks=pytest.mark.slow)])
def chatting(request, tmp_path_factory):
    """A folder with Qwen3.5's markers and its template, or a similar one."""
    model = variant("qwen3.5-1", vocab_size=320, max_position_embeddings=20000)
    folder = save(model, tmp_path_factory.mktemp("chatting"), Predictor(model))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = real_template() if request.param == "real" else TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder, tokenizer


@pytest.mark.parametrize("page", [1, 32], ids=["tokens", "whole_pages"])
def test_no_turn_reads_what_the_template_has_left_unchanged(chatting, page):
    folder, tokenizer = chatting
    llm = plancha.LLM(folder, device="cpu", dtype="float32", whole_pages=page > 1)
    options = {"tools": TOOLS, "max_new_tokens": 12, "temperature": 0}
    system = {"role": "system", "content": " ".join(map(str, range(1030)))}
    messages, before = [system, {"role": "user", "content": "Where?"}], []
    for turn in range(20):
        reply = llm.chat(messages, **options)
        ids = tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True)["input_ids"]
        unchanged = next((i for i, token in enumerate(before) if token != ids[i]), len(before))
        assert reply.prompt_tokens == len(ids)
        # Whole pages end before the generation prompt, which has 12 tokens here.
        assert reply.cached_tokens >= (unchanged if page == 1 else (unchanged - 12) // page * page), turn
        assert turn == 0 or unchanged > 4000
        if turn in (8, 19):
            assert reply.tokens == llm.chat(messages, **options, cache_salt=f"cold {turn}").tokens
        before = ids
        messages.append({"role": "assistant", "content": f"Reply {turn}", "reasoning_content": "Hm. " * 9})
        if turn in (0, 1, 7, 12):
            messages.append({"role": "user", "content": f"And {turn}?"})
        else:
            messages[-1]["tool_calls"] = [
                {
                    "id": f"c{turn}",
                    "type": "function",
                    "function": {"name": "look_up", "arguments": {"city": "Oslo"}},
                }
            ]
            messages.append({"role": "tool", "tool_call_id": f"c{turn}", "content": "Rain. " * turn})

    other = llm.chat([system, {"role": "user", "content": "Who?"}], **options)
    assert other.cached_tokens > 4000
    assert other.prompt_tokens - other.cached_tokens < 30 + page


def test_inspect_gives_the_memory_of_a_state(run, saved, tiny):
    folder = saved("qwen3.5-3")[0]
    # Three layers of six heads: a matrix padded to 32 by 32, and eight rows of its inputs.
    least = 3 * 6 * 4 * (32 * 32 + 8 * 36)
    assert least <= json.loads(run("inspect", folder, "--json").stdout)["state_bytes"] < 1.05 * least
    assert "\nstate " in run("inspect", folder).stdout
    assert "\nstate " not in run("inspect", tiny("llama").folder).stdout


def test_bench_gives_the_cost_of_guessing(run, saved):
    arguments = ["--device", "cpu", "--prompt", 40, "--new", 30, "--repeats", 1, "--json"]
    assert json.loads(run("bench", saved("qwen3.5-1")[0], *arguments).stdout)["guessing_cost"] != 0
