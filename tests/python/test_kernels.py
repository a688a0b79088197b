"""Users' own kernels: on arrays, inside models, and when they are wrong."""

import copy
import re
import subprocess

import numpy as np
import pytest
import torch

import gates
import plancha
from conftest import ROOT
from oracle import assert_equal_outputs, assert_greedy_tokens, cast, edited, load, sample_inputs


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)


def register(name, expression, function):
    """`expression` is C, of a number `v` in column `c`."""
    body = "EACH(i) {{ float v = {}; int c = int(i - START); {} = {}; }}"
    return plancha.register_kernel(
        name,
        glsl="#define INFINITY (1.0 / 0.0)\nvoid main() { "
        + body.format("x.at[i]", "result.at[i]", expression)
        + " }",
        cuda="KERNEL { " + body.format("in.x[i]", "in.result[i]", expression) + " }",
        cpu=lambda call: function(call.x),
    )


@pytest.fixture(scope="module")
def relu2():
    return register("relu2", "v > 0 ? v * v : 0", lambda x: np.maximum(x, 0) ** 2)


def test_the_manuals_python(monkeypatch):
    monkeypatch.delenv("ALLOW_CPU_VULKAN")  # the examples take the default device
    names = {}
    exec("".join(examples("python")), names)
    assert names["llm"].info()["device"]


def test_the_manuals_shader_as_source_and_as_spirv(device):
    if not device.startswith("vulkan"):
        pytest.skip("SPIR-V is for Vulkan")
    (source,) = examples("glsl")
    command = ["glslc", "-fshader-stage=compute", "--target-env=vulkan1.2", "-o", "-", "-"]
    spirv = subprocess.run(command, input=source.encode(), capture_output=True, check=True).stdout
    x, y = np.random.default_rng(0).normal(size=(2, 3, 301)).astype(np.float32)
    for code in {"spirv": spirv}, {"glsl": source}, {"glsl": "\ufeff" + source.replace("\n", "\r\n")}:
        assert (plancha.register_kernel("sum", **code)(x, y, device=device) == x + y).all()
    for damaged in spirv[:-40], b"not SPIR-V at all, 24 by":
        with pytest.raises(ValueError, match="SPIR-V"):
            plancha.register_kernel("sum", spirv=damaged)(x, device=device)


@pytest.mark.parametrize("shape", [(1,), (2, 3, 131), (70000, 3), (1, 600001), (0, 5)], ids=str)
def test_arrays_of_any_shape(relu2, device, shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    np.testing.assert_array_equal(relu2(x, device=device), np.maximum(x, 0) ** 2, strict=True)


@pytest.mark.parametrize(
    ("family", "head", "key"),
    [
        ("llama", "CausalLM", "hidden_act"),
        ("gpt2", "CausalLM", "activation_function"),
        ("bert", "MaskedLM", "hidden_act"),
    ],
)
@pytest.mark.slow_on_vulkan(["llama"])
def test_an_activation(relu2, tiny, tmp_path, device, family, head, key):
    folder, oracle, _ = tiny(family, head, **{key: "relu2"})
    inputs = sample_inputs(oracle)
    assert_equal_outputs(load(folder, oracle, device=device), oracle, **inputs)

    other = edited(folder, tmp_path, {key: "silu"})
    ours = load(other, oracle, device=device, dtype="auto", activation=relu2.name)(**inputs)
    theirs = (model(**inputs).logits for model in (oracle, cast(oracle, torch.bfloat16)))
    gates.assert_like_bfloat16(ours.logits, *theirs)


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.slow_on_vulkan(["llama"])
def test_a_logits_processor(tiny, device, family):
    def odd_and_unlikely(x):
        return np.where(np.arange(x.shape[-1]) % 2, -x, -np.inf)

    kernel = register("odd", "c % 2 == 1 ? -v : -INFINITY", odd_and_unlikely)
    folder, oracle, tokenizer = tiny(family)
    llm = plancha.LLM(folder, device=device, dtype="float32", logits_processor=kernel.name)
    assert_greedy_tokens(
        llm.generate("the rain", max_new_tokens=12, temperature=0).tokens,
        oracle,
        inputs=tokenizer("the rain", return_tensors="pt")["input_ids"],
        max_new_tokens=12,
        logits_processor=[lambda _, scores: torch.from_numpy(odd_and_unlikely(scores.numpy()))],
    )
    assert all(
        token % 2 for token in llm.generate("the rain", max_new_tokens=30, temperature=9, top_k=0).tokens
    )


def test_a_mistake_gives_the_compilers_message(tiny, device):
    if device == "cpu":
        pytest.skip("nothing is compiled for the CPU")
    kernel = plancha.register_kernel(
        "bad", glsl="void main() {\nnowhere = 1; }", cuda="KERNEL {\nnowhere = 1; }"
    )
    message = r"kernel 'bad' does not compile: .*2.*nowhere"
    with pytest.raises(ValueError, match=message):
        kernel([1], device=device)
    with pytest.raises(ValueError, match=message):
        plancha.LLM(tiny("llama").folder, device=device, activation="bad")


def test_a_device_that_it_has_no_code_for(tiny, device):
    kernel = plancha.register_kernel(
        "some", **({"cuda": "KERNEL {}"} if device == "cpu" else {"cpu": lambda it: it.x})
    )
    with pytest.raises(NotImplementedError, match="kernel 'some' has no"):
        kernel([1], device=device)
    if device != "cpu":
        assert plancha.LLM(tiny("llama").folder, activation="some").info()["device"].startswith("cpu")


def test_a_failing_function_leaves_the_model_usable(tiny):
    actions = [lambda x: 1 / 0, lambda x: x[:, 1:], lambda x: llm.generate("a")]
    plancha.register_kernel("moody", cpu=lambda call: actions.pop(0)(call.x) if actions else call.x)
    folder = tiny("llama").folder
    llm, options = plancha.LLM(folder, logits_processor="moody"), {"max_new_tokens": 5, "temperature": 0}
    for cause in "ZeroDivisionError", "returned the shape", "cannot call the model":
        with pytest.raises(ValueError, match=f"kernel 'moody' failed.*{cause}"):
            llm.generate("the rain", **options)
    expected = plancha.LLM(folder, device="cpu").generate("the rain", **options)
    assert llm.generate("the rain", **options) == copy.copy(llm).generate("the rain", **options) == expected


def test_refusals(relu2, tiny):
    for cause, call in {
        "has no code": lambda: plancha.register_kernel("empty"),
        "8 parameters": lambda: relu2([1], parameters=range(9)),
        "one shape": lambda: relu2([1], [1, 2]),
        "1 to 3 inputs": lambda: relu2(*[[1]] * 4),
        "no kernel 'absent'": lambda: plancha.LLM(tiny("llama").folder, activation="absent"),
        "only a model that generates": lambda: plancha.Embedder(
            tiny("bert").folder, logits_processor="relu2"
        ),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()
