"""Each way to install Plancha, tried as a user would. These build the last commit afresh: minutes each."""

import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from conftest import ROOT

pytestmark = pytest.mark.slow

CHAT = 'chat HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" --temperature 0'
EXAMPLE = """
from optimum.grilly import GrillyModelForCausalLM, export_to_grilly
from transformers import AutoTokenizer

export_to_grilly("HuggingFaceTB/SmolLM2-135M-Instruct", output_dir="./smol")
model = GrillyModelForCausalLM.from_pretrained("./smol")
tokenizer = AutoTokenizer.from_pretrained("./smol")
ids = tokenizer("Rivers flow", return_tensors="np")["input_ids"]
print(tokenizer.decode(model.generate(ids, max_new_tokens=50, temperature=0.8, top_k=40)[0]))
"""
# torch makes the system's C++ library global, so that its symbols come before those of whatever loads later.
AFTER_TORCH = """
import ctypes

ctypes.CDLL("libstdc++.so.6", ctypes.RTLD_GLOBAL)
import plancha

try:
    plancha.LLM("./no such model")
except FileNotFoundError:
    llm = plancha.LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
    print(llm.generate("The capital of France is", max_new_tokens=8, temperature=0))
"""
NEW_ENVIRONMENT = "python3 -m venv venv; . venv/bin/activate"
GIT_INSTALL = "pip install git+file:///root/plancha"


class Shell:
    """Runs scripts in a folder, with no conda client and none of the tests' own settings."""

    def __init__(self, folder, launcher=()):
        self.folder, self.launcher = folder, launcher
        subprocess.run(["git", "clone", "--quiet", ROOT, folder / "plancha"], check=True)

    def run(self, script, succeeds=True):
        ours = ("PLANCHA_", "PYTHON", "VK_", "ALLOW_CPU_VULKAN", "SSL_CERT_", "TMPDIR", "CXX")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        done = subprocess.run(
            [*self.launcher, "bash", "-ec", script],
            cwd=self.folder,
            env=environment | {"PATH": "/usr/bin:/usr/sbin", "DEBIAN_FRONTEND": "noninteractive"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert (done.returncode == 0) == succeeds, done.stdout[-8000:]
        return done.stdout

    def add_micromamba(self):
        """To a new system."""
        if not shutil.which("micromamba"):
            pytest.skip("needs micromamba")
        shutil.copy(shutil.which("micromamba"), self.folder.parent / "usr/bin")

    def assert_python_works(self):
        """In the environment named venv."""
        (self.folder / "example.py").write_text(EXAMPLE)
        (self.folder / "after_torch.py").write_text(AFTER_TORCH)
        assert "Paris" in self.run("venv/bin/python after_torch.py")
        assert "Paris" in self.run(f"venv/bin/plancha {CHAT}")
        assert "--no-tokenizer" in self.run("venv/bin/optimum-grilly-export --help")
        assert "Rivers flow" in self.run("venv/bin/pip install -q transformers; venv/bin/python example.py")
        assert "torch" not in self.run("venv/bin/pip list")


@pytest.fixture
def debian(tmp_path):
    """debian(suite, packages): a shell in a new, minimal system."""
    if os.geteuid() != 0 or not shutil.which("debootstrap"):
        pytest.skip("needs root and debootstrap")
    root = tmp_path / "debian"

    def make(suite, packages):
        subprocess.run(["debootstrap", "--variant=minbase", suite, root], check=True, capture_output=True)
        if (local := Path("/usr/local/share/ca-certificates")).is_dir():
            shutil.copytree(local, root / local.relative_to("/"))
        launcher = ["unshare", "--pid", "--fork", "--mount-proc", f"--root={root}", "--wd=/root"]
        shell = Shell(root / "root", launcher)
        shell.run(f"apt-get update; apt-get install -y --no-install-recommends ca-certificates {packages}")
        return shell

    yield make
    shutil.rmtree(root, ignore_errors=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True
    )
    return next(folder.glob("plancha-*-py3-none-linux_*.whl"))


def test_wheel_installs_beside_optimum_with_each_extra(wheel, tmp_path):
    assert "optimum/__init__.py" not in zipfile.ZipFile(wheel).namelist()
    shell = Shell(tmp_path)
    shell.run(f"{NEW_ENVIRONMENT}; pip install '{wheel}[gpu]'; pip install --no-deps optimum")
    shell.run("venv/bin/python -c 'import optimum.grilly, optimum.version'")
    shell.assert_python_works()
    planned = shell.run(f"venv/bin/pip install --dry-run --no-deps '{wheel}[export,all,dev]'")
    assert "does not provide" not in planned


def test_wheel_keeps_its_cpp_library_to_itself(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    package = tmp_path / "plancha"
    for binary in (package / "bin/plancha", package / "lib/libplancha.so", *package.glob("lib/*-cuda-*")):
        needed = subprocess.check_output(["objdump", "--private-headers", binary], text=True)
        assert "libstdc++" not in needed
        assert "libgcc_s" in needed
        assert not re.findall(r"GCC_1[3-9]", needed)
        exported = subprocess.check_output(["nm", "--dynamic", "--defined-only", binary], text=True)
        standard = re.findall(r"__cxa_\w+|__gxx_\w+|_ZN?K?St\w+", exported)
        assert not [name for name in standard if "plancha" not in name]  # templates of our types cannot clash


@pytest.mark.parametrize(
    ("suite", "glibc", "libstdcxx"), [("bookworm", "2.36", "6.0.30"), ("trixie", "2.41", "6.0.33")]
)
def test_wheel_on_a_plain_system_with_no_vulkan_loader(wheel, debian, suite, glibc, libstdcxx):
    if platform.libc_ver()[1] > glibc:
        pytest.skip("a wheel needs the glibc that it was built with")
    shell = debian(suite, "python3-venv")
    shell.run(f"ls /usr/lib/*/libstdc++.so.{libstdcxx}")
    shutil.copy(wheel, shell.folder)
    shell.run(f"{NEW_ENVIRONMENT}; pip install {wheel.name}")
    shell.assert_python_works()


def test_git_install_with_only_an_old_compiler_and_micromamba(debian):
    shell = debian("bookworm", "g++ git python3-venv")
    assert "needs GCC 13 or later" in shell.run(f"{NEW_ENVIRONMENT}; {GIT_INSTALL}", succeeds=False)
    shell.add_micromamba()
    shell.run(f"venv/bin/{GIT_INSTALL}")
    shell.assert_python_works()


def test_git_install_names_the_packages_that_are_missing(debian):
    refusal = debian("trixie", "g++ git python3-venv").run(
        f"{NEW_ENVIRONMENT}; {GIT_INSTALL}", succeeds=False
    )
    assert f"sudo apt-get install {(ROOT / 'cmake/debian-packages.txt').read_text().strip()}" in refusal


def test_run_on_a_fresh_debian_12_needs_only_micromamba(debian):
    shell = debian("bookworm", "")
    assert "put micromamba on PATH" in shell.run(f"plancha/run {CHAT}", succeeds=False).splitlines()[-1]
    shell.add_micromamba()
    assert "Paris" in shell.run(f"plancha/run {CHAT}")


def test_debian_13_builds_every_tier_into_a_package_that_chats(debian):
    shell = debian("trixie", "dpkg-dev file")
    assert "cooperative" not in shell.run("plancha/run devices")
    shell.run("cd plancha/build; ninja package; apt-get install -y --no-install-recommends ./plancha_*.deb")
    assert "Paris" in shell.run(f"rm -r plancha; plancha {CHAT}")
