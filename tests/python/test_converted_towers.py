"""Tiny vision models as llama.cpp's own converter writes them."""

import subprocess
import sys

import gguf
import pytest

import plancha
import test_converted_decoders
import vision_models
from test_converted_decoders import convert, settings
from test_decoders import assert_same_logits
from test_towers import assert_same_reply, conversation
from vision_models import CASES

pytestmark = pytest.mark.slow
saved, source = vision_models.saved, test_converted_decoders.source

# Its imports take seconds, so one process converts all.
CONVERT = """
import sys
import convert_hf_to_gguf

paths = sys.argv[1:]
for folder, file in zip(paths[::2], paths[1::2]):
    sys.argv[1:] = folder, "--mmproj", "--outtype", "f32", "--outfile", file
    convert_hf_to_gguf.main()
"""


@pytest.fixture(scope="module")
def converted(saved, source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    paths = [path for name in CASES for path in (saved(name)[0], folder / f"mmproj-{name}-f32.gguf")]
    result = subprocess.run(
        [sys.executable, "-c", CONVERT, *paths], cwd=source, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return folder


@pytest.mark.parametrize("name", CASES)
def test_a_converted_tower_equals_its_source(run, saved, converted, name):
    folder, model = saved(name)
    if name == "gemma3":  # the converter narrows this one matrix, whatever it is asked
        model = vision_models.build(name)
        matrix = model.model.multi_modal_projector.mm_input_projection_weight
        matrix.copy_(matrix.half())
    run("export", folder, converted / f"{name}.gguf", "--dtype", "float32")
    # The file does not hold Gemma 4's number of tokens, so that is its usual 280.
    sizes = [(84, 120), (120, 84)] if name.startswith("gemma4") else CASES[name].sizes
    with plancha.LLM(converted / f"{name}.gguf", device="cpu", dtype="float32") as llm:
        assert_same_reply(llm, name, model, conversation(sizes))


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl"])
def test_a_converted_decoder_equals_its_source_and_our_export(run, saved, source, tmp_path, name):
    folder, model = saved(name)
    path = convert(source, folder, model, tmp_path / "theirs.gguf")
    assert_same_logits(path, model)
    run("export", folder, tmp_path / "ours.gguf", "--dtype", "float32")
    ours, theirs = (settings(gguf.GGUFReader(it)) for it in (tmp_path / "ours.gguf", path))
    assert ours.items() >= theirs.items()
