"""Models larger than the GPU: where their weights go, and that every placement gives the same tokens."""

import json
import re

import pytest

import gates
import gguf_files
import plancha
from mock_hub import MockHub
from oracle import assert_greedy_tokens, load
from tiny_models import random_ids

# Long enough to have weights streamed, and with repeats for the prompt lookup to guess from.
PROMPT = "one two three four five six seven, " * 3


@pytest.fixture
def gpu(device):
    return pytest.skip("only a GPU leaves weights on the host") if device == "cpu" else device


@pytest.fixture
def wide(tiny):
    shape = {"hidden_size": 128, "num_attention_heads": 8, "head_dim": 16, "intermediate_size": 4001}
    return tiny("llama", num_hidden_layers=8, **shape)


def limit(model, share):
    return f"memory_bytes={int((model.folder / 'model.safetensors').stat().st_size * share)}"


def greedy(run, model, *options, env=None):
    """Generates in float32, checks the tokens against transformers, and returns standard error."""
    options += "--max-new-tokens", 8, "--temperature", 0, "--dtype", "float32", "--json"
    result = run("generate", model.folder, PROMPT, *options, env=env)
    ids = model.tokenizer(PROMPT, return_tensors="pt")["input_ids"]
    assert_greedy_tokens(json.loads(result.stdout)["token_ids"], model.model, inputs=ids, max_new_tokens=8)
    return result.stderr


def test_a_model_larger_than_the_gpu_runs_as_inspect_says(run, wide, gpu):
    if not gpu.startswith("vulkan"):
        pytest.skip("only Vulkan has a setting that limits its memory")
    env = {"PLANCHA_VULKAN": limit(wide, 0.7)}
    said = json.loads(
        run("inspect", wide.folder, "--device", gpu, "--dtype", "float32", "--json", env=env).stdout
    )
    assert said["fits"]
    assert said["context_that_fits"] == said["context"]
    assert said["weight_bytes"] / 2 < said["host_bytes"] < said["weight_bytes"]
    assert re.search(
        r"^vulkan.* the MLPs of \d layers .* in host memory: the model does not fit", said["device"]
    )
    assert f"running on {said['device']}" in greedy(run, wide, "--device", gpu, env=env)


@pytest.mark.slow
@pytest.mark.parametrize("layers", [0, 1, 5])
def test_every_count_of_gpu_layers_gives_the_same_tokens(run, wide, gpu, layers):
    where = greedy(run, wide, "--device", gpu, "--gpu-layers", layers)
    assert (f"the MLPs of {8 - layers} layers" if layers else "running on cpu") in where


@pytest.mark.slow
def test_a_draft_and_a_second_gpu_go_with_weights_on_the_host(run, tiny, wide, gpu):
    options = "--device", f"{gpu},{gpu}", "--gpu-layers", 4, "--draft", tiny("llama").folder
    assert re.search(r"6 layers on .* 2 layers on .* the MLPs of 4 layers", greedy(run, wide, *options))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "t5"])
def test_encoders_run_with_weights_on_the_host(tiny, gpu, family):
    model = tiny(family)
    ours = load(model.folder, model.model, device=gpu, gpu_layers=1)
    assert "in host memory" in ours.info()["device"]
    inputs = {"input_ids": random_ids(2, 37)} | (
        {"decoder_input_ids": random_ids(2, 5)} if family == "t5" else {}
    )
    gates.assert_float32(ours(**inputs)[0], model.model(**inputs)[0])


def test_weights_that_must_be_on_a_gpu_and_do_not_fit_are_refused(run, refusal, wide, gpu):
    if not gpu.startswith("vulkan"):
        pytest.skip("only Vulkan has a setting that limits its memory")
    options, env = ("--device", gpu, "--gpu-layers", 8), {"PLANCHA_VULKAN": limit(wide, 0.1)}
    sizes = r"does not fit: vulkan:\d would hold [\d.]+ MB of weights and has [\d.]+ MB free"
    assert re.search(sizes, refusal("generate", wide.folder, "a", *options, env=env))
    assert re.search(sizes, run("inspect", wide.folder, *options, env=env).stdout)


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_inspect_downloads_no_weights(wide, tmp_path, monkeypatch, form):
    path = wide.folder if form == "folder" else gguf_files.write(tmp_path / "model.gguf", wide.model)
    files = {file.name: file.read_bytes() for file in (path.iterdir() if form == "folder" else [path])}
    with MockHub(files) as hub:
        sent = []
        hub.spoil = lambda body, start: sent.append(len(body)) or body
        scratch = tmp_path / "scratch"
        scratch.mkdir()
        for name, value in {"HF_ENDPOINT": hub.url, "no_proxy": "127.0.0.1", "TMPDIR": scratch}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        remote = plancha.inspect(hub.id, device="cpu", cache_dir=str(tmp_path / "cache"))
    local = plancha.inspect(path, device="cpu")
    assert local["fits"]
    assert remote == local | {"name": hub.id, "path": ""}
    assert 0 < sum(sent) < local["weight_bytes"] / 100
    assert not list(scratch.iterdir())
