"""LoRA adapters against peft, on seeded random models."""

import copy
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import decoder_models
import gates
import gguf_files
import plancha
import recurrent_models
import speech_models
from mock_hub import MockHub
from optimum import grilly
from oracle import cast
from serving import serve
from tiny_models import random_ids

PROMPT = "the rain in the north is near the sea, and the one on the hill is on the other side"
WIDE = {"hidden_size": 64, "head_dim": 16, "num_attention_heads": 4, "intermediate_size": 96}


def adapt(model, folder, seed=0, **settings):
    """Saves a random adapter of a copy of the model, and returns peft's."""
    config = peft.LoraConfig(**({"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings))
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in adapted.named_parameters():
        if ".lora_" in name or "modules_to_save" in name:
            weight.normal_(0, 0.5 * weight.shape[-1] ** -0.5, generator=generator)
    adapted.save_pretrained(folder)
    return adapted


def our_logits(base, adapter, device="cpu", **options):
    options = {"dtype": "float32", "device": device, "lora": adapter} | options
    return grilly.GrillyModelForCausalLM.from_pretrained(base, **options)(random_ids(2, 37)).logits


def their_logits(model):
    return model(input_ids=random_ids(2, 37)).logits


def edit_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_gguf_adapter(folder, path, config):
    """As llama.cpp's converter does."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 5)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in load_file(folder / "adapter_model.safetensors").items():
        module, half = name.removeprefix("base_model.model.").removesuffix(".weight").rsplit(".", 1)
        data = weight.numpy()
        if half == "lora_B" and module.endswith(("q_proj", "k_proj")):
            data = gguf_files.interleave(data, config.head_dim)
        writer.add_tensor(f"{names.get_name(module)}.weight.{half.lower()}", data.copy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.slow_on_vulkan
def test_gates(tiny, tmp_path, device):
    base, model, _ = tiny("llama", **WIDE)
    adapted = adapt(model, tmp_path)
    oracle, rounded = their_logits(adapted), their_logits(cast(adapted, torch.bfloat16))
    assert gates.relative_error(their_logits(model), oracle) > 0.1
    gates.assert_float32(our_logits(base, tmp_path, device), oracle)
    gates.assert_like_bfloat16(our_logits(base, tmp_path, device, dtype="auto"), oracle, rounded)
    quantised = our_logits(base, tmp_path, device, dtype="auto", quantize="q8_0")
    gates.assert_like_bfloat16(quantised, oracle, rounded, quantised=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_rslora": True}),
        ("llama", {"rank_pattern": {"v_proj": 11, r"1\.mlp.up_proj": 1}}),
        ("llama", {"alpha_pattern": {r"model.layers.1\..*": 2, "down_proj": 9, "own_proj": 99}}),
        ("llama", {"target_modules": ["up_proj", "k_proj", "lm_head"], "layers_to_transform": None}),
        ("gpt2", {}),
    ],
)
def test_scales_and_targets(tiny, tmp_path, family, settings):
    base, model, _ = tiny(family)
    adapt(model, tmp_path, **settings)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path)
    gates.assert_float32(our_logits(base, tmp_path), their_logits(loaded))


@pytest.mark.parametrize(
    "case",
    ["phi4-mini", "qwen3.5-3"]
    + [pytest.param(it, marks=pytest.mark.slow) for it in ("gemma3", "gemma4-large", "granite3", "lfm2")],
)
def test_families_whose_matrices_are_divided_and_reordered(run, tmp_path, case):
    maker = recurrent_models if case in recurrent_models.CASES else decoder_models
    model = maker.variant(case)
    base = maker.save(model, tmp_path / "base")
    oracle = their_logits(adapt(model, tmp_path / "adapter"))
    gates.assert_float32(our_logits(base, tmp_path / "adapter"), oracle)
    run("export", base, tmp_path / "base.gguf", "--dtype", "float32")
    gates.assert_float32(our_logits(tmp_path / "base.gguf", tmp_path / "adapter"), oracle)


def test_either_container_over_either(tiny, tmp_path):
    """GGUF keeps the rows of Q and K in another order."""
    base, model, _ = tiny("llama")
    oracle = their_logits(adapt(model, tmp_path))
    for source in (base, gguf_files.write(tmp_path / "base.gguf", model)):
        for adapter in (tmp_path, write_gguf_adapter(tmp_path, tmp_path / "adapter.gguf", model.config)):
            gates.assert_float32(our_logits(source, adapter), oracle)


@pytest.mark.slow
def test_encoders_and_whisper(tiny, tmp_path):
    ids = random_ids(2, 21)
    base, model, _ = tiny("bert")
    theirs = adapt(model, tmp_path / "bert")(input_ids=ids)
    options = {"device": "cpu", "dtype": "float32"}
    ours = grilly.GrillyModel.from_pretrained(base, lora=tmp_path / "bert", **options)(ids)
    gates.assert_float32(ours.last_hidden_state, theirs.last_hidden_state)
    gates.assert_float32(ours.pooler_output, theirs.pooler_output)

    base, model, _ = tiny("t5")
    theirs = adapt(model, tmp_path / "t5")(input_ids=ids, decoder_input_ids=ids)
    ours = grilly.GrillyModelForSeq2SeqLM.from_pretrained(base, lora=tmp_path / "t5", **options)
    gates.assert_float32(ours(ids, decoder_input_ids=ids).logits, theirs.logits)

    base, model, _ = speech_models.make(tmp_path / "base")
    adapt(model, tmp_path / "whisper").merge_and_unload().save_pretrained(tmp_path / "merged")
    shutil.copytree(base, tmp_path / "merged", ignore=shutil.ignore_patterns("model.*"), dirs_exist_ok=True)
    plain = {"fallback": False, "no_speech_threshold": 1, "word_timestamps": True}
    ours, theirs = (
        [it["words"] for it in transcriber.transcribe(speech_models.chirps(), **plain).segments]
        for transcriber in (
            plancha.Transcriber(base, lora=tmp_path / "whisper", **options),
            plancha.Transcriber(tmp_path / "merged", **options),
        )
    )
    assert ours == theirs != []


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"alora_invocation_tokens": [5, 6], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, r"lm_head\.weight is not a low-rank update"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "lora_embedding_A"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tiny, tmp_path, settings, cause):
    base, model, _ = tiny("llama")
    adapt(model, tmp_path, **settings)
    with pytest.raises(NotImplementedError, match=cause):
        plancha.LLM(base, lora=tmp_path, device="cpu")


def test_an_adapter_that_does_not_fit_is_refused(tiny, tmp_path, refusal):
    base, model, _ = tiny("llama")
    adapt(model, tmp_path)
    assert "is for a weight of" in refusal("inspect", tiny("llama", **WIDE).folder, "--lora", tmp_path)
    assert "is no adapter" in refusal("inspect", base, "--lora", base)
    assert "two adapters are named a" in refusal("inspect", base, *["--lora", f"a={tmp_path}"] * 2)
    assert "takes one --lora" in refusal("generate", base, "Hi", *["--lora", tmp_path] * 2)
    assert "exactly one MODEL" in refusal("serve", "--port", 0, "--lora", tmp_path)
    weights = load_file(path := tmp_path / "adapter_model.safetensors")
    save_file({name.replace(".1.mlp", ".7.mlp"): it for name, it in weights.items()}, path)
    assert "7.mlp.down_proj.lora_A.weight matches no weight" in refusal("inspect", base, "--lora", tmp_path)
    save_file({name: it for name, it in weights.items() if "o_proj.lora_B" not in name}, path)
    assert "has no lora_B.weight beside it" in refusal("inspect", base, "--lora", tmp_path)


def test_an_adapter_loads_as_the_model_that_it_names(tiny, tmp_path, run, refusal):
    base, model, _ = tiny("llama")
    oracle = their_logits(adapt(model, folder := tmp_path / "adapter"))
    edit_settings(folder, base_model_name_or_path=str(base))
    gates.assert_float32(our_logits(folder, None), oracle)
    assert "is an adapter" in refusal("export", folder, tmp_path / "out")

    command = ("generate", PROMPT, "-n", 8, "--device", "cpu", "--json")
    expected = json.loads(run(command[0], folder, *command[1:]).stdout)["token_ids"]
    with MockHub({it.name: it.read_bytes() for it in folder.iterdir()}) as hub:
        env = {"HF_HUB_CACHE": tmp_path / "cache", "HF_ENDPOINT": hub.url, "no_proxy": "127.0.0.1"}
        result = run(command[0], base, *command[1:], "--lora", "owner/model", env=env)
        assert json.loads(result.stdout)["token_ids"] == expected
        assert "a path on this machine" in refusal("inspect", "owner/model", env=env)


@pytest.fixture(scope="module")
def several(tiny, tmp_path_factory):
    """A base, two adapters of other ranks and targets, and each one's greedy tokens by peft."""
    base, model, tokenizer = tiny("llama")
    folder = tmp_path_factory.mktemp("adapters")
    models = {
        "": model,
        "a": adapt(model, folder / "a", 1),
        "b": adapt(model, folder / "b", 2, r=9, target_modules=["v_proj", "gate_proj"]),
    }
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    tokens = {
        name: it.generate(input_ids=ids, max_new_tokens=12, min_new_tokens=12)[0, ids.shape[1] :].tolist()
        for name, it in models.items()
    }
    assert len({tuple(it) for it in tokens.values()}) == 3
    return base, [f"a={folder / 'a'}", f"b={folder / 'b'}"], tokens


@pytest.mark.slow_on_vulkan
def test_one_batch_mixes_adapters_and_the_cache_keeps_them_apart(several, device):
    base, adapters, tokens = several
    llm = plancha.LLM(base, lora=adapters, device=device, dtype="float32")
    options = {"max_new_tokens": 12, "min_new_tokens": 12}
    for warm in (False, True):
        for name in tokens:
            reply = llm.generate(PROMPT, lora=name, **options)
            assert (reply.tokens, reply.cached_tokens > 0) == (tokens[name], warm)
    assert llm.generate(PROMPT, **options).tokens == tokens["a"]

    steps = llm.info()["metrics"]["steps"]
    long = {"max_new_tokens": 150, "min_new_tokens": 150, "stream": True}
    streams = [(name, llm.generate(PROMPT, lora=name, cache_salt="new", **long)) for name in [*tokens] * 3]
    for name, pieces in streams:
        assert [token for piece in pieces for token in piece.tokens][:12] == tokens[name]
    assert llm.info()["metrics"]["steps"] - steps < 150 * len(streams)
    with pytest.raises(ValueError, match="no adapter 'c' was loaded with the model; these were: a, b"):
        llm.generate(PROMPT, lora="c")


def test_a_request_picks_its_adapter_by_model(several, tiny, command):
    base, adapters, tokens = several
    flags = [word for adapter in adapters for word in ("--lora", adapter)]
    with serve(command, base, "--name", "plain", "--dtype", "float32", *flags, device="cpu") as server:
        names = [it.id for it in server.client.models.list()]
        assert names == ["plain", "a", "b"]

        def complete(name, **fields):
            return server.client.completions.create(model=name, prompt=PROMPT, **fields).choices[0]

        with ThreadPoolExecutor(3) as pool:
            texts = pool.map(
                lambda it: complete(it, max_tokens=12, extra_body={"min_tokens": 12}).text, names
            )
        assert list(texts) == [
            tiny("llama").tokenizer.decode(it, skip_special_tokens=True) for it in tokens.values()
        ]
        assert server.metric("generated_tokens") == 36
        scores = {
            complete(it, max_tokens=0, echo=True, logprobs=0).logprobs.token_logprobs[-1] for it in names
        }
        assert len(scores) == 3
