"""Random layers as each library stores them, and the weights that its definition gives.

Each takes a shape, and returns the tensors by their names' endings, and the float32 weight.
"""

import json

import numpy as np
import torch
from safetensors.torch import save_file

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def packed(fields, bits):
    """Along the last axis, into 32-bit words, lowest bits first."""
    stream = np.unpackbits(fields.numpy().astype(np.uint8)[..., None], -1, count=bits, bitorder="little")
    stream = stream.reshape(len(fields), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    return torch.from_numpy(np.packbits(stream, -1, bitorder="little").copy().view(np.int32))


def spread(grid, shape, block):
    return grid.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def grid_of(shape, block):
    return [-(-length // size) for length, size in zip(shape, block, strict=True)]


def integers(shape, bits, group, symmetric, dtype):
    """Codes, and each group's zero point and scale."""
    grid, top = grid_of(shape, (1, group)), 2**bits
    zeros = torch.full(grid, top // 2)
    if not symmetric:
        zeros += torch.randint(-1, 2, grid)
        zeros[:2, 0] = torch.tensor([0, top - 1])
    return torch.randint(0, top, shape), zeros, ((torch.rand(grid) + 0.5) * 0.17 / top).to(dtype)


def awq(shape, group=128):
    codes, zeros, scales = integers(shape, 4, group, False, torch.float16)
    order = torch.arange(shape[0]).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    tensors = {"qweight": packed(codes[order].T, 4), "qzeros": packed(zeros[order].T, 4), "scales": scales.T}
    return tensors, (codes - spread(zeros, shape, (1, group))) * spread(scales, shape, (1, group))


def gptq(shape, bits=4, group=128, symmetric=False, v2=False, shuffled=False):
    group = group if group > 0 else shape[1]
    codes, zeros, scales = integers(shape, bits, group, symmetric, torch.float16)
    # Layers that read one input are shuffled alike.
    order = torch.randperm(shape[1], generator=torch.Generator().manual_seed(0))
    g_idx = (order if shuffled else torch.arange(shape[1])) // group
    tensors = {
        "qweight": packed(codes, bits).T,
        "qzeros": packed((zeros if v2 else zeros - 1).T % 2**bits, bits),
        "scales": scales.T,
        "g_idx": g_idx.int(),
    }
    return tensors, (codes - zeros[:, g_idx]) * scales.float()[:, g_idx]


def pack_quantized(shape, bits=4, group=128, symmetric=True, dtype=torch.bfloat16, shuffled=False):
    codes, zeros, scales = integers(shape, bits, group, symmetric, dtype)
    g_idx = (torch.randperm(shape[1]) if shuffled else torch.arange(shape[1])) // group
    tensors = {
        "weight_packed": packed(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(shape),
    }
    if not symmetric:
        tensors["weight_zero_point"] = packed(zeros.T, bits).T
    if shuffled:
        tensors["weight_g_idx"] = g_idx.int()
    return tensors, (codes - zeros[:, g_idx]) * scales.float()[:, g_idx]


def int_quantized(shape, symmetric=True):
    codes, zeros, scales = integers(shape, 8, shape[1], symmetric, torch.bfloat16)
    tensors = {"weight": (codes - 128).to(torch.int8), "weight_scale": scales, "input_scale": torch.ones(1)}
    if not symmetric:
        tensors["weight_zero_point"] = (zeros - 128).to(torch.int8)
    return tensors, (codes - zeros) * scales.float()


def fp8(shape, block=(128, 128), name="weight_scale_inv", view=None, dtype=torch.float32):
    """A size of 0 in `block` is the whole length. `view` reshapes the scales."""
    block = [size or length for size, length in zip(block, shape, strict=True)]
    codes = (torch.randn(shape) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    codes.view(torch.uint8)[0, :127] = torch.arange(127)[: shape[1]]  # every magnitude
    scales = ((torch.rand(grid_of(shape, block)) + 0.5) * 5e-4).to(dtype)
    inputs = "activation_scale" if name.endswith("inv") else "input_scale"
    tensors = {"weight": codes, name: view(scales) if view else scales, inputs: torch.tensor(0.1)}
    return tensors, codes.float() * spread(scales, shape, block)


def fp4(shape, kind):
    codes = torch.randint(0, 16, shape)
    stored = packed(codes, 4).view(torch.uint8)
    if kind == "mx":
        powers = torch.randint(119, 123, grid_of(shape, (1, 32)), dtype=torch.uint8)
        scales = spread(2.0 ** (powers.float() - 127), shape, (1, 32))
        return {"weight_packed": stored, "weight_scale": powers}, FP4[codes] * scales
    sub_scales = (torch.rand(grid_of(shape, (1, 16))) * 448).to(torch.float8_e4m3fn)
    scales = spread(sub_scales, shape, (1, 16))
    if kind == "modelopt":
        whole = torch.tensor(6.7e-5)
        tensors = {"weight": stored, "weight_scale_2": whole, "input_scale": torch.tensor(0.1)}
        return tensors | {"weight_scale": sub_scales}, FP4[codes] * (scales * whole)
    whole = torch.tensor([16384.0])  # a power of two, since we multiply by its inverse
    tensors = {"weight_packed": stored, "weight_global_scale": whole, "input_global_scale": torch.ones(1)}
    return tensors | {"weight_scale": sub_scales}, FP4[codes] * (scales / whole)


def stacked(make_layer, count, *keys):
    """Those tensors of a layer for each expert, and then the weights."""
    tensors, weights = zip(*(make_layer() for _ in range(count)), strict=True)
    return *(torch.stack([it[key] for it in tensors]) for key in keys), torch.stack(weights)


def mxfp4_stack(weight):
    count, inputs, outputs = weight.shape
    codes, scales, floats = stacked(
        lambda: fp4((outputs, inputs), "mx"), count, "weight_packed", "weight_scale"
    )
    return {"_blocks": codes.view(count, outputs, -1, 16), "_scales": scales}, floats.mT


def save_with_stacks(model, folder, config, make_stack):
    """Gives a model new experts, and saves it with them quantised. `config` is the quantization_config."""
    torch.manual_seed(0)
    stored = {}
    for name, weight in model.state_dict().items():
        tensors = {"": weight}
        if weight.ndim == 3:
            tensors, floats = make_stack(weight)
            weight.copy_(floats)
        stored |= {name + ending: it.contiguous() for ending, it in tensors.items()}
    folder.mkdir(exist_ok=True)
    settings = model.config.to_dict() | {
        "architectures": [type(model).__name__],
        "quantization_config": config,
    }
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(stored, folder / "model.safetensors")
    return folder
