"""examples/, built outside the tree against an installed copy of the library."""

import shutil
import subprocess

import pytest

import plancha
from conftest import BUILD, ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    prefix, source, build = (
        folder / "prefix",
        shutil.copytree(ROOT / "examples", folder / "source"),
        folder / "build",
    )
    for arguments in (
        ["--install", BUILD, "--prefix", prefix],
        [
            "-S",
            source,
            "-B",
            build,
            "-G",
            "Ninja",
            f"-DCMAKE_PREFIX_PATH={prefix}",
            *(f"-DCMAKE_{language}_FLAGS=-pedantic-errors" for language in ("C", "CXX")),
            "-DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON",  # or the headers would be excused
        ],
        ["--build", build],
    ):
        subprocess.run(["cmake", *arguments], check=True)
    library = next(prefix.rglob("libplancha.so")).parent
    java = [
        "java",
        "-cp",
        "/usr/share/java/jna.jar",
        f"-Djna.library.path={library}",
        source / "Generate.java",
    ]
    return {"c": [build / "generate_c"], "c++": [build / "generate_cpp"], "java": java}


@pytest.mark.parametrize("language", ["c", "c++", "java"])
def test_example(programs, language, monkeypatch):
    monkeypatch.delenv("ALLOW_CPU_VULKAN")  # the examples take the default device

    def run_example(model):
        return subprocess.run([*programs[language], model, PROMPT], capture_output=True, encoding="utf-8")

    good, bad = run_example(MODEL), run_example("./no such model")
    assert good.returncode == 0, good.stderr
    assert "Paris" in good.stdout
    assert good.stdout == plancha.LLM(MODEL).generate(PROMPT, max_new_tokens=20, temperature=0)
    assert bad.returncode == 1
    assert "no such model" in bad.stderr
