"""The gate for random models, at the widths, formats, batch sizes and tiers that the benchmarks time.

It needs no network, and runs the oracle on CUDA if there is one. Narrow it with -k, as in -k "8b and q4".
"""

import os

import numpy as np
import pytest
import torch

import expert_models
import gates
import plancha
import tiny_models
from optimum.grilly.export import save_folder
from optimum.grilly.utils import load_weights
from oracle import cast, load
from quantised_layers import mxfp4_stack, save_with_stacks

pytestmark = pytest.mark.slow

ORACLE_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT = 128 if torch.cuda.is_available() else 16  # an oracle on the CPU would take minutes over 32 x 128
NEW_TOKENS = 4
VOCABULARY = 4096


def widths(hidden, inner, heads, **more):
    names = {"hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads}
    return names | {"max_position_embeddings": 512} | more


MODELS = {
    "8b": ("llama", widths(4096, 14336, 32, num_key_value_heads=8, head_dim=128)),
    "1b": ("llama", widths(2048, 8192, 32, num_key_value_heads=8, head_dim=64, tie_word_embeddings=True)),
    "smollm2": ("llama", widths(576, 1536, 9, num_key_value_heads=3, head_dim=64, tie_word_embeddings=True)),
    "gpt2": ("gpt2", {"n_embd": 768, "n_head": 12, "n_positions": 512}),
    "t5": (
        "t5",
        {"d_model": 768, "d_kv": 64, "d_ff": 2048, "num_heads": 12, "feed_forward_proj": "gated-gelu"},
    ),
    "minilm": ("bert", widths(384, 1536, 12)),
    "bert": ("bert", widths(768, 3072, 12)),
}
# Of expert_models.py's families. The count of experts is cut where the oracle must fit in a host's memory.
SHRINK = 1 if torch.cuda.is_available() else 8
MIXTURES = {
    "qwen3-30b": (
        "qwen3-moe",
        widths(2048, 768, 32, num_key_value_heads=4, head_dim=128, num_hidden_layers=1)
        | {"num_experts": 128 // SHRINK, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
    "qwen3.5-35b": (
        "qwen3.5-moe",
        widths(2048, 512, 16, num_key_value_heads=2, head_dim=256, shared_expert_intermediate_size=512)
        | {"num_experts": 256 // SHRINK, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    ),
    "gpt-oss-20b": (
        "gpt-oss",
        widths(2880, 2880, 64, num_key_value_heads=8, head_dim=64, num_hidden_layers=1, sliding_window=128)
        | {"num_local_experts": max(32 // SHRINK, 6), "num_experts_per_tok": 4},
    ),
    "gemma-4-26b": (
        "gemma4-moe",
        widths(2816, 2112, 16, num_key_value_heads=8, head_dim=256, global_head_dim=512, sliding_window=1024)
        | {"num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
        | {"num_experts": 128 // SHRINK, "top_k_experts": 8, "moe_intermediate_size": 704},
    ),
}
CASES = [
    *((name, "mxfp4" if name == "gpt-oss-20b" else "q4_k_m") for name in MIXTURES),
    ("8b", "q4_k_m"),
    ("1b", "q4_k_m"),
    ("1b", "q4_0"),
    ("1b", "q8_0"),
    *((name, "f16") for name in MODELS),
]
TIERS = [
    pytest.param(found, tier, id=f"{found['id']}-{tier}")
    for found in plancha.devices()
    if found["id"].startswith(tuple(os.environ.get("PLANCHA_TEST_DEVICE", "").split(",")))
    for tier in (
        found["tiers"][-1:] if found["id"] == "cpu" else found["tiers"]
    )  # the CPU is timed at its best
]


def add_outliers(model):
    """As in trained models: a few channels of the residual stream are huge, and others leave each norm so."""
    model.get_input_embeddings().weight[:, [7, 200]] *= 20
    gemma = "gemma4" in model.config.model_type
    for name, weight in model.named_parameters():
        if gemma and name.endswith("q_norm.weight"):  # as T5 does, below
            weight /= len(weight) ** 0.5
        elif gemma and ".post_" in name:  # these norms follow each other, and would leave only two channels
            continue
        elif weight.shape == (model.config.hidden_size,) and name.endswith("weight"):
            weight[[7, 200]] /= 4
            weight[[70, 301]] *= 8
        elif name.endswith(".q.weight"):  # T5 leaves attention's scale to its weights
            weight /= 8
    # Rounding decides a near tie for a router's last place, as in bfloat16, so that must weigh little.
    for router in expert_models.routers(model):
        getattr(router, "proj", router).weight *= 4


def build(name):
    if name in MODELS:
        family, config = MODELS[name]
        return tiny_models.build(family, vocab_size=VOCABULARY, **config)
    case, config = MIXTURES[name]
    return expert_models.variant(case, towers=False, vocab_size=VOCABULARY, rms_norm_eps=1e-6, **config)


class Case:
    def __init__(self, name, weight_format, folder):
        with torch.device(ORACLE_DEVICE):
            model = build(name)
        add_outliers(model)
        model = cast(model, torch.float16)
        self.oracle, self.path, self.quantised = cast(model, torch.float32), folder, weight_format != "f16"
        if weight_format == "mxfp4":
            self.path = save_with_stacks(self.oracle, folder, {"quant_method": "mxfp4"}, mxfp4_stack)
        else:
            model.save_pretrained(folder)
        if weight_format.startswith("q"):
            self.path = folder / "model.gguf"
            save_folder(self.path, folder, quantize=weight_format)
            stored = load_weights(self.path)
            for key, weight in self.oracle.named_parameters():
                weight.copy_(torch.from_numpy(stored[key]))
        self.bfloat16 = cast(self.oracle, torch.bfloat16)

    def check(self, ours, pick, **inputs):
        """`pick` takes the part of the oracle's first output that `ours` stands for."""
        inputs = {name: torch.as_tensor(value, device=ORACLE_DEVICE) for name, value in inputs.items()}
        oracle, bfloat16 = (
            pick(model(**inputs)[0]).float().cpu().numpy() for model in (self.oracle, self.bfloat16)
        )
        errors = [gates.relative_error(run, oracle) for run in (ours, bfloat16)]
        print("{}: error {:.1e}, bfloat16's {:.1e}".format(ours.shape, *errors))
        gates.assert_like_bfloat16(ours, oracle, bfloat16, self.quantised)
        return oracle


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def case(request, tmp_path_factory):
    torch.set_float32_matmul_precision("highest")
    folder = tmp_path_factory.mktemp("timed")
    yield Case(*request.param, folder)
    for file in folder.iterdir():
        file.unlink()


def random_ids(*shape):
    return tiny_models.random_ids(*shape, seed=shape[0], vocabulary=VOCABULARY).numpy()


def check_decode(case, model, batch):
    prompts, options = random_ids(batch, PROMPT), {"max_new_tokens": NEW_TOKENS, "eos_token_id": []}
    sequences = model.generate(prompts, **options)  # as timed: chosen on the device, with steps run ahead
    steps = []

    def record_and_follow(so_far, scores):
        steps.append(scores)
        return np.where(np.arange(VOCABULARY) == sequences[:, so_far.shape[1], None], 0.0, -np.inf)

    model.generate(prompts, **options, logits_processor=[record_and_follow])
    ours, inputs = np.stack(steps, 1), {"input_ids": sequences[:, :-1]}
    if case.oracle.config.is_encoder_decoder:
        inputs = {"input_ids": prompts, "decoder_input_ids": sequences[:, :-1]}
    oracle = case.check(ours, lambda logits: logits[:, -NEW_TOKENS:], **inputs)
    chosen = np.take_along_axis(oracle, sequences[:, -NEW_TOKENS:, None], 2)[..., 0]
    assert (oracle.max(2) - chosen <= 2 * abs(ours - oracle).max()).all(), (
        "a token is worse than the error explains"
    )


def check_texts(case, model, lengths):
    ids = random_ids(len(lengths), max(lengths))
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    case.check(
        model(ids, mask)[0][mask],
        lambda states: states[torch.as_tensor(mask)],
        input_ids=ids,
        attention_mask=mask,
    )


@pytest.mark.parametrize(("found", "tier"), TIERS)
def test_gate(case, found, tier):
    config = case.oracle.config
    if found["kind"] == "software GPU" and config.hidden_size > 768:
        pytest.skip("too wide for a software driver")
    model = load(case.path, case.oracle, device=found["id"], tier=tier, prompt_lookup=False)
    if config.model_type == "bert":
        check_texts(case, model, [16])
        check_texts(case, model, range(16, 257, 240 // (PROMPT // 4)))
        return
    if not config.is_encoder_decoder:
        check_texts(case, model, [512])
    for batch in 1, 8, 32:
        check_decode(case, model, batch)
