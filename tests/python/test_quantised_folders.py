"""FP8, AWQ, GPTQ, compressed-tensors and ModelOpt in safetensors, against each library's definition."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import gates
import quantised_layers as layers
import recurrent_models
from decoder_models import save, variant
from optimum.grilly import GrillyModelForCausalLM, export_to_grilly
from optimum.grilly.utils import load_weights
from oracle import assert_equal_outputs, edited, load, sample_inputs
from test_gguf import WIDE, assert_quantised_gate, with_weights
from tiny_models import random_ids


def compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": groups,
        "ignore": ["lm_head"],
    }


def pack_quantized(held, bits=4, group=128, **options):
    config = compressed(
        "pack-quantized",
        num_bits=bits,
        group_size=group,
        strategy="group",
        symmetric=options.get("symmetric", True),
    )
    return config, partial(layers.pack_quantized, bits=bits, group=group, **options), held


def gptq(held, bits=4, group=128, **options):
    format = "gptq_v2" if options.get("v2") else "gptq"
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "checkpoint_format": format}
    return config, partial(layers.gptq, bits=bits, group=group, **options), held


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "zero_point": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
FLOAT8 = {"num_bits": 8, "type": "float"}
FLOAT4 = {"num_bits": 4, "type": "float"}
weight_scale = partial(layers.fp8, name="weight_scale")

# The quantization_config, a layer, and the format that holds it on the CPU.
SCHEMES = {
    "fp8-block": (FP8, layers.fp8, "FP8"),
    "fp8-short-blocks": (FP8 | {"weight_block_size": [96, 384]}, partial(layers.fp8, block=(96, 384)), "FP8"),
    "fp8-narrow-blocks": (FP8 | {"weight_block_size": [64, 64]}, partial(layers.fp8, block=(64, 64)), "F16"),
    "fp8-tensor": (
        FP8 | {"weight_block_size": None, "activation_scheme": "static"},
        partial(layers.fp8, block=(0, 0), view=torch.squeeze, dtype=torch.bfloat16),
        "FP8",
    ),
    "awq": (AWQ, layers.awq, "INT4"),
    "awq-32": (AWQ | {"group_size": 32}, partial(layers.awq, group=32), "Q5_0"),
    "gptq": gptq("INT4"),
    "gptq-v2": gptq("INT4", v2=True),
    "gptq-symmetric": gptq("Q4_0", symmetric=True),
    "gptq-by-row": gptq("INT4", group=-1),
    "gptq-act-order": gptq("INT4", shuffled=True),
    "gptq-2": gptq("Q4_0", bits=2, group=64),
    "gptq-3": gptq("Q4_0", bits=3),
    "gptq-8": gptq("Q8_0", bits=8, symmetric=True),
    "ct-4": pack_quantized("Q4_0", group=32),
    "ct-4-zero-points": pack_quantized("INT4", symmetric=False),
    "ct-4-act-order": pack_quantized("F16", shuffled=True),
    "ct-4-float32-scales": pack_quantized("F16", dtype=torch.float32),
    "ct-6": pack_quantized("Q8_0", bits=6, symmetric=False),
    "ct-int8": (compressed("int-quantized", num_bits=8, strategy="channel"), layers.int_quantized, "Q8_0"),
    "ct-int8-zero-points": (
        compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False),
        partial(layers.int_quantized, symmetric=False),
        "F16",
    ),
    "ct-fp8-channel": (
        compressed("float-quantized", **FLOAT8, strategy="channel"),
        partial(weight_scale, block=(1, 0), dtype=torch.bfloat16),
        "FP8",
    ),
    "ct-fp8-block": (
        compressed("float-quantized", **FLOAT8, strategy="block", block_structure=[128, 128]),
        weight_scale,
        "FP8",
    ),
    "ct-nvfp4": (
        compressed("nvfp4-pack-quantized", **FLOAT4, strategy="tensor_group", group_size=16),
        partial(layers.fp4, kind="nv"),
        "FP4",
    ),
    "ct-mxfp4": (
        compressed("mxfp4-pack-quantized", **FLOAT4, strategy="group", group_size=32),
        partial(layers.fp4, kind="mx"),
        "MXFP4",
    ),
    "modelopt-nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        partial(layers.fp4, kind="modelopt"),
        "FP4",
    ),
    "modelopt-fp8-channel": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        partial(weight_scale, block=(1, 0), view=torch.flatten),
        "FP8",
    ),
    "modelopt-fp8-block": (
        {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"},
        partial(weight_scale, view=lambda scales: scales[:, None, :, None]),
        "FP8",
    ),
}


def quantised(source, tmp_path, scheme, edit=None, skipped=1):
    """A copy of a folder with its projections quantised, all but one; and all its weights as floats."""
    config, make_layer, _ = SCHEMES[scheme]
    floats = load_file(source / "model.safetensors")
    stored = dict(floats)
    torch.manual_seed(0)
    for name in [
        name
        for name in floats
        if name.endswith(("_proj.weight", "c_attn.weight", "c_fc.weight", "_qkv.weight", "_z.weight"))
    ][skipped:]:
        conv1d = ".c_" in name
        tensors, weight = make_layer(tuple(stored.pop(name).shape)[:: -1 if conv1d else 1])
        floats[name] = weight.T if conv1d else weight
        stored |= {name.removesuffix("weight") + key: it.contiguous() for key, it in tensors.items()}
        if config["quant_method"] == "gptq":
            stored.setdefault(name.replace("weight", "bias"), torch.zeros(len(weight), dtype=torch.float16))
    if edit:
        edit(stored)
    folder = edited(source, tmp_path, {"quantization_config": config}, weights=lambda _: stored)
    return folder, {name: weight.numpy() for name, weight in floats.items()}


def read_back(folder):
    export_to_grilly(folder, folder.parent / "floats")
    return load_weights(folder.parent / "floats")


def assert_weights(folder, floats):
    ours = read_back(folder)
    for name, weight in floats.items():
        np.testing.assert_array_equal(ours[name], weight, name)


def assert_runs_as(model, folder, floats):
    oracle = with_weights(model, floats)
    ours = load(folder, oracle, device="cpu", dtype="float32")
    assert_equal_outputs(ours, oracle, **sample_inputs(oracle, 9))
    return ours


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_is_read_exactly_and_runs(tiny, tmp_path, scheme):
    source, model, _ = tiny("llama", **WIDE)
    folder, floats = quantised(source, tmp_path, scheme)
    assert_weights(folder, floats)
    ours = assert_runs_as(model, folder, floats)
    assert SCHEMES[scheme][2].replace("F16", "F32") in dict(ours.info()["formats"])


@pytest.mark.parametrize("scheme", ["fp8-block", "awq", "gptq-act-order", "ct-nvfp4"])
def test_the_default_dtype_keeps_them_narrow(tiny, tmp_path, scheme):
    source, model, _ = tiny("llama", **WIDE)
    folder, floats = quantised(source, tmp_path, scheme)
    oracle = with_weights(model, floats)
    ours = load(folder, oracle, device="cpu")
    assert SCHEMES[scheme][2] in dict(ours.info()["formats"])
    assert_quantised_gate(ours, oracle)


def test_activation_order_costs_next_to_no_memory(tiny, tmp_path):
    source, model, _ = tiny("llama", **WIDE)
    sizes = []
    for scheme in "gptq", "gptq-act-order":
        (tmp_path / scheme).mkdir()
        folder, _ = quantised(source, tmp_path / scheme, scheme)
        sizes.append(dict(load(folder, model, device="cpu").info()["formats"])["INT4"])
    # All but the two matrices that share an input with the one left unquantised.
    assert sizes[1] > 0.75 * sizes[0]


@pytest.mark.parametrize("scheme", ["awq", "gptq", "gptq-act-order", "ct-6", "fp8-short-blocks"])
def test_a_fused_projection_is_cut_within_a_word_or_a_block(tmp_path, scheme):
    model = variant(
        "phi3", **WIDE | {"num_key_value_heads": 2, "intermediate_size": 104 if "gptq" in scheme else 100}
    )
    assert_runs_as(model, *quantised(save(model, tmp_path / "floats"), tmp_path, scheme))


@pytest.mark.parametrize("scheme", ["fp8-block", "awq", "ct-nvfp4"])
def test_qwen3_5s_heads_are_reordered_for_gguf(run, tmp_path, scheme):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 32, "linear_key_head_dim": 32}
    model = recurrent_models.variant("qwen3.5-3", **sizes, linear_value_head_dim=128)
    model.save_pretrained(tmp_path / "source")
    folder, floats = quantised(tmp_path / "source", tmp_path, scheme)
    assert SCHEMES[scheme][2] in dict(assert_runs_as(model, folder, floats).info()["formats"])
    run("export", folder, tmp_path / "m.gguf", "--dtype", "float32")
    assert_runs_as(model, tmp_path / "m.gguf", floats)


def test_gpt2s_projections_are_stored_untransposed(tiny, tmp_path):
    source, model, _ = tiny("gpt2", n_embd=128, n_head=4)
    assert_runs_as(model, *quantised(source, tmp_path, "gptq"))


def test_a_model_with_a_tower_may_be_fp8(tmp_path):
    model = variant("ministral3-vision")
    source = save(model, tmp_path / "floats")
    folder, floats = quantised(source, tmp_path, "fp8-tensor")
    save_file({name: torch.tensor(it) for name, it in floats.items()}, source / "model.safetensors")
    oracle, ids = type(model).from_pretrained(source), random_ids(2, 9)
    ours = GrillyModelForCausalLM.from_pretrained(folder, device="cpu", dtype="float32")
    gates.assert_float32(ours(ids).logits, oracle(input_ids=ids).logits)


@pytest.mark.parametrize("scheme", ["fp8-block", "awq", "modelopt-nvfp4"])
def test_exports_hold_the_same_weights(run, refusal, tiny, tmp_path, scheme):
    source, model, _ = tiny("llama", **WIDE)
    folder, floats = quantised(source, tmp_path, scheme)
    assert_weights(folder, floats)
    assert "quantization" not in (tmp_path / "floats" / "config.json").read_text()
    run("export", folder, tmp_path / "m.gguf")
    oracle = with_weights(model, floats)
    assert_quantised_gate(load(tmp_path / "m.gguf", oracle, device="cpu"), oracle)
    assert "quantised weights" in refusal("export", folder, folder)


def test_fp8_can_be_quantised_further(run, tiny, tmp_path):
    folder, _ = quantised(tiny("llama", **WIDE).folder, tmp_path, "fp8-block")
    run("export", folder, tmp_path / "m.gguf", "--quantize", "q8_0")
    for arguments in [(folder, "--quantize", "q8_0"), (tmp_path / "m.gguf",)]:
        assert set(json.loads(run("inspect", *arguments, "--json").stdout)["formats"]) == {"Q8_0", "F32"}


def test_modelopt_may_keep_its_settings_in_a_file_of_their_own(tiny, tmp_path):
    folder, floats = quantised(tiny("llama", **WIDE).folder, tmp_path, "modelopt-nvfp4")
    (folder / "config.json").write_text((tiny("llama", **WIDE).folder / "config.json").read_text())
    (folder / "hf_quant_config.json").write_text(
        '{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}'
    )
    assert_weights(folder, floats)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (AWQ | {"version": "gemv"}, "version.*gemv"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, "pack_dtype"),
        (FP8 | {"weight_block_size": [128, 0]}, "weight_block_size"),
        (compressed("marlin-24"), "marlin-24"),
        (
            compressed("pack-quantized") | {"transform_config": {"config_groups": {"u": {}}}},
            "transform_config",
        ),
        (compressed("pack-quantized") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_config_alone_shows_what_cannot_be_read(tiny, tmp_path, config, cause):
    source, model, _ = tiny("llama")
    folder = edited(source, tmp_path, {"quantization_config": config})
    (folder / "model.safetensors").unlink()
    with pytest.raises((ValueError, NotImplementedError), match=cause):
        load(folder, model, device="cpu")


@pytest.mark.parametrize(
    ("scheme", "name", "damage"),
    [
        ("awq", "qzeros", None),
        ("awq", "scales", lambda it: it[:, 8:]),
        ("awq", "scales", lambda it: it * torch.inf),
        ("awq", "qweight", lambda it: it.view(torch.uint8)),
        ("gptq", "g_idx", lambda it: it + 1),
        ("gptq", "qzeros", lambda it: it[:, 1:]),
        ("gptq", "bias", lambda it: it + 1),
        ("fp8-block", "weight_scale_inv", lambda it: it[1:]),
        ("fp8-block", "weight", lambda it: torch.full_like(it, torch.nan)),
        ("ct-fp8-block", "weight_scale", None),
        ("ct-4", "weight_shape", lambda it: it * 9),
        ("ct-4-zero-points", "weight_zero_point", lambda it: it[1:]),
        ("ct-nvfp4", "weight_global_scale", lambda it: it * 0),
        ("modelopt-nvfp4", "weight_scale_2", None),
    ],
)
def test_a_damaged_layer_is_refused_by_its_tensor(tiny, tmp_path, scheme, name, damage):
    name = f"model.layers.1.mlp.up_proj.{name}"

    def edit(stored):
        tensor = stored.pop(name)
        if damage:
            stored[name] = damage(tensor).contiguous()

    source, model, _ = tiny("llama", **WIDE)
    with pytest.raises((ValueError, NotImplementedError), match=name):
        load(quantised(source, tmp_path, scheme, edit)[0], model, device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset",
    ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"],
)
def test_what_compressed_tensors_writes_is_read_as_it_reads_it(tmp_path, preset):
    pytest.importorskip("compressed_tensors", reason="it is in requirements-full.txt")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    torch.manual_seed(0)
    scheme, weight = preset_name_to_scheme(preset, ["Linear"]), (torch.randn(256, 512) * 0.05).bfloat16()
    arguments = scheme.weights
    block = arguments.block_structure or (
        256 if arguments.strategy == "tensor" else 1,
        arguments.group_size or 512,
    )
    parts = weight.view(256 // block[0], block[0], -1, block[1])
    state = {"weight": weight}
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        parts.amin((1, 3)), parts.amax((1, 3)), arguments, global_scale=state.get("weight_global_scale")
    )
    format = infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(state, scheme)
    folder = tmp_path / "model"
    folder.mkdir()
    save_file({f"layer.{key}": it.contiguous() for key, it in stored.items()}, folder / "model.safetensors")
    config = compressed(format, **arguments.model_dump(mode="json"))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": config}))
    theirs = compressor.decompress(stored, scheme)["weight"]
    # The library rounds to bfloat16, for NVFP4 at each of two steps.
    torch.testing.assert_close(
        torch.tensor(read_back(folder)["layer.weight"]).bfloat16(),
        theirs.bfloat16(),
        rtol=2**-7 if preset == "NVFP4A16" else 0,
        atol=0,
    )
