"""Published models through llama.cpp's converter and quantiser into Plancha, and ours into llama.cpp.

llama.cpp is built into the folder that LLAMA_CPP names, by default one inside the build.
"""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import transformers

import gates
import plancha
from optimum.grilly.utils import load_weights
from oracle import load

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = " ".join(" ".join(topics.values()).split())
AWKWARD = "Schön, 1234 cafés!  It's\n\n\t fine 🙂 你好"
WINDOW = 512
SCORED = slice(WINDOW // 2, WINDOW - 1)  # the predictions that llama-perplexity counts


class LlamaCpp:
    def __init__(self, run, work):
        self.run, self.work = run, work
        self.folder = Path(os.environ.get("LLAMA_CPP", Path(os.environ["PLANCHA_BUILD"], "llama.cpp")))
        script = Path(__file__).parents[2] / "scripts/llama_cpp.sh"
        subprocess.run([script, self.folder], env=os.environ | {"PYTHON": sys.executable}, check=True)
        self.text = work / "text"
        self.text.write_text(PROSE[:36_000])

    def tool(self, name, *args):
        result = subprocess.run(
            [self.folder / "build/bin" / name, *map(str, args)], capture_output=True, errors="replace"
        )
        assert result.returncode == 0, result.stderr
        return result

    def figure(self, label, model, *args):
        result = self.tool("llama-perplexity", "-m", model, "-f", self.text, "-c", WINDOW, *args)
        return float(re.search(rf"{label} +([\d.]+)", result.stdout + result.stderr)[1])

    def convert(self, source, kind="f32"):
        path = self.work / f"{Path(source).name}-{kind}.gguf"
        if not path.exists():
            folder = self.run("pull", source).stdout.strip()
            converter = self.folder / "src/convert_hf_to_gguf.py"
            subprocess.run(
                [sys.executable, converter, folder, "--outtype", kind, "--outfile", path], check=True
            )
        return path

    def quantise(self, source, kind):
        path = source.with_suffix(f".{kind}.gguf")
        if not path.exists():
            self.tool("llama-quantize", "--allow-requantize", source, path, kind)
        return path


@pytest.fixture(scope="module")
def peer(run, tmp_path_factory):
    work = tmp_path_factory.mktemp("llama-cpp")
    yield LlamaCpp(run, work)
    for file in work.iterdir():
        file.unlink()


@pytest.mark.parametrize(
    ("name", "head"),
    [
        (SMOL, "ForCausalLM"),
        ("openai-community/gpt2", "ForCausalLM"),
        ("sentence-transformers/all-MiniLM-L6-v2", ""),
        ("google-t5/t5-small", "ForSeq2SeqLM"),
        ("google/flan-t5-small", "ForSeq2SeqLM"),
    ],
)
def test_a_converted_model_equals_transformers(peer, tmp_path, name, head):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    oracle = getattr(transformers, f"AutoModel{head}").from_pretrained(name, dtype=torch.float32)
    if oracle.config.model_type == "gpt2":  # the converter stops at the masks in the published file
        oracle.save_pretrained(name := tmp_path)
        tokenizer.save_pretrained(name)
    path = peer.convert(name)
    for text in AWKWARD, PROSE[:20_000]:
        assert plancha.Tokenizer(path).encode(text) == tokenizer(text)["input_ids"]
    inputs = {"input_ids": tokenizer(PROSE[:200], return_tensors="pt")["input_ids"]}
    if oracle.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    gates.assert_float32(load(path, oracle, device="cpu", dtype="float32")(**inputs)[0], oracle(**inputs)[0])
    path.unlink()


@functools.cache
def reference(peer, kind):
    """llama.cpp's file, transformers on its weights, and how far llama.cpp itself is from float32 on them."""
    path = peer.quantise(peer.convert(SMOL, "f16"), kind)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(
        False
    )
    oracle.load_state_dict(
        {name: torch.tensor(value) for name, value in load_weights(path).items()}, strict=False
    )
    exact, logits = peer.quantise(path, "F32"), ("--chunks", 4, "--kl-divergence-base", peer.work / "logits")
    peer.figure("PPL =", exact, *logits)
    exact.unlink()
    return path, oracle, peer.figure("Mean +KLD:", path, *logits, "--kl-divergence")


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
def test_the_quantised_gate(peer, device, kind):
    path, oracle, theirs = reference(peer, kind)
    windows = torch.tensor(plancha.Tokenizer(path).encode(PROSE[:20_000])[: 4 * WINDOW]).view(4, 1, WINDOW)
    model = load(path, oracle, device=device, dtype="auto")
    ours = sum(gates.mean_kl(model(ids)[0][:, SCORED], oracle(ids)[0][:, SCORED]) for ids in windows) / 4
    print(f"{kind} on {device}: mean KL {ours:.2e}, llama.cpp's {theirs:.2e}")
    assert ours < gates.MEAN_KL or ours <= 1.25 * theirs


def test_our_q4_k_m_is_as_good_as_theirs(peer, run):
    path = peer.work / "ours.gguf"
    run("export", SMOL, path, "--quantize", "q4_k_m")
    their_path = peer.quantise(peer.convert(SMOL, "f16"), "Q4_K_M")
    ours, theirs = (peer.figure("PPL =", file) for file in (path, their_path))
    print(f"perplexity {ours}, llama.cpp's {theirs}")
    assert ours <= 1.01 * theirs
    assert path.stat().st_size <= 1.001 * their_path.stat().st_size


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        (SMOL, "One, two, three, four,"),
        ("openai-community/gpt2", "1, 2, 3, 4, 5, 6,"),
        ("google/flan-t5-small", "translate English to German: The house is small."),
    ],
)
def test_llama_cpp_runs_our_export(peer, run, name, prompt):
    path = peer.work / "exported.gguf"
    run("export", name, path, "--quantize", "q8_0")
    ours = json.loads(run("generate", path, prompt, "-n", 4, "-t", 0, "--device", "cpu", "--json").stdout)[
        "text"
    ]
    options = "-n", 4, "--temp", 0, "-no-cnv", "--no-display-prompt", "--no-warmup"
    assert (
        peer.tool("llama-completion", "-m", path, "-p", prompt, *options).stdout.strip() == ours.strip() != ""
    )


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3", "bert"])
def test_llama_cpp_opens_the_other_families(peer, run, tiny, family):
    path = peer.work / "tiny.gguf"
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
    run("export", tiny(family, **shape).folder, path, "--quantize", "q4_k_m")
    options = "-p", 8, "-n", 0, "-r", 1, "-embd", int(family == "bert"), "-o", "json"
    assert json.loads(peer.tool("llama-bench", "-m", path, *options).stdout)[0]["avg_ts"] > 0
