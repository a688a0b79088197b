"""Qwen3.5 and LFM2 against transformers."""

import copy

import gguf
import pytest
import torch
from safetensors.torch import load_file

import gates
import recurrent_models
from optimum import grilly
from optimum.grilly.utils import load_weights
from oracle import cast, edited
from recurrent_models import CASES, Predictor, save, variant
from test_decoders import assert_same_logits, assert_same_states, load
from test_prediction import assert_same_guesses
from tiny_models import random_ids

saved = recurrent_models.saved
each_case = pytest.mark.parametrize("case", CASES)
each_shape = pytest.mark.parametrize("case", [case for case in CASES if case != "lfm2-vision"])


@each_case
@pytest.mark.slow_on_vulkan(["qwen3.5-3"])
def test_logits_and_hidden_states(saved, device, case):
    folder, oracle = saved(case)
    inputs = {"input_ids": random_ids(2, 100), "output_hidden_states": True}
    ours, theirs = load(folder, device)(**inputs), oracle(**inputs)
    gates.assert_float32(ours.logits, theirs.logits)
    assert_same_states(ours, theirs)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("qwen3.5-3", {"attention_bias": True, "linear_conv_kernel_dim": 2, "full_attention_interval": 2}),
        ("qwen3.5-3", {"layer_types": ["full_attention"] + ["linear_attention"] * 3}),
        (
            "qwen3.5-1",
            {
                "rope_parameters": {
                    "rope_type": "yarn",
                    "factor": 4.0,
                    "partial_rotary_factor": 0.5,
                    "original_max_position_embeddings": 64,
                    "rope_theta": 500.0,
                }
            },
        ),
        ("lfm2", {"block_auto_adjust_ff_dim": False, "conv_L_cache": 4, "tie_word_embeddings": False}),
    ],
    ids=str,
)
def test_other_settings(run, tmp_path, case, changes):
    model = variant(case, **changes)
    assert_same_logits(save(model, tmp_path / "folder"), model, length=30)
    run("export", tmp_path / "folder", tmp_path / "model.gguf")
    assert_same_logits(tmp_path / "model.gguf", model, length=30)


@pytest.mark.parametrize(
    ("case", "remove", "config"),
    [
        ("qwen3.5-3", ["layer_types", "rope_parameters", "partial_rotary_factor"], {"rope_theta": 500.0}),
        (
            "lfm2",
            ["layer_types", "rope_parameters", "tie_word_embeddings"],
            {"full_attn_idxs": [2], "block_ff_dim": 100, "intermediate_size": 9, "rope_theta": 500.0},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_keys_as_published_files_have_them(saved, tmp_path, case, remove, config):
    folder, oracle = saved(case)
    assert_same_logits(edited(folder, tmp_path, config, remove), oracle, length=30)


@pytest.mark.parametrize("case", ["qwen3.5-1", "lfm2"])
def test_without_its_head(saved, case):
    folder, oracle = saved(case)
    inputs = {"input_ids": random_ids(2, 30), "output_hidden_states": True}
    assert_same_states(
        grilly.GrillyModel.from_pretrained(folder, device="cpu")(**inputs), oracle.model(**inputs)
    )


@each_shape
def test_an_export_runs_and_goes_back_to_the_same_tensors(run, saved, tmp_path, case):
    folder, oracle = saved(case)
    run("export", folder, tmp_path / "model.gguf")
    assert_same_logits(tmp_path / "model.gguf", oracle, length=30)
    run("export", tmp_path / "model.gguf", tmp_path / "back")
    assert_same_logits(tmp_path / "back", oracle, length=30)
    back = load_file(tmp_path / "back/model.safetensors")
    for name, weight in oracle.get_decoder().state_dict(prefix="model.").items():
        gates.assert_float32(back[name], weight)


@pytest.mark.slow_on_vulkan
def test_a_quantised_file_keeps_its_order_of_value_heads(run, device, tmp_path):
    """A block of 256 weights in the output projection spans several heads."""
    sizes = {
        "hidden_size": 256,
        "linear_value_head_dim": 64,
        "linear_num_value_heads": 4,
        "num_hidden_layers": 2,
    }
    model = variant("qwen3.5-3", **sizes, intermediate_size=96, full_attention_interval=2)
    predictor, path = Predictor(model), tmp_path / "model.gguf"
    run("export", save(model, tmp_path / "folder", predictor), path, "--quantize", "q4_k_m")
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert (kinds["blk.0.ssm_out.weight"], kinds["blk.0.ssm_beta.weight"]) == ("Q4_K", "F32")
    oracle = copy.deepcopy(model)
    weights = oracle.state_dict() | predictor.state_dict(prefix="mtp.")
    for name, weight in load_weights(path).items():
        weights[name].copy_(torch.tensor(weight))
    assert_same_logits(path, oracle, device, length=30)
    assert_same_guesses(path, oracle, device, predictor=predictor)
    ids, narrow = random_ids(2, 50), cast(oracle, torch.bfloat16)
    ours = load(path, device, dtype="auto")(ids).logits
    gates.assert_like_bfloat16(
        ours, oracle(input_ids=ids).logits, narrow(input_ids=ids).logits, quantised=True
    )

    run("export", path, tmp_path / "again.gguf")
    assert {it.name: it.tensor_type.name for it in gguf.GGUFReader(tmp_path / "again.gguf").tensors} == kinds


@pytest.mark.parametrize(
    ("case", "config", "cause"),
    [
        ("qwen3.5-3", {"model_type": "qwen4_text"}, "another kind of linear attention"),
        ("qwen3.5-3", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3.5-3", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3.5-3", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3.5-3", {"is_causal": False}, "bidirectional"),
        ("qwen3.5-3", {"linear_key_head_dim": 192}, "linear_key_head_dim"),
        ("qwen3.5-3", {"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim"),
        ("qwen3.5-3", {"linear_num_key_heads": 4}, "must divide linear_num_value_heads"),
        ("qwen3.5-3", {"linear_num_key_heads": 3}, "conv1d.weight has shape"),
        ("qwen3.5-3", {"layer_types": ["linear_attention"] * 4}, "no attention layer"),
        ("qwen3.5-3", {"layer_types": ["sliding_attention"] * 4}, "'sliding_attention' is not supported"),
        (
            "lfm2",
            {"model_type": "lfm2_moe", "num_experts": 8},
            "'lfm2_moe' is not supported: it has another kind of experts",
        ),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2", {"architectures": ["Lfm2BidirectionalModel"]}, "Lfm2BidirectionalModel"),
        ("lfm2", {"tie_embedding": False}, "lm_head.weight is missing"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(saved, tmp_path, refusal, case, config, cause):
    assert cause in refusal("inspect", edited(saved(case)[0], tmp_path, config))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("qwen35.ssm.inner_size", 85, "ssm.inner_size must be a multiple"),
        ("qwen35.ssm.group_count", 4, "must divide"),
        ("qwen35.ssm.state_size", 1 << 30, "does not divide into 6 heads"),
        ("qwen35.nextn_predict_layers", 2, "nextn_predict_layers is 2"),
        ("qwen35.block_count", 4, "recurrent_layers must have an entry a layer"),
        ("blk.1.ssm_a", 0.5, "blk.1.ssm_a has a rate of decay above 0"),
    ],
)
def test_a_damaged_gguf_file_is_refused_by_name(run, refusal, saved, tmp_path, name, value, cause):
    run("export", saved("qwen3.5-2")[0], tmp_path / "model.gguf")
    file = gguf.GGUFReader(tmp_path / "model.gguf", "r+")
    places = {key: field.parts[-1] for key, field in file.fields.items()} | {
        it.name: it.data for it in file.tensors
    }
    places[name][0] = value
    file.data.flush()
    assert cause in refusal("inspect", tmp_path / "model.gguf")
