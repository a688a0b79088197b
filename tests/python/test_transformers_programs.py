"""Programs written for transformers, with only the import changed."""

import logging
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import gates
from conftest import ROOT
from mock_hub import MockHub
from optimum import grilly
from optimum.grilly import AutoModelForCausalLM
from oracle import assert_equal_outputs, assert_same_generation, load
from tiny_models import random_ids

UNTIED = {"tie_word_embeddings": False}
TEXTS = ["the river runs", "a longer text, about the sea"]
CHAT = [{"role": "user", "content": "Hi"}]
GREEDY = {"do_sample": False, "max_new_tokens": 9}
NLI = {"id2label": dict(enumerate(["contradiction", "neutral", "entailment"]))}
NLI["label2id"] = {label: index for index, label in NLI["id2label"].items()}
TAGS = {"id2label": dict(enumerate(["O", "B-X", "I-X", "B-Y"]))}


def assert_same_results(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = [ours[key] for key in theirs], list(theirs.values())
    if isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same_results(*pair)
    elif isinstance(theirs, float | np.floating):
        assert ours == pytest.approx(theirs, abs=gates.FLOAT32_ERROR)
    else:
        assert ours == theirs


@pytest.mark.parametrize(
    ("task", "family", "head", "config", "inputs", "options"),
    [
        ("text-generation", "llama", None, UNTIED, TEXTS, GREEDY),
        (
            "text-generation",
            "llama",
            None,
            UNTIED,
            CHAT,
            GREEDY | {"num_beams": 2, "num_return_sequences": 2},
        ),
        ("text-generation", "llama", None, UNTIED, "", GREEDY | {"return_full_text": False}),
        ("text-classification", "bert", "SequenceClassification", {}, TEXTS, {"top_k": None}),
        ("sentiment-analysis", "llama", "SequenceClassification", {}, TEXTS, {}),
        (
            "zero-shot-classification",
            "bert",
            "SequenceClassification",
            NLI,
            TEXTS,
            {"candidate_labels": "a,b"},
        ),
        ("ner", "bert", "TokenClassification", TAGS, TEXTS, {"aggregation_strategy": "simple"}),
        ("fill-mask", "bert", "MaskedLM", {}, ["the [UNK] runs", "[UNK] sea"], {}),
        ("feature-extraction", "bert", "", {}, ["ab", "cd"], {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pipelines(tiny, caplog, monkeypatch, task, family, head, config, inputs, options):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    folder, oracle, _ = tiny(family, head, **config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, mask_token="[UNK]" if task == "fill-mask" else None
    )
    ours, theirs = (
        transformers.pipeline(task, model=model, tokenizer=tokenizer, device="cpu")
        for model in (load(folder, oracle, device="cpu"), oracle)
    )
    assert "not supported" not in caplog.text
    assert "GrillyModel" in repr(ours)
    for size in 1, 2:
        assert_same_results(*(it(inputs, batch_size=size, **options) for it in (ours, theirs)))


def test_a_pipelines_own_settings_sample_as_transformers_would(tiny):
    folder, oracle, tokenizer = tiny("llama", **UNTIED)
    ours, theirs = (
        transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu", top_k=1)
        for model in (load(folder, oracle, device="cpu"), oracle)
    )
    assert ours("Hi", max_new_tokens=30) == theirs("Hi", max_new_tokens=30)
    assert ours("Hi", top_k=50, max_new_tokens=30) != ours("Hi", max_new_tokens=30)


@pytest.mark.parametrize(
    "arguments",
    [
        {
            "torch_dtype": "auto",
            "low_cpu_mem_usage": True,
            "trust_remote_code": True,
            "use_safetensors": True,
        },
        {"torch_dtype": torch.float32, "attn_implementation": "eager", "revision": "main", "token": False},
        {"dtype": "float32", "local_files_only": True, "force_download": False, "quantization_config": None},
        {"max_position_embeddings": 99, "attention_dropout": 0.1, "use_cache": False, "subfolder": ""},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
@pytest.mark.parametrize("device_map", ["cpu", {"": torch.device("cpu")}], ids=str)
def test_from_pretrained(tiny, arguments, device_map):
    folder, oracle, _ = tiny("llama")
    model = AutoModelForCausalLM.from_pretrained(folder, device_map=device_map, **arguments)
    assert model.info()["device"].startswith("cpu")
    assert model.info()["context"] == arguments.get("max_position_embeddings", 256)
    assert_equal_outputs(model, oracle, input_ids=random_ids(1, 9))


def test_a_config_replaces_the_files_and_is_saved(tiny, tmp_path):
    folder = tiny("llama").folder
    config = transformers.AutoConfig.from_pretrained(folder, rms_norm_eps=0.3)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config)
    model = AutoModelForCausalLM.from_pretrained(
        folder.parent, subfolder=folder.name, config=config, device="cpu"
    )
    assert model.config.rms_norm_eps == 0.3
    model.config.pad_token_id, model.generation_config.top_k = 7, 3
    model.save_pretrained(tmp_path, safe_serialization=True)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (saved.config.pad_token_id, saved.generation_config.top_k) == (7, 3)
    for each in oracle, saved:
        assert_equal_outputs(model, each, input_ids=random_ids(1, 9))


@pytest.mark.parametrize(
    ("arguments", "exception", "cause"),
    [
        ({"load_in_4bit": True}, NotImplementedError, "quantize"),
        ({"device_map": {"model": 0, "lm_head": "cpu"}}, ValueError, "gpu_layers"),
        ({"torch_dtype": torch.int8}, ValueError, "int8"),
        ({"num_labels": 5}, ValueError, "5"),
        ({"token": "a\r\nb"}, ValueError, "line break"),
        ({"subfolder": ".."}, ValueError, "leads out"),
        ({"devise": "cpu"}, ValueError, "devise"),
    ],
)
def test_what_from_pretrained_cannot_honour_is_named(tiny, arguments, exception, cause):
    folder = tiny("bert", "SequenceClassification", **NLI).folder
    with pytest.raises(exception, match=cause):
        grilly.AutoModelForSequenceClassification.from_pretrained(folder, device="cpu", **arguments)


@pytest.mark.parametrize("subfolder", ["", "inner"])
def test_arguments_for_the_hub(tiny, tmp_path, monkeypatch, subfolder):
    folder, oracle, _ = tiny("llama")
    options = {"cache_dir": tmp_path / "mine", "revision": "v1", "subfolder": subfolder, "device": "cpu"}
    with MockHub({os.path.join(subfolder, file.name): file.read_bytes() for file in folder.iterdir()}) as hub:
        for name, value in {"HF_ENDPOINT": hub.url, "HF_TOKEN": "usual", "HF_HUB_OFFLINE": "0"}.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(FileNotFoundError, match="local_files_only"):
            AutoModelForCausalLM.from_pretrained(hub.id, local_files_only=True, **options)
        for token, sent in ("mine", "Bearer mine"), (True, "Bearer usual"), (False, None):
            AutoModelForCausalLM.from_pretrained(hub.id, token=token, **options)
            assert set(hub.tokens) == {sent}
            hub.tokens.clear()
        assert (tmp_path / "mine/models--owner--model/refs/v1").read_text() == hub.commit
        model = AutoModelForCausalLM.from_pretrained(hub.id, local_files_only=True, **options)
        model.save_pretrained(tmp_path / "saved")
        assert not hub.tokens
    assert_equal_outputs(load(tmp_path / "saved", oracle, device="cpu"), oracle, input_ids=random_ids(1, 9))


def test_what_programs_ask_of_a_module(tiny):
    folder, oracle, tokenizer = tiny("llama")
    model = AutoModelForCausalLM.from_pretrained(folder, device="cpu", dtype=torch.bfloat16)
    assert (model.device, model.dtype, model.training) == (oracle.device, torch.bfloat16, False)
    narrow = model.info()["cache_bytes_per_token"]
    assert model.half().dtype == torch.float16
    assert model.to("cpu", torch.float32).eval().requires_grad_(False) is model
    assert (model.dtype, model.info()["cache_bytes_per_token"]) == (torch.float32, 2 * narrow)
    with pytest.raises(FileNotFoundError):
        model.to("cuda:99")
    with pytest.raises(NotImplementedError, match="train"):
        model.train()
    inputs = tokenizer("Hi there", return_tensors="pt").to(model.device)
    assert_equal_outputs(pickle.loads(pickle.dumps(model)), oracle, **inputs)
    for keep in 1, torch.tensor([0, 2]):
        assert_equal_outputs(model, oracle, **inputs, logits_to_keep=keep)
    assert type(model(**inputs)) is type(oracle(**inputs))
    assert model.num_parameters() == oracle.num_parameters()


@pytest.mark.slow
def test_to_moves_a_model(tiny, device):
    folder, oracle, _ = tiny("llama")
    model = load(folder, oracle, device="cpu")
    for target in device, "cpu":
        assert model.to(target).info()["device"].startswith(target)
        assert_equal_outputs(model, oracle, input_ids=random_ids(1, 9))


@pytest.mark.parametrize(
    ("family", "key"), [("gpt2", "n_embd"), ("t5", "d_model"), ("bert", "layer_norm_eps")]
)
def test_a_config_has_transformers_names(tiny, family, key):
    folder, oracle, _ = tiny(family)
    config = load(folder, oracle, device="cpu").config
    for name in (
        key,
        "hidden_size",
        "id2label",
        "label2id",
        "num_labels",
        "problem_type",
        "is_encoder_decoder",
    ):
        assert getattr(config, name) == getattr(oracle.config, name)
    assert not hasattr(config, "riddle")


def test_the_generation_config_can_be_changed_or_replaced(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama", **UNTIED).folder, tmp_path / "model")
    ends = list(range(2, 60))
    transformers.GenerationConfig(eos_token_id=ends, pad_token_id=1, repetition_penalty=0.3).save_pretrained(
        folder
    )
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model, ids = load(folder, oracle, device="cpu"), random_ids(2, 7)
    assert (model.generation_config.eos_token_id, model.generation_config.top_k) == (ends, None)
    for each in model, oracle:
        each.generation_config.repetition_penalty = None
        each.generation_config.update(max_new_tokens=13, bad_words_ids=[[100, 101], [102]])
    assert model.generate(ids).tolist() == oracle.generate(ids).tolist()
    assert_same_generation(model, oracle, ids, eos_token_id=None)
    model.generation_config = oracle.generation_config = transformers.GenerationConfig(
        max_length=12, num_beams=2
    )
    assert model.generate(inputs=ids).tolist() == oracle.generate(inputs=ids).tolist()


def test_none_of_it_imports_torch_or_transformers(tiny):
    program = """if True:
        import sys, plancha
        from optimum.grilly import AutoModelForCausalLM
        model = AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="cpu", torch_dtype="float16")
        rows = model.to(model.device).eval().get_input_embeddings()([[5, 6]])
        kept = {"output_scores": True, "return_dict_in_generate": True}
        output = model.generate(inputs_embeds=rows, max_new_tokens=3, stop_strings="never", **kept)
        assert model.compute_transition_scores(output.sequences, output.scores).shape == (1, 3)
        assert (model.dtype, model.generation_config.eos_token_id) == ("float16", 2)
        embedder = plancha.SentenceTransformer(sys.argv[2], device="cpu")
        assert embedder.similarity(embedder.encode_query("a"), embedder.encode(["a", "b"])).shape == (1, 2)
        assert not {"torch", "transformers"} & sys.modules.keys()
    """
    words = sys.executable, "-c", program, tiny("llama").folder, tiny("bert").folder
    done = subprocess.run(words, env=os.environ | {"PYTHONPATH": str(ROOT / "python")}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
