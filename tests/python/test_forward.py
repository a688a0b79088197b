"""forward() of tiny random models against transformers: every family, head and config variant."""

import numpy as np
import pytest
import torch

import gates
import tiny_models
from optimum import grilly
from oracle import assert_equal_outputs, cast, edited, load, sample_inputs
from tiny_models import DECODERS, ENCODERS, SHAPES, random_ids

HEADS = [
    *((family, "") for family in SHAPES),
    *((family, "CausalLM") for family in DECODERS),
    *((family, "SequenceClassification") for family in DECODERS + ENCODERS),
    *(
        (family, head)
        for family in (*ENCODERS, "gpt2", "qwen3")
        for head in ("TokenClassification", "QuestionAnswering")
        if (family, head) != ("nomic_bert", "QuestionAnswering")  # transformers has none
    ),
    *((family, "MaskedLM") for family in ENCODERS),
    ("t5", "Seq2SeqLM"),
]
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 2.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
# These change only what the host works out, so one back end is enough.
HOST_VARIANTS = [
    ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}),
    ("llama", {"rope_parameters": tiny_models.LLAMA3_ROPE}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}}),
    ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 64}),
    ("llama", {"rms_norm_eps": 0.1}),
    ("qwen2", {"rope_parameters": YARN}),
    ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.5, "beta_fast": 4, "beta_slow": 2}}),
    ("qwen3", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}}),
    ("qwen2", {"sliding_window": 5, "use_sliding_window": False}),
    ("mistral", {"sliding_window": None}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("gpt2", {"scale_attn_weights": False}),
    ("gpt2", {"n_inner": 31, "layer_norm_epsilon": 0.1, "tie_word_embeddings": False}),
    ("bert", {"layer_norm_eps": 0.1}),
    ("roberta", {"pad_token_id": 3}),
    ("distilbert", {"sinusoidal_pos_embds": True}),
    ("t5", {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 20}),
    ("t5", {"num_decoder_layers": 3, "layer_norm_epsilon": 0.1}),
]
KERNEL_VARIANTS = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("llama", {"num_key_value_heads": 6, "head_dim": 22, "hidden_act": "gelu"}),
    ("qwen3", {"num_key_value_heads": 1, "attention_bias": True}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    ("gpt2", {"activation_function": "gelu"}),
    ("bert", {"hidden_act": "gelu_new"}),
    ("distilbert", {"activation": "relu"}),
    ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
]


@pytest.mark.parametrize(("family", "head"), HEADS)
@pytest.mark.slow_on_vulkan(
    ["mistral", "CausalLM"], ["qwen2", "CausalLM"], ["gpt2", "CausalLM"], ["bert", "MaskedLM"], ["Seq2SeqLM"]
)
def test_every_head(tiny, device, family, head):
    folder, oracle, _ = tiny(family, head)
    model = load(folder, oracle, device=device)
    assert_equal_outputs(model, oracle, **sample_inputs(oracle), output_hidden_states=not head)


@pytest.mark.parametrize(("family", "config"), HOST_VARIANTS, ids=str)
def test_host_variants(tiny, family, config):
    folder, oracle, _ = tiny(family, **config)
    assert_equal_outputs(load(folder, oracle, device="cpu"), oracle, **sample_inputs(oracle, 100))


@pytest.mark.parametrize(("family", "config"), KERNEL_VARIANTS, ids=str)
@pytest.mark.slow_on_vulkan
def test_kernel_variants(tiny, device, family, config):
    folder, oracle, _ = tiny(family, **config)
    assert_equal_outputs(load(folder, oracle, device=device), oracle, **sample_inputs(oracle))


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "bert", "t5"])
@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.slow_on_vulkan(["qwen3", torch.float16])
def test_16_bit_checkpoints(tiny, device, tmp_path, family, stored):
    narrow = cast(tiny(family).model, stored)
    narrow.save_pretrained(tmp_path)
    oracle, bfloat16 = cast(narrow, torch.float32), cast(narrow, torch.bfloat16)
    inputs = sample_inputs(oracle)
    ours = load(tmp_path, oracle, device=device)(**inputs)
    gates.assert_like_bfloat16(ours[0], oracle(**inputs)[0], bfloat16(**inputs)[0])
    if family == "qwen3":
        assert_equal_outputs(load(tmp_path, oracle, device=device, dtype="float32"), oracle, **inputs)


def test_rope_keys_as_transformers_4_writes_them(tiny, tmp_path):
    folder, oracle, _ = tiny("llama", rope_parameters=tiny_models.LLAMA3_ROPE)
    scaling = {key: value for key, value in tiny_models.LLAMA3_ROPE.items() if key != "rope_theta"}
    folder = edited(
        folder, tmp_path, {"rope_theta": 500.0, "rope_scaling": scaling}, remove=["rope_parameters"]
    )
    assert_equal_outputs(load(folder, oracle, device="cpu"), oracle, **sample_inputs(oracle, 100))


def test_shards(tiny, tmp_path):
    oracle = tiny("llama").model
    oracle.save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_equal_outputs(load(tmp_path, oracle, device="cpu"), oracle, **sample_inputs(oracle))


@pytest.mark.parametrize(("family", "head"), [("gpt2", "CausalLM"), ("bert", "MaskedLM")])
def test_names_of_older_checkpoints(tiny, tmp_path, family, head):
    def older(name):
        name = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        return name.removeprefix("transformer.")

    folder, oracle, _ = tiny(family, head)
    folder = edited(folder, tmp_path, weights=lambda old: {older(name): old[name] for name in old})
    assert_equal_outputs(load(folder, oracle, device="cpu"), oracle, **sample_inputs(oracle))


@pytest.mark.parametrize(("family", "head"), [("llama", "CausalLM"), ("bert", "SequenceClassification")])
def test_a_head_can_be_left_off(tiny, family, head):
    folder, oracle, _ = tiny(family, head)
    model = grilly.GrillyModel.from_pretrained(folder, device="cpu")
    assert_equal_outputs(model, oracle.base_model, **sample_inputs(oracle))


def test_t5_encoder_alone(tiny):
    folder, oracle, _ = tiny("t5")
    model = grilly.GrillyModelForFeatureExtraction.from_pretrained(folder, device="cpu")
    assert_equal_outputs(model, oracle.encoder, input_ids=random_ids(2, 11))


@pytest.mark.slow_on_vulkan
def test_t5_activations_past_the_range_of_float16(tiny, device, tmp_path):
    large = cast(tiny("t5").model, torch.bfloat16)
    large.encoder.block[0].layer[1].DenseReluDense.wi.weight *= 1e5
    large.save_pretrained(tmp_path)
    oracle, inputs = cast(large, torch.float32), sample_inputs(large)
    assert oracle(**inputs, output_hidden_states=True).encoder_hidden_states[1].abs().max() > 65504
    ours = load(tmp_path, oracle, device=device)(**inputs)
    gates.assert_like_bfloat16(ours.logits, oracle(**inputs).logits, large(**inputs).logits)


@pytest.mark.parametrize("family", ["llama", "gpt2", "roberta", "t5"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.slow_on_vulkan
def test_each_padded_row_equals_its_solo_run(tiny, device, family, side):
    folder, oracle, tokenizer = tiny(family)
    texts = ["Hi", "A much longer prompt than the other one."]
    batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
    decoder = {"decoder_input_ids": random_ids(1, 5)} if family == "t5" else {}
    ours = load(folder, oracle, device=device)(
        **batch, **{name: ids.repeat(2, 1) for name, ids in decoder.items()}
    )[0]
    for row, kept, text in zip(ours, batch.attention_mask.bool(), texts, strict=True):
        solo = oracle(**tokenizer(text, return_tensors="pt"), **decoder)[0][0]
        gates.assert_float32(row if decoder else row[kept], solo)


def test_additive_mask(tiny):
    folder, oracle, _ = tiny("bert")
    ids, mask = random_ids(2, 9), torch.tensor([[1] * 9, [1] * 4 + [0] * 5])
    ours = load(folder, oracle, device="cpu")(ids, ((1 - mask) * -1e9)[:, None, None])
    gates.assert_float32(ours[0][mask == 1], oracle(ids, mask)[0][mask == 1])


@pytest.mark.parametrize("masked", [True, False])
def test_a_decoder_classifies_at_its_last_token_that_is_no_padding(tiny, masked):
    folder, oracle, tokenizer = tiny("llama", "SequenceClassification")
    batch = tokenizer(
        ["Hi", "A longer text"], padding=True, return_attention_mask=masked, return_tensors="pt"
    )
    assert_equal_outputs(load(folder, oracle, device="cpu"), oracle, **batch)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "roberta"])
def test_position_ids(tiny, family):
    folder, oracle, _ = tiny(family)
    inputs = {"input_ids": random_ids(2, 9), "attention_mask": torch.ones(2, 9, dtype=torch.long)}
    positions = random_ids(2, 9, seed=3) % 100
    assert_equal_outputs(load(folder, oracle, device="cpu"), oracle, **inputs, position_ids=positions)


@pytest.mark.parametrize("family", ["mistral", "gpt2", "t5"])
@pytest.mark.slow_on_vulkan
def test_past_key_values_equal_one_pass(tiny, device, family):
    folder, oracle, _ = tiny(family)
    model, ids = load(folder, oracle, device=device), random_ids(2, 75)
    key, fixed = (
        ("decoder_input_ids", {"input_ids": random_ids(2, 7)}) if family == "t5" else ("input_ids", {})
    )
    past, logits = None, []
    for part in ids.split([70, 1, 1, 3], dim=1):
        output = model(**fixed, **{key: part}, past_key_values=past)
        past = output.past_key_values
        logits.append(output.logits)
    gates.assert_float32(torch.cat(logits, 1), oracle(**fixed, **{key: ids}).logits)
    assert model.info()["metrics"]["cached_tokens"] > 0


def token_labels(classes):
    labels = random_ids(2, 9, seed=4) % classes
    labels[1, 6:] = -100
    return labels


@pytest.mark.parametrize(
    ("family", "head", "config", "labels"),
    [
        ("llama", "CausalLM", {}, token_labels(300)),
        ("t5", "Seq2SeqLM", {}, token_labels(300)),
        ("bert", "MaskedLM", {}, token_labels(300)),
        ("bert", "TokenClassification", {}, token_labels(2)),
        ("bert", "SequenceClassification", {}, torch.tensor([1, 0])),
        ("bert", "SequenceClassification", {"num_labels": 3}, torch.tensor([[1.0, 0, 1], [0, 0, 1]])),
        ("bert", "SequenceClassification", {"num_labels": 1}, torch.tensor([0.3, -2.0])),
    ],
)
def test_loss(tiny, family, head, config, labels):
    folder, oracle, _ = tiny(family, head, **config)
    assert_equal_outputs(
        load(folder, oracle, device="cpu"), oracle, input_ids=random_ids(2, 9), labels=labels
    )


def test_torch_comes_out_only_for_torch_in(tiny):
    folder, oracle, _ = tiny("llama")
    model, ids = load(folder, oracle, device="cpu"), random_ids(1, 5)
    assert isinstance(model(ids).logits, torch.Tensor)
    for plain in (ids.tolist(), ids.tolist()[0], ids.numpy().astype(np.uint16)):
        output = model.forward(plain)
        assert output.logits is output["logits"] is output[0]
        assert isinstance(output.logits, np.ndarray)
        assert (output.logits.dtype, output.loss) == (np.float32, None)
        gates.assert_float32(output.logits, oracle(ids).logits)


@pytest.mark.parametrize(
    ("inputs", "exception", "cause"),
    [
        ({"input_ids": [[5, 301]]}, ValueError, "301"),
        ({"input_ids": [[5, -1]]}, ValueError, "-1"),
        ({"input_ids": [[2**32 + 5]]}, ValueError, str(2**32 + 5)),
        ({"input_ids": [[5.0, 6.0]]}, TypeError, "float64"),
        ({"input_ids": [[[5]]]}, ValueError, r"\(1, 1, 1\)"),
        ({"input_ids": [[5], [5, 6]]}, ValueError, "different lengths"),
        ({"input_ids": np.zeros((0, 4), int)}, ValueError, "empty"),
        ({"input_ids": [[]]}, ValueError, "empty"),
        ({"input_ids": [[5] * 129]}, ValueError, "129.*128"),
        ({"input_ids": [[5, 6]], "attention_mask": [[1]]}, ValueError, "attention_mask"),
        ({"input_ids": [[5, 6]], "attention_mask": [[1, 2]]}, ValueError, "attention_mask"),
        ({"input_ids": [[5, 6]], "attention_mask": [[0, 0]]}, ValueError, "empty"),
        ({"input_ids": [[5, 6]], "attention_mask": [[[[0, -0.5]]]]}, ValueError, "additive"),
        ({"input_ids": [[5, 6]], "token_type_ids": [[0, 7]]}, ValueError, "7"),
        ({"input_ids": [[5, 6]], "position_ids": [[0, 999]]}, ValueError, "999"),
        ({"input_ids": [[5, 6]], "decoder_input_ids": [[5]]}, ValueError, "decoder"),
        ({"input_ids": [[5, 6]], "labels": [[5, 301]]}, ValueError, "301"),
        ({"input_ids": [[5, 6]], "inputs_embeds": [[0.0]]}, ValueError, "not both"),
        ({"inputs_embeds": [[0.0]]}, ValueError, r"\(1, 1\)"),
        ({"inputs_embeds": np.zeros((1, 2, 53))}, ValueError, "53.*54"),
        ({"inputs_embeds": np.full((1, 2, 54), np.nan)}, ValueError, "not finite"),
        ({"input_ids": [[5, 6]], "output_attentions": True}, NotImplementedError, "output_attentions"),
    ],
)
def test_bad_input_is_named_and_the_model_stays_usable(tiny, inputs, exception, cause):
    folder, oracle, _ = tiny("roberta", "MaskedLM")
    model = load(folder, oracle, device="cpu")
    with pytest.raises(exception, match=cause):
        model(**inputs)
    assert_equal_outputs(model, oracle, input_ids=random_ids(1, 128))


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("llama", {"model_type": "mamba"}, "mamba"),
        ("llama", {"hidden_act": "mish"}, "mish"),
        ("llama", {"rope_parameters": {"rope_type": "spiral", "rope_theta": 100.0}}, "spiral"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "quantization_config.*hqq"),
        ("llama", {"num_hidden_layers": 3}, r"layers\.2"),
        ("llama", {"num_hidden_layers": 1}, r"layers\.1"),
        ("llama", {"intermediate_size": 78}, "mlp"),
        ("llama", {"num_key_value_heads": 4}, "heads"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("gpt2", {"is_causal": False}, "is_causal"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny, tmp_path, family, config, cause):
    folder, oracle, _ = tiny(family)
    with pytest.raises((ValueError, NotImplementedError), match=cause):
        load(edited(folder, tmp_path, config), oracle, device="cpu")


def test_a_missing_head_is_an_error(tiny):
    with pytest.raises(ValueError, match="classifier"):
        grilly.GrillyModelForSequenceClassification.from_pretrained(tiny("bert").folder, device="cpu")
