"""Seeded random models of the families with recurrent layers, and Qwen3.5's prediction layer."""

import copy
import functools

import pytest
import torch
from safetensors.torch import load_file, save_file

import decoder_models
from tiny_models import byte_tokenizer, randomise

_QWEN = {
    "num_hidden_layers": 4,
    "head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [1, 1, 1],
        "mrope_interleaved": True,
    },
}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 60}
_LFM2 = {
    "num_hidden_layers": 4,
    "layer_types": ["conv", "conv", "full_attention", "conv"],
    "norm_eps": 0.02,
    "intermediate_size": 100,
    "block_ffn_dim_multiplier": 1.1,
    "block_multiple_of": 7,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}

# As decoder_models.CASES. Qwen's are named by their value heads a key head.
CASES = {
    "qwen3.5-1": ("qwen3_5_text", _QWEN | {"linear_num_value_heads": 3, "tie_word_embeddings": True}),
    "qwen3.5-2": (
        "qwen3_5_text",
        _QWEN | {"linear_num_value_heads": 6},
        "qwen3_5",
        {"vision_config": _VISION | {"patch_size": 2, "num_position_embeddings": 4}},
    ),
    "qwen3.5-3": ("qwen3_5_text", _QWEN | {"linear_num_key_heads": 2, "linear_num_value_heads": 6}),
    "lfm2": ("lfm2", _LFM2),
    "lfm2-vision": ("lfm2", _LFM2, "lfm2_vl", {"vision_config": _SIGLIP, "projector_hidden_size": 8}),
}
PREDICTING = ["qwen3.5-1", "qwen3.5-2"]


def variant(case, head="CausalLM", **changes):
    text_type, settings, *whole = CASES[case]
    model = decoder_models.build(text_type, settings | changes, *whole, head=head)
    for name, weight in model.named_parameters():
        if name.endswith(
            "A_log"
        ):  # from heads that remember for thousands of tokens to some that forget at once
            weight.copy_(torch.linspace(-8, 1, len(weight)))
    return model


class Predictor(torch.nn.Module):
    """transformers has no such module. This follows llama.cpp's graph, under the checkpoints' names."""

    def __init__(self, model):
        super().__init__()
        text = model.get_decoder()
        attending = text.config.layer_types.index("full_attention")
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            copy.deepcopy(text.norm) for _ in range(3)
        )
        self.fc = torch.nn.Linear(2 * text.config.hidden_size, text.config.hidden_size, bias=False)
        self.layers = torch.nn.ModuleList([copy.deepcopy(text.layers[attending])])
        randomise(self, seed=1)

    def forward(self, model, hidden, next_ids):
        """Its own hidden states, from which the model's head makes logits."""
        text, length = model.get_decoder(), next_ids.shape[1]
        halves = [self.pre_fc_norm_embedding(text.embed_tokens(next_ids)), self.pre_fc_norm_hidden(hidden)]
        x = self.fc(torch.cat(halves, -1))
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        return self.norm(self.layers[0](x, text.rotary_emb(x, torch.arange(length)[None]), mask))


def save(model, folder, predictor=None):
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.unk_token = tokenizer.pad_token  # or Qwen's class adds one
    tokenizer.save_pretrained(folder)
    if predictor:
        path = folder / "model.safetensors"
        save_file(load_file(path) | predictor.state_dict(prefix="mtp."), path)
    return folder


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """saved(case): a folder and its model, made once. Leave them unchanged."""

    @functools.cache
    def make(case):
        model = variant(case)
        return save(
            model, tmp_path_factory.mktemp(case), Predictor(model) if case in PREDICTING else None
        ), model

    return make
