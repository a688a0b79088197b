"""GGUF files read and written, against the gguf package and transformers."""

import copy
import itertools
import json
import struct

import gguf
import numpy as np
import pytest
import torch

import decoder_models
import gates
import gguf_files
import plancha
import tiny_models
from gguf_files import TYPES, Type
from optimum.grilly.utils import load_weights
from oracle import cast, edited, load, sample_inputs

# Its widths divide by 256, and it has 16 matrices: enough for one of each type.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8, "original_max_position_embeddings": 32}
FLOAT = gguf.GGUFValueType.FLOAT32
FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


def assert_same_model(path, oracle, **options):
    inputs = sample_inputs(oracle, 100)
    ours = load(path, oracle, dtype="float32", **{"device": "cpu"} | options)
    gates.assert_float32(ours(**inputs)[0], oracle(**inputs)[0])


def with_weights(model, weights):
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        weight.copy_(torch.from_numpy(weights[name].copy()))
    return model


def assert_quantised_gate(ours, oracle):
    inputs = sample_inputs(oracle)
    narrow = cast(oracle, torch.bfloat16)(**inputs)[0]
    gates.assert_like_bfloat16(ours(**inputs)[0], oracle(**inputs)[0], narrow, quantised=True)


@pytest.fixture(scope="module")
def mixed(tiny, tmp_path_factory):
    """A file with every type in it, and transformers' model of the weights as the gguf package reads them."""
    model, rng = tiny("llama", **WIDE).model, np.random.default_rng(0)
    weights = {name: weight.numpy() for name, weight in model.named_parameters()}
    matrices = [name for name in weights if weights[name].ndim == 2]
    assert len(matrices) >= len(TYPES)
    stored = {}
    for name, kind in zip(matrices, itertools.cycle(reversed(TYPES))):
        stored[name] = kind, gguf_files.random_weights(kind, weights[name].shape, rng)
        weights[name] = gguf.dequantize(stored[name][1], kind)
    path = gguf_files.write(tmp_path_factory.mktemp("mixed") / "mixed.gguf", model, stored)
    return path, with_weights(model, weights)


def test_each_type_unpacks_bit_for_bit(run, mixed, tmp_path):
    path, oracle = mixed
    run("export", path, tmp_path, "--dtype", "float32")
    ours = load_weights(tmp_path)
    for name, weight in oracle.named_parameters():
        assert ours[name].tobytes() == weight.numpy().tobytes(), name
    assert set(json.loads(run("inspect", path, "--json").stdout)["formats"]) == {kind.name for kind in TYPES}


def test_types_mix_freely(mixed, device):
    path, oracle = mixed
    assert_same_model(path, oracle, device=device)
    assert_quantised_gate(load(path, oracle, device=device, dtype="auto"), oracle)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, {}) for family in ("llama", "qwen2", "qwen3", "gpt2", "bert", "t5")),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("t5", FLAN),
    ],
    ids=str,
)
def test_a_file_equals_its_safetensors(tiny, tmp_path, family, config):
    oracle = tiny(family, **config).model
    assert_same_model(gguf_files.write(tmp_path / "model.gguf", oracle), oracle)


def test_rope_freqs_equal_llama3_scaling(tiny, tmp_path):
    oracle = tiny("llama", rope_parameters=tiny_models.LLAMA3_ROPE).model
    divisors = (500.0 ** -(torch.arange(0, 10, 2) / 10) / oracle.model.rotary_emb.inv_freq).numpy()
    path = tmp_path / "model.gguf"
    gguf_files.write(path, oracle, edit=lambda writer: writer.add_tensor("rope_freqs.weight", divisors))
    assert_same_model(path, oracle)


@pytest.mark.parametrize("rope", [{"rope_type": "default", "rope_theta": 500.0}, YARN], ids=["plain", "yarn"])
def test_attn_factor_lengthens_queries_and_keys(run, tiny, tmp_path, rope):
    def edit(writer):
        writer.add_rope_scaling_attn_factors(1.5)
        if rope is YARN:
            writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
            writer.add_rope_scaling_factor(8)
            writer.add_rope_scaling_orig_ctx_len(32)

    oracle = copy.deepcopy(tiny("llama", rope_parameters=rope).model)
    oracle.model.rotary_emb.attention_scaling *= 1.5
    path = gguf_files.write(tmp_path / "model.gguf", oracle, edit=edit)
    run("export", path, tmp_path / "again.gguf")
    assert_same_model(path, oracle)
    assert_same_model(tmp_path / "again.gguf", oracle)


@pytest.mark.parametrize(
    "case",
    ["gemma2", "gemma3", "gemma4-small", "phi4-mini", "granite3", "ministral3", "smollm3", "muse-glimmer"],
)
@pytest.mark.slow
def test_an_absurd_setting_opens_or_is_refused(run, tmp_path, case):
    path = tmp_path / "model.gguf"
    run("export", decoder_models.save(decoder_models.variant(case), tmp_path / "folder"), path)
    file, refused = gguf.GGUFReader(path, "r+"), 0
    prefix = file.fields["general.architecture"].contents() + "."
    for field in file.fields.values():
        if not field.name.startswith(prefix) or field.types[0] == gguf.GGUFValueType.STRING:
            continue
        place = field.parts[field.data[-1]]
        usual = place[0]
        for place[0] in 0, 1, 2**21, 2**31 - 1:
            result = run("inspect", path, check=False)
            assert result.returncode == 0 or "model.gguf" in result.stderr, (
                field.name,
                place[0],
                result.stderr,
            )
            refused += result.returncode != 0
        place[0] = usual
    assert refused > 0


def test_version_2_and_another_alignment(tiny, tmp_path):
    oracle = tiny("llama").model
    path = gguf_files.write(
        tmp_path / "model.gguf", oracle, edit=lambda writer: writer.add_custom_alignment(256)
    )
    path.write_bytes(b"GGUF" + struct.pack("<I", 2) + path.read_bytes()[8:])
    assert_same_model(path, oracle)


def test_split_files(tiny, tmp_path, refusal):
    oracle = tiny("llama").model
    gguf_files.write(tmp_path / "model.gguf", oracle, split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert_same_model(first, oracle)
    assert_same_model(third, oracle)
    renamed = second.rename(tmp_path / "renamed.gguf")
    assert second.name in refusal("inspect", first)
    assert "part 2 of 3" in refusal("inspect", renamed)


def test_a_file_without_a_vocabulary_takes_only_ids(mixed, run, refusal):
    result = json.loads(run("bench", mixed[0], "--prompt", 4, "--new", 2, "--device", "cpu", "--json").stdout)
    assert result["decode_tokens_per_s"] > 0
    assert "mixed.gguf" in refusal("generate", mixed[0], "Hi", "--device", "cpu")


def set_key(name, value, kind=gguf.GGUFValueType.UINT32):
    return lambda writer: writer.kv_data[0].update({name: gguf.GGUFValue(value, kind)})


def add_tensor(name, data, kind=None):
    return lambda writer: writer.add_tensor(name, data, raw_dtype=kind)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (set_key("general.architecture", "mamba", gguf.GGUFValueType.STRING), "'mamba' is not supported"),
        (set_key("llama.expert_count", 8), "expert_used_count"),
        (set_key("llama.block_count", 3), "layers.2"),
        (set_key("llama.block_count", 1), "layers.1"),
        (set_key("llama.block_count", 2**31 - 1), "num_hidden_layers"),
        (set_key("llama.embedding_length", 64), "embed_tokens"),
        (set_key("llama.attention.head_count", 0), "head_count must be positive"),
        (set_key("llama.attention.key_length", 7), "heads of 7"),
        (set_key("llama.rope.dimension_count", 4), "dimension_count"),
        (set_key("llama.attention.scale", 0.5, FLOAT), "attention.scale is set"),
        (set_key("llama.not_yet_invented", 3), "not_yet_invented is set"),
        (set_key("llama.rope.scaling.yarn_ext_factor", 0.5, FLOAT), "yarn_ext_factor"),
        (set_key("prism.hadamard.version", 1), "Hadamard"),
        (set_key("general.sampling.mirostat", 2), "mirostat"),
        (
            set_key("llama.context_length", "long", gguf.GGUFValueType.STRING),
            "context_length must be a number",
        ),
        (add_tensor("blk.0.ssm_in.weight", np.zeros(4, np.float32)), "blk.0.ssm_in.weight"),
        (add_tensor("cls.output.weight", np.zeros((1, 292), np.uint8), Type.Q8_K), "Q8_K"),
    ],
)
def test_a_contradiction_is_refused_by_file_and_cause(tiny, tmp_path, refusal, edit, cause):
    line = refusal("inspect", gguf_files.write(tmp_path / "odd.gguf", tiny("llama").model, edit=edit))
    assert "odd.gguf" in line
    assert cause in line


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1000], "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: data[:8] + struct.pack("<Q", 2**62) + data[16:], "values"),
        (lambda data: data[:24] + struct.pack("<Q", 2**64 - 1) + data[32:], "cut short"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "little-endian"),
        (lambda data: data.replace(struct.pack("<QQ", 256, 301), struct.pack("<QQ", 2**40, 2**40)), "shape"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda data: b"", "not a GGUF file"),
    ],
)
def test_damage_is_refused_by_file_and_cause(mixed, tmp_path, refusal, damage, cause):
    (tmp_path / "bad.gguf").write_bytes(damage(mixed[0].read_bytes()))
    line = refusal("bench", tmp_path / "bad.gguf", "--device", "cpu")
    assert "bad.gguf" in line
    assert cause in line


@pytest.mark.parametrize(
    ("family", "head", "config"),
    [
        *((family, None, {}) for family in ("mistral", "qwen2", "qwen3", "gpt2", "bert")),
        ("llama", None, {"rope_parameters": tiny_models.LLAMA3_ROPE}),
        ("llama", None, {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("qwen2", None, {"rope_parameters": YARN}),
        ("bert", "SequenceClassification", {}),
        ("roberta", "SequenceClassification", {}),
        ("t5", None, FLAN),
    ],
    ids=str,
)
def test_an_exported_file_equals_its_source(run, tiny, tmp_path, family, head, config):
    folder, oracle, tokenizer = tiny(family, head, **config)
    path, text = tmp_path / "model.gguf", "The rain, in Spain."
    run("export", folder, path)
    assert_same_model(path, oracle)
    assert json.loads(run("tokenize", path, text, "--json").stdout)["ids"] == tokenizer(text)["input_ids"]


@pytest.mark.parametrize(
    ("recipe", "formats"), [("q8_0", {"Q8_0"}), ("q4_0", {"Q4_0", "Q6_K"}), ("q4_k_m", {"Q4_K", "Q6_K"})]
)
def test_quantising_while_loading_equals_the_exported_file(run, tiny, tmp_path, device, recipe, formats):
    folder, source, _ = tiny("llama", **WIDE)
    path = tmp_path / "model.gguf"
    run("export", folder, path, "--quantize", recipe)
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors} == formats | {"F32"}
    oracle = with_weights(source, load_weights(path))
    assert_same_model(folder, oracle, quantize=recipe, device=device)
    assert_quantised_gate(load(folder, oracle, quantize=recipe, device=device, dtype="auto"), oracle)


def test_an_exported_file_chats_like_its_source(run, tiny, tmp_path):
    folder, path = tiny("llama").folder, tmp_path / "model.gguf"
    run("export", folder, path)
    options = "Hi", "-n", 8, "-t", 0, "--json", "--device", "cpu"
    run("export", path, tmp_path / "back")
    assert len({run("chat", model, *options).stdout for model in (folder, path, tmp_path / "back")}) == 1


@pytest.mark.parametrize("place", ["generation_config.json", "config.json"])
def test_an_exported_file_generates_like_its_source(run, tiny, tmp_path, place):
    def tokens(model):
        return plancha.LLM(model, device="cpu").generate("Hi", max_new_tokens=30).tokens

    source, path = tiny("llama").folder, tmp_path / "model.gguf"
    settings = {"suppress_tokens": tokens(source)[:3], "no_repeat_ngram_size": 1, "eos_token_id": 2}
    folder = edited(source, tmp_path, settings if place == "config.json" else {})
    (folder / "generation_config.json").unlink()
    if place == "generation_config.json":
        (folder / place).write_text(json.dumps(settings))
    run("export", folder, path)
    assert tokens(path) == tokens(folder) != tokens(source)


def test_the_suppressed_tokens_of_another_writer(run, tiny, tmp_path):
    path = gguf_files.write(
        tmp_path / "model.gguf",
        tiny("llama").model,
        edit=lambda writer: writer.add_array("tokenizer.ggml.suppress_tokens", list(range(5, 301))),
    )
    model = load(path, tiny("llama").model, device="cpu")
    assert max(model.generate([[7, 8]], max_new_tokens=5)[0][2:]) < 5


def test_an_embedder_keeps_its_pooling(run, tiny, tmp_path):
    _, oracle, tokenizer = tiny("bert")
    path = tmp_path / "model.gguf"
    run("export", tiny("bert").folder, tmp_path / "folder")
    modules = [{"path": "", "type": "st.Transformer"}, {"path": "pool", "type": "st.Pooling"}]
    (tmp_path / "folder/modules.json").write_text(
        json.dumps(modules).replace("st.", "sentence_transformers.")
    )
    (tmp_path / "folder/pool").mkdir()
    (tmp_path / "folder/pool/config.json").write_text('{"pooling_mode_cls_token": true}')
    run("export", tmp_path / "folder", path)
    first = oracle(**tokenizer(["a text"], return_tensors="pt"))[0][:, 0]
    ours = plancha.Embedder(path, device="cpu", dtype="float32").encode(["a text"])
    gates.assert_float32(ours, first)


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("distilbert", {}, "only to a folder"),
        ("gpt2", {"activation_function": "gelu"}, "activation_function"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
            "use_sliding_window",
        ),
    ],
)
def test_export_refuses_what_the_file_would_lose(tiny, tmp_path, refusal, family, config, cause):
    assert cause in refusal("export", tiny(family, **config).folder, tmp_path / "model.gguf")
    assert not list(tmp_path.iterdir())
