"""Seeded random models with vision towers, and what transformers takes for images that need no resizing."""

import copy
import functools
import json
import re
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import decoder_models
import expert_models
import recurrent_models
from tiny_models import byte_tokenizer

SPECIAL = [
    *("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
    *("<start_of_image>", "<image_soft_token>", "<end_of_image>", "<|image>", "<|image|>", "<image|>"),
    *("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
    *("<image>", "<fake_token_around_image>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]
FIRST_SPECIAL = 301
VOCABULARY = FIRST_SPECIAL + len(SPECIAL) + 1  # Qwen3.5's tokenizer class adds a token
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{% if message.content is string %}"
    "{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}</s>\n"
    "{% endfor %}<s>assistant\n"
)


def token(name):
    return FIRST_SPECIAL + SPECIAL.index(name)


def noise(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def levels(image):
    """[channel, row, column], from -1 to 1."""
    return torch.tensor(np.asarray(image)).permute(2, 0, 1) / 127.5 - 1


def squares(image, side):
    """[row, column, channel, side, side]"""
    return levels(image).unfold(1, side, side).unfold(2, side, side).permute(1, 2, 0, 3, 4)


# Each of these gives the text that stands for each image, and the images' inputs.
def qwen_inputs(config, images):
    patches = [squares(image, config.vision_config.patch_size) for image in images]
    cells = [it.unflatten(1, (-1, 2)).unflatten(0, (-1, 2)).transpose(1, 2).flatten(0, 3) for it in patches]
    return [f"<|vision_start|>{'<|image_pad|>' * (len(it) // 4)}<|vision_end|>" for it in cells], {
        "pixel_values": torch.cat(cells)[:, :, None].repeat(1, 1, 2, 1, 1).flatten(1),
        "image_grid_thw": torch.tensor([[1, *it.shape[:2]] for it in patches]),
    }


def gemma3_inputs(config, images):
    text = f"\n\n<start_of_image>{'<image_soft_token>' * config.mm_tokens_per_image}<end_of_image>\n\n"
    return [text] * len(images), {"pixel_values": torch.stack([levels(image) for image in images])}


def gemma4_inputs(config, images):
    """All have as many patches, so none is padded."""
    cell = config.vision_config.patch_size * 3
    patches = [squares(image, cell // 3 if config.model_type == "gemma4" else cell) for image in images]
    places = [torch.cartesian_prod(*map(torch.arange, it.shape[:2])).flip(1) for it in patches]
    return [f"<|image>{'<|image|>' * (it.width * it.height // cell**2)}<image|>" for it in images], {
        "pixel_values": torch.stack([it.permute(0, 1, 3, 4, 2).flatten(2).flatten(0, 1) for it in patches])
        / 2
        + 0.5,
        "image_position_ids": torch.stack(places),
    }


def mistral_inputs(config, images):
    cell, sizes = 2 * config.vision_config.patch_size, torch.tensor([image.size[::-1] for image in images])
    pixels = torch.zeros(len(images), 3, *sizes.max(0).values)
    for padded, image in zip(pixels, images, strict=True):
        padded[:, : image.height, : image.width] = levels(image)
    rows = [["[IMG]" * (image.width // cell)] * (image.height // cell) for image in images]
    return ["[IMG_BREAK]".join(it) + "[IMG_END]" for it in rows], {
        "pixel_values": pixels,
        "image_sizes": sizes,
    }


def smolvlm_inputs(config, images):
    side, texts, views = config.vision_config.image_size, [], []
    cells = "<image>" * (side // config.vision_config.patch_size // config.scale_factor) ** 2
    for image in images:
        tiles = squares(image, side)
        views += [*tiles.flatten(0, 1), levels(image.resize((side, side), Image.LANCZOS))]
        rows = [
            "".join(
                f"<fake_token_around_image><row_{row + 1}_col_{it + 1}>{cells}"
                for it in range(tiles.shape[1])
            )
            for row in range(len(tiles))
        ]
        texts.append(
            "\n".join(rows) + f"\n\n<fake_token_around_image><global-img>{cells}<fake_token_around_image>"
        )
    return texts, {"pixel_values": torch.stack(views)[None]}


class Case(NamedTuple):
    text_type: str
    text: dict
    whole_type: str
    whole: dict
    processor: dict
    marker: str  # what the template writes for an image
    sizes: list  # of two images, in pixels
    inputs: object


def _rope(**more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, **more}}


def _qwen(text_type, text, whole_type, tower, patches):
    tower = {"hidden_size": 36, "intermediate_size": 45, "num_heads": 3, "out_hidden_size": 60} | tower
    whole = {"vision_config": tower, "image_token_id": token("<|image_pad|>"), "video_token_id": 0}
    whole |= {
        "vision_start_token_id": token("<|vision_start|>"),
        "vision_end_token_id": token("<|vision_end|>"),
    }
    processor = {"patch_size": tower["patch_size"], "size": {"shortest_edge": 64, "longest_edge": 1 << 20}}
    sizes = [(rows * tower["patch_size"], columns * tower["patch_size"]) for rows, columns in patches]
    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    return Case(text_type, text, whole_type, whole, processor, marker, sizes, qwen_inputs)


def _gemma4(case, changes, whole_type, tower):
    text_type, text, *_ = (decoder_models.CASES | expert_models.CASES)[case]
    whole = {
        "vision_config": tower | {"patch_size": 2},
        "image_token_id": token("<|image|>"),
        "audio_config": None,
    }
    if whole_type == "gemma4_unified":
        whole["audio_config"] = {"audio_embed_dim": 8}
    processor = {"max_soft_tokens": 15, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    sizes = [(18, 30), (30, 18)]
    return Case(text_type, text | changes, whole_type, whole, processor, "<|image|>", sizes, gemma4_inputs)


def _smolvlm(whole_type, patches, scale_factor):
    side = 2 * patches
    whole = {
        "vision_config": _TOWER | {"hidden_size": 33, "patch_size": 2, "image_size": side},
        "scale_factor": scale_factor,
    }
    whole |= {"image_token_id": token("<image>"), "pad_token_id": 1}
    processor = {"size": {"longest_edge": 2 * side}, "max_image_size": {"longest_edge": side}}
    sizes = [(side, 2 * side), (2 * side, 2 * side)]
    return Case("llama", _rope(), whole_type, whole, processor, "<image>", sizes, smolvlm_inputs)


_TOWER = {"hidden_size": 36, "intermediate_size": 45, "num_hidden_layers": 3, "num_attention_heads": 3}
# A GGUF file's images have at least 65,536 pixels, so these patches are large.
_QWEN3_TOWER = {"depth": 3, "patch_size": 36, "num_position_embeddings": 25}
_QWEN3_VL = {"num_hidden_layers": 3, "head_dim": 20} | _rope(mrope_section=[6, 2, 2], mrope_interleaved=True)
_DEEP_TOWER = _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 3, "head_dim": 16, "position_embedding_size": 64}
CASES = {
    "qwen3.5": _qwen(*recurrent_models.CASES["qwen3.5-2"][:3], _QWEN3_TOWER, [(4, 14), (14, 4)]),
    "qwen3.5-moe": _qwen(*expert_models.CASES["qwen3.5-moe"][:3], _QWEN3_TOWER, [(6, 10), (10, 6)]),
    "qwen3-vl": _qwen("qwen3_vl_text", _QWEN3_VL, "qwen3_vl", _DEEP_TOWER, [(6, 10), (14, 4)]),
    "qwen2.5-vl": _qwen(
        "qwen2_5_vl_text",
        _rope(mrope_section=[1, 2, 2]),
        "qwen2_5_vl",
        {"depth": 4, "patch_size": 14, "fullatt_block_indexes": [1, 3]},
        [(6, 10), (18, 12)],
    ),
    "gemma3": Case(
        *decoder_models.CASES["gemma3"],
        "gemma3",
        {
            "vision_config": _TOWER | {"patch_size": 3, "image_size": 24},
            "mm_tokens_per_image": 16,
            "image_token_index": token("<image_soft_token>"),
        },
        {"size": {"height": 24, "width": 24}, "image_seq_length": 16},
        "<start_of_image>",
        [(24, 24)] * 2,
        gemma3_inputs,
    ),
    "gemma4-small": _gemma4(
        "gemma4-small",
        {"vocab_size_per_layer_input": VOCABULARY},
        "gemma4",
        _GEMMA4_TOWER | {"use_clipped_linears": True},
    ),
    "gemma4-moe": _gemma4(
        "gemma4-moe",
        {"use_bidirectional_attention": "vision"},
        "gemma4",
        _GEMMA4_TOWER | {"standardize": True},
    ),
    "gemma4-unified": _gemma4(
        "gemma4-unified",
        {},
        "gemma4_unified",
        {"mm_embed_dim": 60, "mm_posemb_size": 24, "output_proj_dims": 60},
    ),
    "mistral3": Case(
        *decoder_models.CASES["ministral3"],
        "mistral3",
        {
            "vision_config": _TOWER
            | {"model_type": "pixtral", "patch_size": 3, "image_size": 60, "hidden_act": "silu"},
            "image_token_index": token("[IMG]"),
            "tie_word_embeddings": False,
        },
        {"size": {"longest_edge": 60}, "patch_size": 3},
        "[IMG]",
        [(18, 30), (42, 12)],
        mistral_inputs,
    ),
    "smolvlm": _smolvlm("idefics3", 8, 4),
    "smolvlm2": _smolvlm("smolvlm", 27, 9),
}


def build(name):
    case = CASES[name]
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 1024}
    model = decoder_models.build(
        case.text_type, case.text | sizes, case.whole_type, copy.deepcopy(case.whole)
    )
    if "moe" in name:
        model.set_experts_implementation("eager")
    generator = torch.Generator().manual_seed(0)
    for path, tensor in model.state_dict().items():
        if tensor.ndim > 3:
            tensor.normal_(0, tensor[0].numel() ** -0.5, generator=generator)
        elif path.endswith(("put_min", "put_max")) and "layers.0" in path:
            tensor.uniform_(0.7, 1.7, generator=generator).mul_(1 if path.endswith("max") else -1)
        elif path.endswith(("std_bias", "std_scale")):
            tensor.normal_(1, 0.5, generator=generator)
    return model


def tokenizer_of(name):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL})
    tokenizer.chat_template = TEMPLATE.replace("MARKER", CASES[name].marker)
    return tokenizer


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """saved(case): a folder and its model, made once. Leave them unchanged."""

    @functools.cache
    def make(name):
        model, folder = build(name), tmp_path_factory.mktemp(name)
        model.save_pretrained(folder)
        if name == "gemma3":  # as it was published, and as llama.cpp's converter wants it
            weights = load_file(folder / "model.safetensors").items()
            renamed = {re.sub(r"tower\.(vision_model\.)?", "tower.vision_model.", k): v for k, v in weights}
            save_file(renamed, folder / "model.safetensors")
        tokenizer_of(name).save_pretrained(folder)
        settings = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3} | CASES[name].processor
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
        return folder, model

    return make


def inputs_of(name, model, messages):
    """What transformers' processor would give."""
    case, tokenizer = CASES[name], tokenizer_of(name)
    images = [part["image"] for it in messages for part in it["content"] if "image" in part]
    texts, inputs = case.inputs(model.config, images)
    pieces = tokenizer.apply_chat_template(messages, tokenize=False).split(case.marker)
    text = "".join(piece + image for piece, image in zip(pieces, [*texts, ""], strict=True))
    ids = torch.tensor([tokenizer.encode(text)])
    if name.startswith(("qwen", "gemma")):
        types = "token_type_ids" if name == "gemma3" else "mm_token_type_ids"
        inputs[types] = (ids == model.config.image_token_id).int()
    return inputs | {"input_ids": ids, "pixel_values": inputs["pixel_values"].to(model.dtype)}
