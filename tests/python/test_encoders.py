"""ModernBERT, nomic-bert, MPNet, ELECTRA and bidirectional decoders. test_forward.py runs their heads."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer

import encoder_models
import gates
import plancha
from oracle import assert_equal_outputs, cast, edited, load, sample_inputs
from test_sentence_models import TEXTS, assert_same_embeddings, assert_same_scores, save_embedder

FAMILIES = ["modernbert", "nomic_bert", "mpnet", "electra"]
BIASES = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
ODD_LAYERS = ["sliding_attention", "full_attention", "full_attention", "sliding_attention"]
TWO_BASES = {
    "full_attention": {"rope_type": "default", "rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
}
VARIANTS = [
    *((family, "SequenceClassification", {}) for family in FAMILIES),
    ("modernbert", "SequenceClassification", BIASES | {"classifier_pooling": "mean", "norm_eps": 0.1}),
    ("modernbert", "SequenceClassification", {"classifier_activation": "silu", "hidden_activation": "silu"}),
    ("modernbert", "", {"layer_types": ODD_LAYERS, "rope_parameters": TWO_BASES, "local_attention": 70}),
    ("modernbert", "MaskedLM", {"decoder_bias": False, "tie_word_embeddings": False}),
    ("electra", "MaskedLM", {"embedding_size": 54, "type_vocab_size": 3}),
    ("mpnet", "", {"relative_attention_num_buckets": 40, "pad_token_id": 7}),
    ("nomic_bert", "", {"type_vocab_size": 3, "layer_norm_eps": 0.1}),
]


def assert_same_encoder(source, oracle, device="cpu"):
    """Past every window, and for MPNet past its last bucket, with a pad token that its positions skip."""
    inputs = sample_inputs(oracle, 200 if oracle.config.model_type == "mpnet" else 100)
    inputs["input_ids"][0, 9] = 1
    assert_equal_outputs(load(source, oracle, device=device, dtype="float32"), oracle, **inputs)


@pytest.mark.parametrize(("family", "head", "config"), VARIANTS, ids=str)
@pytest.mark.slow_on_vulkan(["modernbert", "SequenceClassification", {}])
def test_variants(tiny, device, family, head, config):
    folder, oracle, _ = tiny(family, head, **config)
    assert_same_encoder(folder, oracle, device)


@pytest.mark.parametrize(("family", "head", "config"), VARIANTS, ids=str)
def test_an_exported_file_equals_its_source(run, tiny, tmp_path, family, head, config):
    folder, oracle, _ = tiny(family, head, **config)
    run("export", folder, tmp_path / "model.gguf")
    run("export", tmp_path / "model.gguf", tmp_path / "back")
    for source in tmp_path / "model.gguf", tmp_path / "back":
        assert_same_encoder(source, oracle.base_model if head == "MaskedLM" else oracle)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow_on_vulkan
def test_default_precision(tiny, device, family):
    folder, oracle, _ = tiny(family)
    inputs = sample_inputs(oracle, 100)
    ours = load(folder, oracle, device=device, dtype="auto")(**inputs)[0]
    gates.assert_like_bfloat16(ours, oracle(**inputs)[0], cast(oracle, torch.bfloat16)(**inputs)[0])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow_on_vulkan
def test_as_an_embedder_and_a_reranker(run, tiny, device, tmp_path, family):
    embedder = save_embedder(tiny(family).folder, tmp_path / "embedder")
    pooling = {"classifier_pooling": "mean"} if family == "modernbert" else {}
    reranker = tiny(family, "SequenceClassification", num_labels=1, **pooling).folder
    for folder, check in (embedder, assert_same_embeddings), (reranker, assert_same_scores):
        check(folder, device)
        run("export", folder, path := tmp_path / f"{check.__name__}.gguf")
        check(folder, device, copy=path)


@pytest.mark.parametrize("family", encoder_models.BIDIRECTIONAL)
@pytest.mark.slow_on_vulkan
def test_a_bidirectional_decoder_as_an_embedder(run, device, tmp_path, family):
    folder = encoder_models.save_bidirectional(tmp_path, family)
    copies = [folder]
    if family == "llama":
        copies.append(shutil.copytree(folder, tmp_path / "nvidia"))
        encoder_models.as_nvidia_saves_it(copies[-1])
    for copy in copies:
        run("export", copy, path := tmp_path / f"{copy.name}.gguf")
        for source in copy, path:
            assert_same_embeddings(folder, device, copy=source, prompt_name="query")


def test_a_language_model_with_no_mask_is_mean_pooled(tiny, tmp_path):
    folder = edited(tiny("qwen2").folder, tmp_path, {"is_causal": False})
    (folder / "chat_template.jinja").unlink()
    assert_same_embeddings(folder)


@pytest.mark.parametrize("local", [30.0, None])
def test_modernbert_as_transformers_4_wrote_it(tiny, tmp_path, local):
    bases = TWO_BASES | {"sliding_attention": {"rope_type": "default", "rope_theta": local or 900.0}}
    source, oracle, _ = tiny("modernbert", rope_parameters=bases, global_attn_every_n_layers=2)
    old = {"global_rope_theta": 900.0, "local_rope_theta": local, "global_attn_every_n_layers": 2}
    assert_same_encoder(edited(source, tmp_path, old, remove=["rope_parameters", "layer_types"]), oracle)


def test_nomic_bert_under_both_sets_of_names(run, tmp_path):
    oracle = encoder_models.save_published_nomic(tmp_path / "published")
    assert "encoder.layers.0.attn.Wqkv.weight" in load_file(tmp_path / "published/model.safetensors")
    oracle.save_pretrained(tmp_path / "own", save_original_format=False)
    assert "layers.0.self_attn.q_proj.weight" in load_file(tmp_path / "own/model.safetensors")
    for name in "published", "own":
        run("export", tmp_path / name, tmp_path / f"{name}.gguf")
        assert_same_encoder(tmp_path / name, oracle)
        assert_same_encoder(tmp_path / f"{name}.gguf", oracle)


@pytest.mark.parametrize(
    "scaling", [{"rope_type": "default"}, {"rope_type": "dynamic", "factor": 2.0}], ids=str
)
def test_nomic_bert_past_its_trained_length(tmp_path, scaling):
    settings = {"rope_parameters": scaling | {"rope_theta": 77.0}, "max_position_embeddings": 40}
    assert_same_encoder(tmp_path, encoder_models.save_published_nomic(tmp_path, **settings))


def test_electra_as_it_is_published(tiny, tmp_path):
    folder, oracle, _ = tiny("electra", "PreTraining")
    assert_same_encoder(folder, oracle.base_model)
    assert_same_embeddings(folder)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("nomic_bert", {"moe_every_n_layers": 2}),
        ("nomic_bert", {"prenorm": True}),
        ("nomic_bert", {"rotary_emb_fraction": 0.5}),
        ("nomic_bert", {"activation_function": "gelu"}),
        ("modernbert", {"classifier_pooling": "last"}),
        ("modernbert", {"layer_types": ["chunked_attention"] * 4}),
        ("modernbert", {"local_attention": 1}),
        ("modernbert", {"global_attn_every_n_layers": 0}),
        ("mpnet", {"relative_attention_num_buckets": 8}),
        ("electra", {"is_decoder": True}),
    ],
    ids=str,
)
def test_what_is_not_built_is_refused_by_name(tiny, refusal, tmp_path, family, config):
    assert next(iter(config)) in refusal(
        "embed", edited(tiny(family).folder, tmp_path, config), "Hi", "--device", "cpu"
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["answerdotai/ModernBERT-base", "sentence-transformers/all-mpnet-base-v2"])
def test_published_weights_past_their_windows(run, device, tmp_path, name):
    texts = [*TEXTS, transformers.PreTrainedModel.from_pretrained.__doc__[:1500]]
    theirs = SentenceTransformer(name, device="cpu", model_kwargs={"dtype": torch.float32}).encode(texts)
    gates.assert_float32(plancha.Embedder(name, device=device, dtype="float32").encode(texts), theirs)
    gates.assert_same_direction(plancha.Embedder(name, device=device).encode(texts), theirs)
    run("export", name, path := tmp_path / "model.gguf")
    gates.assert_float32(plancha.Embedder(path, device=device, dtype="float32").encode(texts), theirs)
    path.unlink()
