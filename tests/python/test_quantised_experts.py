"""Experts in quantised safetensors, and in GGUF files that mix types."""

import copy

import gguf
import pytest
import torch

import gguf_files
import quantised_layers as layers
from expert_models import resized
from optimum.grilly.utils import load_weights
from recurrent_models import save
from test_decoders import assert_same_logits, load
from test_experts import assert_quantised_gates
from test_quantised_folders import FP8, SCHEMES, quantised

FEW = {"num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": 32, "num_experts": 5}


def with_experts_apart(model, floats):
    """`floats` has a tensor for each expert."""
    oracle = copy.deepcopy(model)
    for name, weight in oracle.named_parameters():
        stem, _, last = name.rpartition(".")
        if not stem.endswith(".experts"):
            weight.copy_(torch.tensor(floats[name]))
            continue
        for index, expert in enumerate(weight):
            parts = last.removesuffix("_proj").split("_")
            expert.copy_(
                torch.cat([torch.tensor(floats[f"{stem}.{index}.{it}_proj.weight"]) for it in parts])
            )
    return oracle


def folder_of_experts_apart(tmp_path, scheme, skipped=0):
    model = resized("qwen3-moe", 256, 256, **FEW)
    folder, floats = quantised(save(model, tmp_path / "source"), tmp_path, scheme, skipped=skipped)
    return folder, with_experts_apart(model, floats)


def formats(model):
    return dict(model.info()["formats"])


@pytest.mark.parametrize(
    "scheme",
    [
        "awq",
        *(
            pytest.param(it, marks=pytest.mark.slow)
            for it in ("fp8-block", "gptq-symmetric", "modelopt-nvfp4")
        ),
    ],
)
@pytest.mark.slow_on_vulkan
def test_a_tensor_for_each_expert(device, tmp_path, scheme):
    folder, oracle = folder_of_experts_apart(tmp_path, scheme)
    assert_quantised_gates(folder, oracle, device)
    assert formats(load(folder))[SCHEMES[scheme][2]] > 5 * 3 * 256 * 256 / 2


def test_one_expert_may_be_left_as_floats(tmp_path):
    assert_same_logits(*folder_of_experts_apart(tmp_path, "awq", skipped=1), length=21)


def mxfp4_folder(tmp_path):
    model = resized("gpt-oss", 96, 160)
    return layers.save_with_stacks(
        model, tmp_path / "folder", {"quant_method": "mxfp4"}, layers.mxfp4_stack
    ), model


@pytest.mark.slow_on_vulkan
def test_gpt_oss_as_it_is_published(run, device, tmp_path):
    folder, oracle = mxfp4_folder(tmp_path)
    assert_quantised_gates(folder, oracle, device)
    assert formats(load(folder))["MXFP4"] == 2 * 7 * 3 * 96 * 160 * 17 // 32

    run("export", folder, tmp_path / "model.gguf")
    assert formats(load(tmp_path / "model.gguf"))["MXFP4"] == formats(load(folder))["MXFP4"]
    assert_same_logits(tmp_path / "model.gguf", oracle, length=21)


def test_mxfp4_is_read_as_transformers_reads_it():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, floats = layers.mxfp4_stack(torch.empty(3, 64, 10))
    theirs = convert_moe_packed_tensors(tensors["_blocks"], tensors["_scales"], dtype=torch.float32)
    assert torch.equal(theirs.cpu(), floats)


def test_stacks_of_float8(tmp_path):
    def make_stack(weight):
        codes, scales, floats = layers.stacked(
            lambda: layers.fp8(weight.shape[1:]), len(weight), "weight", "weight_scale_inv"
        )
        return {"": codes, "_scale_inv": scales}, floats

    model = resized("qwen3-moe", 256, 128, **FEW)
    folder = layers.save_with_stacks(model, tmp_path, FP8, make_stack)
    assert_same_logits(folder, model, length=21)
    assert "FP8" in formats(load(folder))


def rewritten(source, path, replace):
    """A copy of a GGUF file. replace(tensor) gives the (name, type, bytes) of those that take its place."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        for name, kind, data in replace(tensor):
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_gate_and_up_keep_their_own_types(run, tmp_path):
    model, kinds = resized("qwen3-moe", 64, 32), {"gate": gguf_files.Type.Q4_0, "up": gguf_files.Type.Q8_0}
    run("export", save(model, tmp_path / "folder"), tmp_path / "floats.gguf")

    def replace(tensor):
        kind = kinds.get(tensor.name.partition("ffn_")[2].removesuffix("_exps.weight"), tensor.tensor_type)
        return [(tensor.name, kind, gguf.quantize(tensor.data, kind))]

    path = rewritten(tmp_path / "floats.gguf", tmp_path / "mixed.gguf", replace)
    for layer in model.model.layers:
        for half, kind in zip(layer.mlp.experts.gate_up_proj.chunk(2, 1), kinds.values(), strict=True):
            half.copy_(torch.tensor(gguf.dequantize(gguf.quantize(half.contiguous().numpy(), kind), kind)))
    assert_same_logits(path, model, length=21)
    assert {"Q4_0": 2 * 7 * 64 * 18, "Q8_0": 2 * 7 * 64 * 34}.items() <= formats(load(path)).items()
    name = "model.layers.1.mlp.experts.gate_up_proj"
    assert torch.equal(torch.tensor(load_weights(path)[name]), model.state_dict()[name])
