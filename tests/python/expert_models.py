"""Seeded random mixtures of experts. No count or width is a multiple of another."""

import functools

import pytest

import decoder_models
import recurrent_models
from recurrent_models import Predictor, save

_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
_QWEN = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
_SHARED = _QWEN | {"shared_expert_intermediate_size": 45}
_LOCAL = {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 37}
_, _DELTA, _, _TOWER = recurrent_models.CASES["qwen3.5-2"]
_DELTA = _DELTA | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}

# As decoder_models.CASES.
CASES = {
    "qwen3-moe": ("qwen3_moe", _QWEN | _ROPE | {"head_dim": 14, "norm_topk_prob": True}),
    "qwen2-moe": ("qwen2_moe", _SHARED | _ROPE),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA | _SHARED, "qwen3_5_moe", _TOWER),
    "qwen3-next": (
        "qwen3_next",
        _DELTA | _SHARED | {"rope_parameters": _ROPE["rope_parameters"] | {"partial_rotary_factor": 0.25}},
    ),
    "gpt-oss": (
        "gpt_oss",
        _LOCAL
        | {
            "head_dim": 14,
            "sliding_window": 9,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 500.0,
                "factor": 8.0,
                "beta_fast": 4.0,
                "beta_slow": 1.0,
                "truncate": False,
                "original_max_position_embeddings": 32,
            },
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        decoder_models.CASES["gemma4-large"][1]
        | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 37}
        | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "mixtral": ("mixtral", _LOCAL | _ROPE | {"head_dim": 14}),
    "granite-moe": ("granitemoe", decoder_models.CASES["granite3"][1] | _LOCAL | {"mlp_bias": False}),
}
PREDICTING = ["qwen3.5-moe", "qwen3-next"]


def variant(case, towers=True, **changes):
    text_type, settings, *whole = CASES[case]
    model = decoder_models.build(text_type, settings | changes, *whole * towers)
    model.set_experts_implementation("eager")  # the others want aligned shapes
    for name, weight in model.named_parameters():
        if text_type == "gpt_oss" and name.endswith("gate_up_proj"):
            weight *= 4  # so that some outputs pass its limit
        if name.endswith("router.scale"):
            weight *= len(weight) ** 0.5  # Gemma divides by this
    return model


def resized(case, hidden, width, **changes):
    """With experts of this width, whatever the family calls it."""
    key = "moe_intermediate_size" if "moe_intermediate_size" in CASES[case][1] else "intermediate_size"
    return variant(case, **{"hidden_size": hidden, key: width} | changes)


def routers(model):
    """Each sparse layer's module that chooses. Its last output is the chosen experts."""
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """saved(case): a folder, as the family is published, and its model, made once. Leave them unchanged."""

    @functools.cache
    def make(case):
        model = variant(case)
        predictor = Predictor(model) if case in PREDICTING else None
        return save(model, tmp_path_factory.mktemp(case), predictor), model

    return make
