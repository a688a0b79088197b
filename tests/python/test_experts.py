"""The families with experts against transformers."""

import copy
import json

import pytest
import torch
import transformers

import expert_models
import gates
import plancha
from expert_models import CASES, PREDICTING, resized, routers, variant
from optimum.grilly.utils import load_weights
from oracle import cast, edited
from recurrent_models import save
from test_decoders import (
    assert_like_bfloat16,
    assert_same_logits,
    assert_same_states,
    assert_several_turns,
    load,
)
from test_prediction import assert_same_guesses
from tiny_models import random_ids

saved = expert_models.saved
each_case = pytest.mark.parametrize("case", CASES)
two_cases_or_slowly_each = pytest.mark.parametrize(
    "case",
    [it if it in ("qwen3-next", "gpt-oss") else pytest.param(it, marks=pytest.mark.slow) for it in CASES],
)


@each_case
@pytest.mark.slow_on_vulkan(["qwen2-moe"])
def test_logits_and_hidden_states(saved, device, case):
    folder, oracle = saved(case)
    model, ids = load(folder, device), random_ids(2, 75)
    ours, theirs = model(ids, output_hidden_states=True), oracle(input_ids=ids, output_hidden_states=True)
    gates.assert_float32(ours.logits, theirs.logits)
    assert_same_states(ours, theirs)


@two_cases_or_slowly_each
@pytest.mark.slow_on_vulkan
def test_chunks_equal_one_pass(saved, device, case):
    folder, oracle = saved(case)
    model, ids = load(folder, device), random_ids(1, 90)
    past, logits = None, []
    for part in ids.split([40, 1, 1, 3, 45], dim=1):
        output = model(part, past_key_values=past)
        past = output.past_key_values
        logits.append(output.logits)
    gates.assert_float32(torch.cat(logits, 1), oracle(input_ids=ids).logits)


@each_case
@pytest.mark.slow
def test_several_turns(saved, device, case):
    assert_several_turns(*saved(case), device)


@two_cases_or_slowly_each
@pytest.mark.slow_on_vulkan
def test_all_rows_choose_one_expert_and_none_the_others(device, tmp_path, case):
    model = variant(case, **{"top_k_experts" if case == "gemma4-moe" else "num_experts_per_tok": 1})
    model.get_input_embeddings().weight[:, 0] = 30  # which every router then sees, and follows
    chosen = set()
    for router in routers(model):
        getattr(router, "proj", router).weight[5, 0] = 3
        router.register_forward_hook(lambda _, __, output: chosen.update(output[-1].flatten().tolist()))
    assert_same_logits(save(model, tmp_path), model, device)
    assert chosen == {5}


@two_cases_or_slowly_each
@pytest.mark.slow_on_vulkan
def test_16_bit_checkpoints(saved, device, tmp_path, case):
    assert_like_bfloat16(saved(case)[1], tmp_path, device)


@pytest.mark.slow_on_vulkan
def test_activations_past_the_range_of_float16(device, tmp_path):
    model = variant("gpt-oss")
    for layer in model.model.layers:
        layer.mlp.experts.down_proj *= 3e4
    assert model(random_ids(1, 20), output_hidden_states=True).hidden_states[1].abs().max() > 65504
    assert_like_bfloat16(model, tmp_path, device)


@pytest.mark.parametrize("dtype", ["float32", "auto"])
@pytest.mark.slow_on_vulkan
def test_runs_repeat_exactly(saved, device, dtype):
    def logits(model):
        prompt = model(random_ids(3, 70))
        return torch.cat(
            [prompt.logits, model(random_ids(3, 1), past_key_values=prompt.past_key_values).logits], 1
        )

    first, second = (load(saved("qwen2-moe")[0], device, dtype=dtype) for _ in range(2))
    expected = logits(first)
    assert torch.equal(logits(first), expected)
    assert torch.equal(logits(second), expected)


@pytest.mark.parametrize("case", PREDICTING)
@pytest.mark.slow_on_vulkan
def test_the_prediction_layer(run, saved, device, tmp_path, case):
    folder, oracle = saved(case)
    assert_same_guesses(folder, oracle, device)
    run("export", folder, tmp_path / "model.gguf")
    assert_same_guesses(tmp_path / "model.gguf", oracle, device)


@each_case
def test_tensors_under_the_names_of_transformers_5(saved, tmp_path, case):
    folder, oracle = saved(case)
    weights = {name: weight.clone() for name, weight in oracle.state_dict().items()}
    assert_same_logits(edited(folder, tmp_path, weights=lambda _: weights), oracle, length=21)


@two_cases_or_slowly_each
def test_an_exported_file_equals_its_source_here_and_in_transformers(run, saved, tmp_path, case):
    folder, oracle = saved(case)
    run("export", folder, tmp_path / "model.gguf")
    assert_same_logits(tmp_path / "model.gguf", oracle, length=21)
    run("export", tmp_path / "model.gguf", tmp_path / "back")
    assert_same_logits(tmp_path / "back", oracle, length=21)
    back = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "back", experts_implementation="eager"
    )
    ids = random_ids(1, 21)
    gates.assert_float32(back(ids).logits, oracle(input_ids=ids).logits)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("qwen3-moe", {"norm_topk_prob": False, "decoder_sparse_step": 2, "attention_bias": True}),
        ("qwen3-moe", {"use_sliding_window": True, "sliding_window": 9, "hidden_act": "gelu"}),
        (
            "qwen2-moe",
            {"norm_topk_prob": True, "qkv_bias": False, "mlp_only_layers": [1], "num_experts_per_tok": 7},
        ),
        ("qwen2-moe", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}),
        ("qwen3-next", {"norm_topk_prob": False, "mlp_only_layers": [0], "linear_num_value_heads": 9}),
        ("gpt-oss", {"attention_bias": False, "layer_types": ["full_attention", "sliding_attention"]}),
        ("mixtral", {"sliding_window": 9}),
    ],
    ids=str,
)
def test_other_settings(tmp_path, case, changes):
    model = variant(case, **changes)
    assert_same_logits(save(model, tmp_path), model, length=21)


def assert_quantised_gates(source, oracle, device, **options):
    ids = random_ids(2, 50)
    expected = oracle(input_ids=ids).logits
    gates.assert_float32(load(source, device, dtype="float32", **options)(ids).logits, expected)
    ours, narrow = load(source, device, dtype="auto", **options), cast(oracle, torch.bfloat16)
    gates.assert_like_bfloat16(ours(ids).logits, expected, narrow(input_ids=ids).logits, quantised=True)


@two_cases_or_slowly_each
@pytest.mark.slow_on_vulkan
def test_quantising_on_export_and_on_loading(run, device, tmp_path, case):
    model = resized(case, 96, 64, towers=False)
    folder, path = save(model, tmp_path / "folder"), tmp_path / "model.gguf"
    run("export", folder, path, "--quantize", "q4_0")
    oracle = copy.deepcopy(model)
    for name, weight in load_weights(path).items():
        oracle.state_dict()[name].copy_(torch.tensor(weight))
    for ours, original in zip(routers(oracle), routers(model), strict=True):
        assert all(map(torch.equal, ours.parameters(), original.parameters()))
    assert_quantised_gates(path, oracle, device)
    assert_quantised_gates(folder, oracle, device, quantize="q4_0")
    assert path.stat().st_size < (folder / "model.safetensors").stat().st_size / 3


@pytest.mark.parametrize("case", ["qwen3-next", "gpt-oss"])
def test_inspect_counts_every_expert_once(run, saved, case):
    folder, _ = saved(case)
    count = sum(weight.size for weight in load_weights(folder).values())
    assert json.loads(run("inspect", folder, "--json").stdout)["parameters"] == count


def test_bench_counts_the_experts_that_a_step_reads(run, tmp_path):
    folder = save(resized("qwen3-moe", 60, 37, num_experts=101), tmp_path)
    options = "--device=cpu", "--prompt=3", "--new=5", "--batch=1,6", "--repeats=1", "--json"
    alone, together = map(json.loads, run("bench", folder, *options).stdout.splitlines())
    assert alone["experts_per_step"] == 3
    assert 12 < together["experts_per_step"] <= 6 * 3
    step_bytes = alone["bandwidth_share"] * alone["bandwidth_bytes_per_s"] / alone["decode_tokens_per_s"]
    attention, router, expert = 2 * (6 + 2) * 14 * 60, 101 * 60, 3 * 37 * 60
    weights = 4 * (2 * (attention + router + 3 * expert) + 301 * 60)
    assert weights < step_bytes < 1.02 * weights  # and the cache


@pytest.mark.parametrize(
    ("case", "config", "cause"),
    [
        ("qwen3-moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen2-moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("qwen2-moe", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("gpt-oss", {"swiglu_limit": 3.0}, "swiglu_limit"),
        ("gpt-oss", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
    ],
    ids=str,
)
def test_export_refuses_what_the_file_would_lose(tmp_path, refusal, case, config, cause):
    assert cause in refusal("export", save(variant(case, **config), tmp_path), tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("case", "config", "cause"),
    [
        ("mixtral", {"num_experts_per_tok": 8}, "num_experts_per_tok is more than the 7 experts"),
        ("mixtral", {"num_local_experts": 1025}, "num_local_experts = 1025 is not supported"),
        ("mixtral", {"num_local_experts": 6}, "the config implies [6, 60]"),
        ("gpt-oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(saved, tmp_path, refusal, case, config, cause):
    assert cause in refusal("inspect", edited(saved(case)[0], tmp_path, config))


def test_a_kernel_as_the_activation_is_refused(saved):
    plancha.register_kernel("in_experts", cpu=lambda call: call.x)
    with pytest.raises(NotImplementedError, match="cannot take a kernel"):
        plancha.LLM(saved("mixtral")[0], device="cpu", activation="in_experts")


def test_an_expert_that_is_missing_or_misshapen_is_named(saved, tmp_path, refusal):
    folder, name = saved("mixtral")[0], "model.layers.1.block_sparse_moe.experts.4.w3.weight"
    without = edited(
        folder, tmp_path / "a", weights=lambda all: {key: all[key] for key in all.keys() - {name}}
    )
    assert "experts.4.w3.weight is missing" in refusal("inspect", without)
    shorter = edited(folder, tmp_path / "b", weights=lambda all: all | {name: all[name][1:]})
    assert f"{name} has shape [36, 60]" in refusal("inspect", shorter)
