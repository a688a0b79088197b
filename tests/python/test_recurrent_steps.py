"""Qwen3.5 and LFM2 over several steps, where a state must carry what came before."""

import pytest
import torch

import gates
import recurrent_models
from oracle import cast
from recurrent_models import save, variant
from test_decoders import assert_several_turns, load
from tiny_models import random_ids

saved = recurrent_models.saved
each_shape = pytest.mark.parametrize("case", ["qwen3.5-1", "qwen3.5-2", "qwen3.5-3", "lfm2"])
each_family = pytest.mark.parametrize("case", ["qwen3.5-2", "lfm2"])


def in_chunks(model, ids, sizes):
    past, logits = None, []
    for part in ids.split(sizes, dim=1):
        output = model(part, past_key_values=past)
        past = output.past_key_values
        logits.append(output.logits)
    return torch.cat(logits, 1)


@each_shape
@pytest.mark.slow_on_vulkan
def test_a_prompt_cut_at_each_place_equals_one_pass(saved, device, case):
    folder, oracle = saved(case)
    model, ids = load(folder, device), random_ids(2, 37)
    expected = oracle(input_ids=ids).logits
    for cut in range(1, 37):
        gates.assert_float32(in_chunks(model, ids, [cut, 37 - cut]), expected)


@each_shape
@pytest.mark.slow_on_vulkan
def test_several_turns(saved, device, case):
    assert_several_turns(*saved(case), device)


@each_family
@pytest.mark.slow_on_vulkan
def test_16_bit_checkpoints(saved, device, tmp_path, case):
    narrow, ids = cast(saved(case)[1], torch.bfloat16), random_ids(2, 100)
    ours = in_chunks(load(save(narrow, tmp_path), device), ids, [90] + [1] * 10)
    gates.assert_like_bfloat16(
        ours, cast(narrow, torch.float32)(input_ids=ids).logits, narrow(input_ids=ids).logits
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen3.5-3", "lfm2"])
def test_8000_tokens_do_not_drift(device, tmp_path, case):
    oracle, ids = variant(case, max_position_embeddings=8192), random_ids(1, 8000)
    oracle.set_attn_implementation("sdpa")
    ours = in_chunks(load(save(oracle, tmp_path), device), ids, [5000] + [1] * 500 + [2400] + [1] * 100)
    for pair in zip(ours.split(100, 1), oracle(input_ids=ids).logits.split(100, 1), strict=True):
        gates.assert_float32(*pair)
