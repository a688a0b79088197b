"""Gemma, Phi, Granite, Ministral, SmolLM3 and Muse Glimmer against transformers."""

import copy
import json

import pytest
import torch

import decoder_models
import gates
import plancha
from decoder_models import CASES, save, variant
from optimum import grilly
from optimum.grilly.utils import load_weights
from oracle import assert_same_generation, cast, edited
from tiny_models import byte_tokenizer, random_ids

saved = decoder_models.saved
each_case = pytest.mark.parametrize("case", CASES)


def load(source, device="cpu", **options):
    return grilly.GrillyModelForCausalLM.from_pretrained(source, device=device, **options)


def assert_same_logits(source, oracle, device="cpu", length=100):
    ids = random_ids(2, length)
    gates.assert_float32(load(source, device, dtype="float32")(ids).logits, oracle(input_ids=ids).logits)


def assert_same_states(ours, theirs):
    for pair in zip(ours.hidden_states, theirs.hidden_states, strict=True):
        gates.assert_float32(*pair)


@each_case
@pytest.mark.slow_on_vulkan(["gemma4-small"])
def test_logits_and_hidden_states(saved, device, case):
    folder, oracle = saved(case)
    model = load(folder, device)
    for length in 21, 100:  # on each side of the lengths at which Phi and Ministral change
        inputs = {"input_ids": random_ids(2, length), "output_hidden_states": True}
        ours, theirs = model(**inputs), oracle(**inputs)
        gates.assert_float32(ours.logits, theirs.logits)
        assert_same_states(ours, theirs)


@each_case
@pytest.mark.slow_on_vulkan
def test_chunks_equal_one_pass(saved, device, case):
    folder, oracle = saved(case)
    model, ids = load(folder, device), random_ids(2, 150)
    past, logits = None, []
    for part in ids.split([70, 1, 1, 3, 41, 34], dim=1):
        output = model(part, past_key_values=past)
        past = output.past_key_values
        logits.append(output.logits)
    gates.assert_float32(torch.cat(logits, 1), oracle(input_ids=ids).logits)


def assert_several_turns(folder, oracle, device):
    model, history = load(folder, device), random_ids(1, 45)
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, "no_repeat_ngram_size": 1}
    for turn in range(3):
        # Without a mask, transformers would hide a pad token that an earlier turn wrote.
        assert_same_generation(model, oracle, history, attention_mask=torch.ones_like(history), **options)
        history = torch.cat([model.generate(history, **options), random_ids(1, 27, seed=turn + 1)], 1)
    assert model.info()["metrics"]["cached_tokens"] > 0


@each_case
@pytest.mark.slow_on_vulkan(["muse-glimmer"])
def test_several_turns(saved, device, case):
    assert_several_turns(*saved(case), device)


def assert_like_bfloat16(model, folder, device):
    narrow = cast(model, torch.bfloat16)
    oracle, ids = cast(narrow, torch.float32), random_ids(2, 100)
    ours = load(save(narrow, folder), device)
    expected, theirs = oracle(input_ids=ids).logits, narrow(input_ids=ids).logits
    past = ours(ids[:, :-1])
    last = ours(ids[:, -1:], past_key_values=past.past_key_values)
    gates.assert_like_bfloat16(past.logits, expected[:, :-1], theirs[:, :-1])
    gates.assert_like_bfloat16(last.logits, expected[:, -1:], theirs[:, -1:])


@each_case
@pytest.mark.slow_on_vulkan
def test_16_bit_checkpoints(saved, device, tmp_path, case):
    assert_like_bfloat16(saved(case)[1], tmp_path, device)


@pytest.mark.slow_on_vulkan
def test_a_residual_past_the_range_of_float16(device, tmp_path):
    model = variant("gemma3")
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight *= 3e4
        layer.post_feedforward_layernorm.weight *= 3e4
    assert model(random_ids(1, 20), output_hidden_states=True).hidden_states[1].abs().max() > 65504
    assert_like_bfloat16(model, tmp_path, device)


@pytest.mark.slow_on_vulkan
def test_heads_of_256_and_512(device, tmp_path):
    model = variant("gemma4-large", head_dim=256, global_head_dim=512, num_attention_heads=2)
    for layer in model.model.layers:  # as trained ones do, since nothing else scales the scores
        layer.self_attn.q_norm.weight /= layer.self_attn.head_dim**0.5 / 2
    assert_same_logits(save(model, tmp_path / "wide"), model, device)
    assert_like_bfloat16(model, tmp_path / "narrow", device)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("gemma2", {"query_pre_attn_scalar": 5, "attn_logit_softcapping": None, "attention_bias": True}),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"], "final_logit_softcapping": None}),
        (
            "gemma3",
            {"query_pre_attn_scalar": 5, "final_logit_softcapping": 4.0, "tie_word_embeddings": False},
        ),
        ("gemma4-large", {"attention_bias": True, "num_kv_shared_layers": 1, "hidden_activation": "silu"}),
        ("granite4", {"position_embedding_type": "nope", "shared_intermediate_size": 31}),
        ("ministral3", {"sliding_window": 9}),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 0, 1], "use_sliding_window": True, "sliding_window": 9}),
        ("muse-glimmer", {"post_norm_eps": 0.2, "layer_rope_theta": [500.0, 0, 500.0, 0, 500.0]}),
    ],
    ids=str,
)
def test_other_settings(tmp_path, case, changes):
    model = variant(case, **changes)
    assert_same_logits(save(model, tmp_path), model)


def test_a_reply_that_passes_longropes_original_length(saved):
    folder, oracle = saved("phi4-mini")
    ids, options = random_ids(1, 25), {"min_new_tokens": 24, "do_sample": False, "no_repeat_ngram_size": 1}
    assert_same_generation(load(folder), oracle, ids, **options)


def test_ministral_with_a_window_on_some_layers(tmp_path):
    kinds = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 9, "head_dim": 14}
    model = decoder_models.build("ministral", kinds)
    assert_same_logits(save(model, tmp_path), model)


@pytest.mark.parametrize(
    ("case", "remove", "config"),
    [
        (
            "gemma3",
            ["rope_parameters", "layer_types", "tie_word_embeddings", "hidden_activation"],
            {
                "rope_theta": 900.0,
                "rope_local_base_freq": 70.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "sliding_window_pattern": 6,
            },
        ),
        ("gemma4-large", ["per_layer_config"], {"global_head_dim": 26, "num_global_key_value_heads": 1}),
        (
            "phi4-mini",
            ["rope_parameters"],
            {
                "rope_theta": 500.0,
                "partial_rotary_factor": 0.75,
                "rope_scaling": {
                    "type": "su",
                    "short_factor": [1.0, 1.2, 1.5, 1.9, 2.4],
                    "long_factor": [1.1, 2.0, 3.5, 5.0, 8.0],
                },
            },
        ),
        ("granite4", [], {"layer_types": ["attention"] * 2}),
        ("smollm3", ["no_rope_layers", "layer_types"], {}),
        ("gemma2", ["layer_types"], {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_keys_as_published_files_have_them(saved, tmp_path, case, remove, config):
    folder, oracle = saved(case)
    assert_same_logits(edited(folder, tmp_path, config, remove), oracle)


@pytest.mark.parametrize(
    ("inner", "head"), [("model.language_model.", ""), ("language_model.model.", "language_model.")]
)
def test_either_order_of_prefixes_and_prediction_heads(saved, tmp_path, inner, head):
    folder, oracle = saved("ministral3-vision")
    weights = {
        name.replace("model.language_model.", inner).replace("lm_head", head + "lm_head"): weight
        for name, weight in oracle.state_dict().items()
    }
    weights["mtp.fc.weight"] = torch.ones(3, 3)
    assert_same_logits(edited(folder, tmp_path, weights=lambda _: weights), oracle)


def test_a_model_with_towers_shows_its_text_sizes_and_exports_to_a_folder(saved, tmp_path):
    folder, oracle = saved("gemma3-vision")
    model = load(folder)
    assert (model.config.hidden_size, model.config.vocab_size) == (60, 301)
    model.save_pretrained(tmp_path)
    assert_same_logits(tmp_path, oracle)


def test_a_model_with_towers_stops_at_the_end_token_of_its_text_config(saved, tmp_path):
    folder, _ = saved("gemma3-vision")
    first = plancha.LLM(folder, device="cpu").generate("Hi", max_new_tokens=3).tokens[0]
    text = json.loads((folder / "config.json").read_text())["text_config"] | {"eos_token_id": first}
    folder = edited(folder, tmp_path, {"text_config": text}, remove=["eos_token_id"])
    (folder / "generation_config.json").unlink()
    assert plancha.LLM(folder, device="cpu").generate("Hi", max_new_tokens=3).finish_reason == "stop"


@pytest.mark.parametrize("case", ["gemma2", "granite3"])
def test_without_its_head(saved, case):
    folder, oracle = saved(case)
    inputs = {"input_ids": random_ids(2, 30), "output_hidden_states": True}
    assert_same_states(
        grilly.GrillyModel.from_pretrained(folder, device="cpu")(**inputs), oracle.model(**inputs)
    )


BIDIRECTIONAL = {
    "gemma3": (
        "gemma3_text",
        CASES["gemma3"][1] | {"use_bidirectional_attention": True, "sliding_window": 10},
    ),
    "llama": ("llama", {"is_causal": False}),
    "qwen2": ("qwen2", {"is_causal": False}),
    "qwen3": ("qwen3", {"is_causal": False, "head_dim": 14}),
    "mistral": ("mistral", {"is_causal": False, "sliding_window": 9}),
}


@pytest.mark.parametrize("family", BIDIRECTIONAL)
@pytest.mark.slow_on_vulkan
def test_a_bidirectional_model_is_an_encoder(run, refusal, device, tmp_path, family):
    oracle = decoder_models.build(*BIDIRECTIONAL[family], head="")
    folder, ids = save(oracle, tmp_path / "folder"), random_ids(2, 70)
    theirs = oracle(ids, output_hidden_states=True)
    assert not torch.allclose(theirs[0][:, :5], oracle(ids[:, :5])[0], atol=1e-2)
    run("export", folder, tmp_path / "model.gguf")
    for source in folder, tmp_path / "model.gguf":
        model = grilly.GrillyModel.from_pretrained(source, device=device, dtype="float32")
        assert_same_states(model(ids, output_hidden_states=True), theirs)
    assert "makes the model an encoder" in refusal("generate", folder, "Hi", "--device", "cpu")


def test_use_bidirectional_attention_means_the_same_to_qwen(tmp_path):
    oracle, ids = decoder_models.build(*BIDIRECTIONAL["qwen2"], head=""), random_ids(2, 20)
    folder = edited(
        save(oracle, tmp_path / "source"), tmp_path, {"use_bidirectional_attention": True}, ["is_causal"]
    )
    gates.assert_float32(grilly.GrillyModel.from_pretrained(folder, device="cpu")(ids)[0], oracle(ids)[0])


@pytest.mark.parametrize(
    ("case", "token"), [("gemma2", "<end_of_turn>"), ("gemma4-large", "<turn|>"), ("phi3", "<|end|>")]
)
def test_a_turn_ends_at_a_token_that_a_gguf_file_does_not_name(run, tmp_path, case, token):
    folder, path = save(variant(case, vocab_size=310), tmp_path / "folder"), tmp_path / "model.gguf"
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([token], special_tokens=True)
    tokenizer.save_pretrained(folder)
    run("export", folder, path)
    path.write_bytes(path.read_bytes().replace(b"plancha.generation", b"someone.generation"))
    assert json.loads(load(path).info()["generation_config"])["eos_token_id"] == [2, 301]


@each_case
def test_an_exported_file_equals_its_source(run, saved, tmp_path, case):
    folder, oracle = saved(case)
    run("export", folder, tmp_path / "model.gguf")
    assert_same_logits(tmp_path / "model.gguf", oracle)
    run("export", tmp_path / "model.gguf", tmp_path / "back")
    assert_same_logits(tmp_path / "back", oracle, length=21)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("gemma4-small", {"hidden_size": 64, "hidden_size_per_layer_input": 32}),
        ("phi4-mini", {"hidden_size": 224, "num_attention_heads": 16}),
    ],
)
@pytest.mark.slow_on_vulkan
def test_a_quantised_file(run, device, tmp_path, case, changes):
    """Phi's rows are cut apart and reordered while they are quantised, and Gemma's second table is too."""
    model = variant(case, intermediate_size=96, **changes)
    run("export", save(model, tmp_path / "folder"), tmp_path / "model.gguf", "--quantize", "q4_0")
    oracle = copy.deepcopy(model)
    for name, weight in load_weights(tmp_path / "model.gguf").items():
        inner = (
            name.replace("model.", "model.language_model.", 1)
            if "text_config" in model.config.sub_configs
            else name
        )
        oracle.state_dict()[inner].copy_(torch.tensor(weight))
    assert_same_logits(tmp_path / "model.gguf", oracle, device)
    ids = random_ids(2, 50)
    ours, narrow = load(tmp_path / "model.gguf", device, dtype="auto"), cast(oracle, torch.bfloat16)
    gates.assert_like_bfloat16(
        ours(ids).logits, oracle(input_ids=ids).logits, narrow(input_ids=ids).logits, quantised=True
    )


@pytest.mark.parametrize(
    ("case", "config", "cause"),
    [
        ("gemma2", {"query_pre_attn_scalar": 5}, "query_pre_attn_scalar"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma3", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma3", {"layer_types": ["full_attention"] + ["sliding_attention"] * 6}, "layer_types"),
        ("granite4", {"position_embedding_type": "nope"}, "position_embedding_type"),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 1, 1]}, "no_rope_layers"),
    ],
    ids=str,
)
def test_export_refuses_what_the_file_would_lose(saved, tmp_path, refusal, case, config, cause):
    assert cause in refusal("export", edited(saved(case)[0], tmp_path, config), tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("case", "config", "cause"),
    [
        ("gemma3", {"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ("gemma3", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar must be above 0"),
        ("gemma4-large", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-large", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4-large", {"per_layer_config": {"1": {"intermediate_size": 5}}}, "intermediate_size is not"),
        ("gemma4-large", {"per_layer_config": {"9": {"head_dim": 4}}}, "9 is not a layer"),
        ("granite4", {"layer_types": ["mamba", "attention"]}, "Mamba"),
        ("granite4", {"num_local_experts": 4}, "num_local_experts"),
        ("phi4-mini", {"rope_parameters": {"rope_type": "longrope", "short_factor": [1.0]}}, "short_factor"),
        ("ministral3-vision", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        (
            "ministral3-vision",
            {"text_config": {"model_type": "mistral4", "kv_lora_rank": 8}},
            "latent attention",
        ),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(saved, tmp_path, refusal, case, config, cause):
    assert cause in refusal("inspect", edited(saved(case)[0], tmp_path, config))
