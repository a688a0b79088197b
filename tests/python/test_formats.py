"""The less common GGUF types, against the gguf package, llama.cpp's definitions and torch."""

import copy
import itertools
import json
import shutil
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import gguf_files
from gguf_files import Type
from optimum.grilly import export_to_grilly
from optimum.grilly.utils import load_weights
from oracle import assert_equal_outputs, load, sample_inputs
from test_gguf import WIDE, assert_quantised_gate, with_weights

Q2_0, F8_E4M3 = 42, 43  # newer than the gguf package
SIZES = gguf.GGML_QUANT_SIZES | {Q2_0: (64, 18), F8_E4M3: (1, 1)}
NAMES = {kind: kind.name for kind in Type} | {Q2_0: "Q2_0", Type.NVFP4: "FP4"}
# Where the f16 scale lies in a block, and a size for it that keeps weights near 0.05.
SCALES = {
    Type.IQ3_S: (0, 3e-4),
    Type.IQ3_XXS: (0, 4e-4),
    Type.IQ2_S: (0, 1e-3),
    Type.IQ2_XS: (0, 1e-3),
    Type.IQ2_XXS: (0, 1e-3),
    Type.IQ1_S: (0, 7e-3),
    Type.IQ1_M: (None, 7e-3),
    Type.TQ1_0: (52, 6e-2),
    Type.TQ2_0: (64, 4e-2),
    Type.Q1_0: (0, 5e-2),
    Q2_0: (0, 4e-2),
}
KINDS = [*SCALES, Type.MXFP4, Type.NVFP4]


def random_blocks(kind, shape, rng, exponents=(119, 123)):
    weights, size = SIZES[kind]
    blocks = rng.integers(0, 256, (shape[0], shape[1] // weights, size), np.uint8)
    if kind == Type.MXFP4:
        blocks[..., 0] = rng.integers(*exponents, blocks.shape[:2])
    elif kind == Type.NVFP4:
        blocks[..., :4] %= 20
    else:
        place, size = SCALES[kind]
        scales = rng.normal(0, size, (*blocks.shape[:2], 1)).astype(np.float16)
        if place is None:
            nibbles = scales.view(np.uint16) >> np.arange(0, 16, 4) & 15
            blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4
        else:
            blocks[..., place : place + 2] = scales.view(np.uint8)
    return blocks.reshape(shape[0], -1)


def dequantize(data, kind):
    """The gguf package lacks two, which are as ggml-quants.c has them."""
    if kind not in (Type.Q1_0, Q2_0):
        return gguf.dequantize(data, kind)
    blocks = data.reshape(-1, 18)
    bits = np.unpackbits(blocks[:, 2:], 1, bitorder="little").astype(np.float32)
    levels = 2 * bits - 1 if kind == Type.Q1_0 else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return (levels * blocks[:, :2].copy().view(np.float16)).reshape(len(data), -1)


def read_back(path):
    export_to_grilly(path, path.with_suffix(""))
    return load_weights(path.with_suffix(""))


@pytest.fixture(scope="module", autouse=True)
def newer_types():
    with mock.patch.dict(gguf.GGML_QUANT_SIZES, SIZES):
        yield


@pytest.fixture(scope="module")
def compact(tiny, tmp_path_factory):
    """A file with each of the types, and its weights. A matrix has enough indexes to reach all of a grid."""
    model, rng = tiny("llama", **WIDE).model, np.random.default_rng(0)
    weights = {name: weight.numpy() for name, weight in model.named_parameters()}
    matrices = sorted((name for name in weights if weights[name].ndim == 2), key=lambda it: -weights[it].size)
    assert len(matrices) >= len(KINDS)
    stored = {
        name: (kind, random_blocks(kind, weights[name].shape, rng))
        for name, kind in zip(matrices, itertools.cycle(KINDS))
    }
    weights |= {name: dequantize(data, kind) for name, (kind, data) in stored.items()}
    return gguf_files.write(tmp_path_factory.mktemp("compact") / "m.gguf", model, stored), weights


def test_each_type_is_read_bit_for_bit_and_exported(run, compact, tmp_path):
    path, weights = compact
    run("export", path, tmp_path / "copy.gguf")
    for source in [path, tmp_path / "copy.gguf"]:
        ours = read_back(source)
        assert [name for name in weights if ours[name].tobytes() != weights[name].tobytes()] == []


@pytest.mark.parametrize("where", ["cpu", pytest.param(None, marks=pytest.mark.slow)])
def test_each_type_runs(run, tiny, compact, device, where):
    path, weights = compact
    oracle = with_weights(tiny("llama", **WIDE).model, weights)
    assert_equal_outputs(
        load(path, oracle, device=where or device, dtype="float32"), oracle, **sample_inputs(oracle)
    )
    ours = load(path, oracle, device=where or device, dtype="auto")
    assert_quantised_gate(ours, oracle)
    inspected = json.loads(run("inspect", path, "--json", "--device", where or device).stdout)["formats"]
    assert inspected == dict(ours.info()["formats"])
    assert not where or set(inspected) == {"F32", *(NAMES[kind] for kind in KINDS)}


def test_a_tensors_own_scale_multiplies_it(tiny, tmp_path):
    model, rng = tiny("llama", **WIDE).model, np.random.default_rng(0)
    queries, up = "model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.up_proj.weight"
    fp4 = random_blocks(Type.NVFP4, model.get_parameter(queries).shape, rng)
    fp8 = (model.get_parameter(up) * 100).to(torch.float8_e4m3fn)

    def edit(writer):
        for name in ["attn_q.scale", "attn_q.input_scale", "ffn_up.scale"]:
            writer.add_tensor(f"blk.0.{name}", np.float32([0.3]))

    stored = {queries: (Type.NVFP4, fp4), up: (F8_E4M3, fp8.view(torch.uint8).numpy())}
    ours = read_back(gguf_files.write(tmp_path / "m.gguf", model, stored, edit))
    np.testing.assert_array_max_ulp(ours[queries], gguf.dequantize(fp4, Type.NVFP4) * np.float32(0.3))
    np.testing.assert_array_equal(ours[up], fp8.float() * 0.3)


def test_every_mxfp4_scale_is_read(tiny, tmp_path):
    model = tiny("llama", **WIDE).model
    name = "model.layers.0.mlp.up_proj.weight"
    data = random_blocks(Type.MXFP4, model.get_parameter(name).shape, np.random.default_rng(0), (0, 250))
    path = gguf_files.write(tmp_path / "m.gguf", model, {name: (Type.MXFP4, data)})
    np.testing.assert_array_equal(read_back(path)[name], gguf.dequantize(data, Type.MXFP4))


def test_every_float8_is_read_as_torch_reads_it(tmp_path):
    every = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    save_file({"weight": every}, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(load_weights(tmp_path)["weight"], every.float().numpy())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_float8_weights_run_but_their_scales_are_never_dropped(tiny, tmp_path, device, family):
    folder = shutil.copytree(tiny(family).folder, tmp_path / "model")
    oracle = copy.deepcopy(tiny(family).model)
    stored = {name: weight.to(torch.float8_e4m3fn) for name, weight in oracle.named_parameters()}
    oracle = with_weights(oracle, {name: weight.float().numpy() for name, weight in stored.items()})
    save_file(stored, folder / "model.safetensors")
    assert_equal_outputs(
        load(folder, oracle, device=device, dtype="float32"), oracle, **sample_inputs(oracle)
    )
    save_file(stored | {f"{next(iter(stored))}_scale": torch.ones(1)}, folder / "model.safetensors")
    with pytest.raises(ValueError, match="weight_scale"):
        load(folder, oracle, device=device)
