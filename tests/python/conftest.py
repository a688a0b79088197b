"""Fixtures for all Python tests. PLANCHA_BUILD names the build, PLANCHA_TEST_DEVICE the devices."""

import functools
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.setdefault("PLANCHA_BUILD", str(ROOT / "build"))).resolve()
NAMED_DEVICES = os.environ.get("PLANCHA_TEST_DEVICE")

# A shell's background jobs inherit an ignored Ctrl-C, and the tests that send one would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.setdefault("ALLOW_CPU_VULKAN", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A software driver compiles for seconds at each load, so only a few cases run there by default."""
    for item in items:
        marker = item.get_closest_marker("slow_on_vulkan")
        if marker and item.callspec.params["device"].startswith("vulkan"):
            values = list(item.callspec.params.values())
            if not any(all(value in values for value in case) for case in marker.args):
                item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def command():
    """The path of the built `plancha` program."""
    return BUILD / "bin" / "plancha"


@pytest.fixture(scope="session")
def run(command):
    """run(*args, input=None, env=None, check=True): runs `plancha`; `env` adds to the environment."""

    def run_command(*args, input=None, env=None, check=True, timeout=600):
        result = subprocess.run(
            [command, *map(str, args)],
            input=input or "",
            env=os.environ | {name: str(value) for name, value in (env or {}).items()},
            capture_output=True,
            encoding="utf-8",
            timeout=timeout,
        )
        assert result.returncode >= 0, f"killed by signal {-result.returncode}: {result.stderr}"
        assert result.returncode == 0 or not check, result.stderr
        return result

    return run_command


@pytest.fixture(scope="session", params=(NAMED_DEVICES or "cpu,vulkan").split(","))
def device(request, run):
    """Each back end in turn. One that PLANCHA_TEST_DEVICE names is never skipped."""
    if request.param == "vulkan" and not NAMED_DEVICES and "vulkan:" not in run("devices", "--json").stdout:
        pytest.skip("no Vulkan device")
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family, head=None, **config): a random model of tiny_models.py, made once. Leave it unchanged."""
    import tiny_models  # imports torch, which takes seconds

    @functools.cache
    def make(arguments):
        family, head, config = json.loads(arguments)
        return tiny_models.make(tmp_path_factory.mktemp(family), family, head, **config)

    return lambda family, head=None, **config: make(json.dumps([family, head, config], sort_keys=True))


@pytest.fixture(scope="session")
def refusal(run):
    """refusal(*args, ...): runs `plancha`, which must fail with a one-line cause, and returns that line."""

    def refused(*args, **options):
        result = run(*args, check=False, **options)
        *earlier, cause = result.stderr.splitlines()
        assert result.returncode != 0
        assert not result.stdout
        assert cause.startswith("plancha: error: ")
        assert all(line.startswith("plancha: running on") for line in earlier), result.stderr
        return cause

    return refused
