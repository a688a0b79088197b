"""Tiny decoders as llama.cpp's own converter writes them. LLAMA_CPP names the folder for its source."""

import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

import decoder_models
from decoder_models import CASES
from test_decoders import assert_same_logits

pytestmark = pytest.mark.slow
saved = decoder_models.saved

# The converter knows a tokenizer only by its hash, so these files get none.
CONVERT = """
import sys
import convert_hf_to_gguf, conversion

def without_vocabulary(kind):
    kind.set_vocab = conversion.TextModel._set_vocab_none
    for subclass in kind.__subclasses__():
        without_vocabulary(subclass)

conversion.load_all_models()
without_vocabulary(conversion.TextModel)
# It does not know that transformers has renamed the layer type "attention".
conversion.granite.GraniteHybridModel.get_attn_layers = lambda model: range(model.block_count)
sys.argv += "--outtype", "f32"
convert_hf_to_gguf.main()
"""


@pytest.fixture(scope="module")
def source():
    folder = Path(os.environ.get("LLAMA_CPP", Path(os.environ["PLANCHA_BUILD"], "llama.cpp")))
    script = Path(__file__).parents[2] / "scripts/llama_cpp.sh"
    subprocess.run([script, folder, "--source-only"], env=os.environ | {"PYTHON": sys.executable}, check=True)
    return folder / "src"


def settings(file):
    architecture = file.fields["general.architecture"].contents()
    return {
        name.removeprefix(f"{architecture}."): field.contents()
        for name, field in file.fields.items()
        if name.startswith(f"{architecture}.")
    }


def convert(source, folder, oracle, path, *options, script=CONVERT):
    command = [sys.executable, "-c", script, folder, "--outfile", path, *options]
    result = subprocess.run(command, cwd=source, capture_output=True, text=True)
    if f"Model {type(oracle).__name__} is not supported" in result.stderr:
        pytest.skip(f"this converter lacks {type(oracle).__name__}")
    assert result.returncode == 0, result.stderr
    return path


@pytest.mark.parametrize("case", CASES)
def test_a_converted_file_equals_its_source_and_our_export(run, saved, source, tmp_path, case):
    folder, oracle = saved(case)
    path = convert(source, folder, oracle, tmp_path / "theirs.gguf")
    assert_same_logits(path, oracle, length=21)
    assert_same_logits(path, oracle)

    run("export", folder, tmp_path / "ours.gguf", "--dtype", "float32")
    ours, theirs = (gguf.GGUFReader(tmp_path / name) for name in ("ours.gguf", "theirs.gguf"))
    tensors = {tensor.name: tensor.data for tensor in ours.tensors}
    assert tensors.keys() == {tensor.name for tensor in theirs.tensors}
    for tensor in theirs.tensors:
        np.testing.assert_array_equal(tensors[tensor.name], tensor.data, tensor.name)
    stated = settings(ours)
    for name, value in settings(theirs).items():
        if not name.startswith(
            ("ssm.", "expert_", "rope.scaling.finetuned")
        ):  # Granite 4's, of layers that it lacks
            np.testing.assert_array_equal(stated[name], value, name)  # one number stands for every layer
