"""Devices as a user meets them: the report, a shared or lost GPU, and other cards' limits."""

import json
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from conftest import BUILD, NAMED_DEVICES, ROOT
from oracle import assert_greedy_tokens
from serving import eventually, serve

GPU = next((name for name in (NAMED_DEVICES or "vulkan").split(",") if name.startswith("vulkan")), None)
NO_DRIVER = {"VK_ICD_FILENAMES": "/dev/null", "VK_DRIVER_FILES": "/dev/null"}
VALIDATION = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LOADER_DEBUG": "layer",
    "LD_PRELOAD": os.environ.get("PLANCHA_LAYER_PRELOAD", ""),
}


def read_profiles():
    lines = (ROOT / "tests/backends/vulkan/profiles.txt").read_text().splitlines()
    columns = next(line for line in lines if line.startswith("# name")).split()[1:]
    return [dict(zip(columns, line.split(), strict=True)) for line in lines if not line.startswith("#")]


@pytest.fixture(scope="module")
def gpu(run):
    """The Vulkan device under test, as `devices --json` lists it."""
    listed = json.loads(run("devices", "--json").stdout)
    found = [device for device in listed if GPU and GPU in (device["id"], device["id"].partition(":")[0])]
    return found[0] if found else pytest.skip("no Vulkan device to test")


def greedy(run, model, gpu, settings, prompt="a", tokens=24):
    """Generates in float32, checks the tokens against transformers, and returns standard error."""
    options = "--max-new-tokens", tokens, "--temperature", 0, "--dtype", "float32", "--device", gpu["id"]
    result = run("generate", model.folder, prompt, *options, "--json", env={"PLANCHA_VULKAN": settings})
    ids = model.tokenizer(prompt, return_tensors="pt")["input_ids"]
    assert_greedy_tokens(
        json.loads(result.stdout)["token_ids"], model.model, inputs=ids, max_new_tokens=tokens
    )
    return result.stderr


def op_tests(gpu, pattern, env, attempts=1):
    """Runs a part of test_backends under the validation layers, again if it crashes."""
    for _ in range(attempts):
        result = subprocess.run(
            [BUILD / "bin/test_backends", "--gtest_brief=1", f"--gtest_filter={pattern}"],
            env=os.environ | VALIDATION | {"PLANCHA_TEST_DEVICE": gpu["id"]} | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if result.returncode != -signal.SIGSEGV:
            break
    assert result.returncode == 0, re.sub(r".*LAYER:.*\n", "", result.stdout)
    assert re.search(r"PASSED  \] [1-9]", result.stdout)
    assert not re.findall(r".*(?:Validation Error|VUID-).*", result.stdout)
    if not re.search(r"Insert instance layer .?VK_LAYER_KHRONOS_validation", result.stdout):
        pytest.skip("passed, but the validation layers are not installed")


def test_the_report_says_why_there_is_no_gpu(run):
    env = NO_DRIVER | {"PLANCHA_VULKAN": "overlap=0"}
    text = run("devices", "--check", env=env).stdout
    report = json.loads(run("devices", "--check", "--json", env=env).stdout)
    (cpu,) = report["devices"]
    assert [(check["name"], check["passed"]) for check in cpu["checks"]] == [(t, True) for t in cpu["tiers"]]
    assert report["vulkan_problem"]
    for words in report["version"], report["vulkan_problem"], "PLANCHA_VULKAN=overlap=0", cpu["name"]:
        assert words in text
    assert text.count(": passed") == len(cpu["tiers"])


def test_a_failed_check_is_reported_and_fails_the_command(run, gpu):
    result = run("devices", "--check", env={"PLANCHA_VULKAN": "memory_bytes=1000"}, check=False)
    assert result.returncode == 1
    assert gpu["driver"] in result.stdout
    assert re.search(r"details: .* subgroup=\d+ ", result.stdout)
    assert "FAILED: out of GPU memory" in result.stdout


@pytest.mark.slow
def test_every_tier_passes_its_check(run, gpu, tmp_path):
    report = json.loads(run("devices", "--check", "--json", env={"XDG_CACHE_HOME": tmp_path}).stdout)
    checks = next(device["checks"] for device in report["devices"] if device["id"] == gpu["id"])
    assert {check["name"] for check in checks if check["passed"]} >= set(gpu["tiers"])


def test_an_old_nvidia_driver_is_named_and_passed_over(run, refusal, tiny, tmp_path):
    driver = "int cuInit(int flags) { return 0; } int cuDriverGetVersion(int* v) { *v = 11040; return 0; }"
    command = ["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=driver, text=True, check=True)
    env = NO_DRIVER | {"LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"}
    arguments = "generate", tiny("llama").folder, "a", "--max-new-tokens", 2
    cause = refusal(*arguments, "--device", "cuda", env=env)
    if "built without CUDA" in cause:
        pytest.skip("this build has no CUDA")
    assert "driver is too old: it has CUDA 11.4" in cause
    assert "running on cpu" in run(*arguments, env=env).stderr


def test_an_unknown_setting_is_refused(refusal):
    assert "no setting 'overlapp'" in refusal("devices", env={"PLANCHA_VULKAN": "overlapp=0"})


def test_processes_that_share_a_gpu_stay_right(run, tiny, gpu):
    model = tiny("llama")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda prompt: greedy(run, model, gpu, "overlap=1", prompt, tokens=100), "ab"))


def test_a_server_reports_a_lost_device_and_reloads(command, tiny, gpu, tmp_path):
    if not (
        loaders := [*Path("/usr").glob("lib*/libvulkan.so.1"), *Path("/usr").glob("lib/*/libvulkan.so.1")]
    ):
        pytest.skip("the Vulkan loader is not under /usr")
    lost = tmp_path / "lost"
    env = {"LD_LIBRARY_PATH": BUILD / "losing_loader", "REAL_LOADER": loaders[0], "LOST_WHILE": lost}
    request = {"prompt": "a", "max_tokens": 4, "temperature": 0}
    with serve(command, tiny("llama").folder, "--dtype", "float32", device=gpu["id"], env=env) as server:
        before = json.loads(server.request("/v1/completions", request).text)["choices"]
        lost.touch()
        for response in server.request("/v1/completions", request), server.request("/health"):
            assert response.status == 503
            assert "the GPU was lost" in response.text
        lost.unlink()
        eventually(lambda: server.request("/health").status == 200)
        assert json.loads(server.request("/v1/completions", request).text)["choices"] == before


@pytest.mark.slow
@pytest.mark.parametrize("profile", read_profiles(), ids=lambda profile: profile["name"])
def test_profile(run, tiny, gpu, profile, monkeypatch):
    tier = profile["tier"]
    settings = {
        "self_check": 0,
        "compile_ahead": 0,
        "kind": profile["kind"],
        "threads": profile["threads"],
        "shared_bytes": profile["shared"],
        "workgroups": profile["workgroups"],
        "allocation_bytes": int(profile["allocation_mib"]) << 20,
        "subgroup_control": profile["pins"],
        "matrices": int(tier == "matrix"),
        "emulate_fragments": int(tier == "fragments"),
    } | {
        name: profile[name]
        for name in ("float16", "dot", "mixed_dot", "cores")
        if name != "cores" or profile[name] != "0"
    }
    text = ",".join(f"{name}={value}" for name, value in settings.items())
    # A lane is 32 bits; lavapipe is unreliable with more than 8 of them.
    monkeypatch.setenv("LP_NATIVE_VECTOR_WIDTH", str(32 * min(int(profile["subgroup"]), 8)))
    if tier not in run("devices", env={"PLANCHA_VULKAN": text}).stdout:
        pytest.skip(f"this driver cannot stand in for the tier {tier}")
    greedy(run, tiny("llama"), gpu, text, "a prompt of some length", tokens=4)
    suites = "Decoders.Quantised", "Samples.ManyTies"
    op_tests(gpu, ":".join(f"{suite}/*_{tier}_auto" for suite in suites), {"PLANCHA_VULKAN": text})


@pytest.mark.slow
def test_kernels_stay_within_their_buffers(gpu):
    env = {"VK_KHRONOS_VALIDATION_GPUAV_ENABLE": "1", "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "1"}
    # Version 1.4.341 of the layer now and then crashes in its own gpuav::CommandBufferSubState::PostSubmit.
    op_tests(gpu, "Decoders.Floats/*_portable_auto:Decoders.Quantised/*_int8_auto", env, attempts=4)
