"""The formats that reach a back end in a wider one, against the gguf package and torch."""

import copy
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import gguf_files
from gguf_files import Type
from optimum.grilly.utils import load_weights
from oracle import assert_equal_outputs, load, sample_inputs
from test_gguf import WIDE, assert_quantised_gate, with_weights


def random_blocks(kind, shape, rng, exponents=(119, 123)):
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (shape[0], shape[1] // weights, size), np.uint8)
    if kind == Type.MXFP4:
        blocks[..., 0] = rng.integers(*exponents, blocks.shape[:2])
    else:
        blocks[..., :2] = rng.normal(0, 3e-4, (*blocks.shape[:2], 1)).astype(np.float16).view(np.uint8)
    return blocks.reshape(shape[0], -1)


@pytest.mark.parametrize("kind", [Type.IQ3_S, Type.MXFP4], ids=lambda kind: kind.name)
def test_a_gguf_type_is_read_exactly_and_runs(run, tiny, tmp_path, device, kind):
    model, rng = tiny("llama", **WIDE).model, np.random.default_rng(0)
    weights = {name: weight.numpy() for name, weight in model.named_parameters()}
    stored = {
        name: (kind, random_blocks(kind, it.shape, rng)) for name, it in weights.items() if it.ndim == 2
    }
    weights |= {name: gguf.dequantize(data, kind) for name, (_, data) in stored.items()}
    path = gguf_files.write(tmp_path / "m.gguf", model, stored)
    run("export", path, tmp_path / "floats")
    ours = load_weights(tmp_path / "floats")
    assert all(ours[name].tobytes() == weights[name].tobytes() for name in weights)
    oracle = with_weights(model, weights)
    assert_equal_outputs(load(path, oracle, device=device, dtype="float32"), oracle, **sample_inputs(oracle))
    assert_quantised_gate(load(path, oracle, device=device, dtype="auto"), oracle)


def test_an_mxfp4_scale_is_never_rounded(run, tiny, tmp_path):
    model = tiny("llama", **WIDE).model
    name = "model.layers.0.mlp.up_proj.weight"
    data = random_blocks(Type.MXFP4, model.get_parameter(name).shape, np.random.default_rng(0), (0, 250))
    path = gguf_files.write(tmp_path / "m.gguf", model, {name: (Type.MXFP4, data)})
    with pytest.raises(NotImplementedError, match=r"up_proj.*bfloat16"):
        load(path, model, device="cpu")
    run("export", path, tmp_path / "wide", "--dtype", "bfloat16")
    np.testing.assert_array_equal(load_weights(tmp_path / "wide")[name], gguf.dequantize(data, Type.MXFP4))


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
