"""What an export may replace, and what becomes of a loaded model when its file changes."""

import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import plancha
from optimum.grilly.export import save_folder

WEIGHTS = "model.safetensors"


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def with_one_weight(source, folder, value):
    shutil.copytree(source, folder)
    weights = load_file(folder / WEIGHTS)
    weights["model.layers.1.mlp.up_proj.weight"][-1, -1] = value
    save_file(weights, folder / WEIGHTS)
    return folder


@pytest.mark.parametrize("output", ["folder", "model.gguf"])
def test_only_the_same_model_is_replaced_unasked(run, refusal, tiny, tmp_path, output):
    source, out = tiny("llama").folder, tmp_path / "out"
    out.mkdir()
    for dtype in "float16", "float16", "bfloat16", "float32":
        run("export", source, out / output, "--dtype", dtype)
    before = contents(out)
    for other in tiny("qwen2").folder, with_one_weight(source, tmp_path / "tuned", 0.5):
        assert "another model" in refusal("export", other, out / output)
    assert contents(out) == before
    save_folder(out / output, tmp_path / "tuned", overwrite=True)
    assert contents(out) != before


def test_overwriting_leaves_nothing_of_the_old_model(run, tiny, tmp_path):
    old, fresh = tmp_path / "old", tmp_path / "fresh"
    tiny("llama").model.save_pretrained(old, max_shard_size="60KB")
    tiny("llama").tokenizer.save_pretrained(old)
    (old / "1_Pooling").mkdir()
    (old / "1_Pooling/config.json").write_text("{}")
    (old / "modules.json").write_text('[{"path": "1_Pooling"}]')
    (old / "notes.txt").write_text("mine")
    run("export", tiny("bert").folder, fresh)
    save_folder(old, tiny("bert").folder, overwrite=True)
    assert contents(old) == contents(fresh) | {"notes.txt": b"mine"}


def test_a_tokenizer_may_be_saved_before_the_weights(run, tiny, tmp_path):
    tiny("llama").tokenizer.save_pretrained(tmp_path)
    for _ in range(2):
        save_folder(tmp_path, tiny("llama").folder, tokenizer=False)
    assert plancha.Tokenizer(tmp_path).encode("Hi") == tiny("llama").tokenizer.encode("Hi")


def test_the_source_and_other_files_are_replaced_only_on_request(run, refusal, tiny, tmp_path):
    path = tmp_path / "model.gguf"
    path.write_text("mine")
    assert "another file" in refusal("export", tiny("llama").folder, path)
    path.write_text("")
    path.chmod(0o600)
    run("export", tiny("llama").folder, path)
    assert "the model itself" in refusal("export", path, path, "--dtype", "float16")
    assert "split" in refusal("export", path, tmp_path / "m-00001-of-00002.gguf")
    run("export", path, tmp_path / "narrow.gguf", "--dtype", "float16")
    save_folder(path, path, dtype="float16", overwrite=True)
    assert path.read_bytes() == (tmp_path / "narrow.gguf").read_bytes()
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("output", ["folder", "model.gguf"])
def test_a_weight_never_becomes_infinite(run, refusal, tiny, tmp_path, output):
    source = with_one_weight(tiny("llama").folder, tmp_path / "large", 1e5)
    cause = refusal("export", source, tmp_path / output, "--dtype", "float16")
    assert "up_proj.weight has a weight of 100000, which F16 cannot hold" in cause
    assert not (tmp_path / output).is_file()
    assert not list(tmp_path.glob(f"{output}/*"))
    run("export", source, tmp_path / output, "--dtype", "bfloat16")


@pytest.mark.parametrize("name", [WEIGHTS, "model.gguf"])
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_loaded_model_no_longer_needs_its_files(run, tiny, tmp_path, family, name):
    source = tiny(family, tie_word_embeddings=False).folder
    path = tmp_path if name == WEIGHTS else tmp_path / name
    run("export", source, path)
    model = plancha.Embedder(path, device="cpu")
    before = model.encode("some words")
    for file in tmp_path.iterdir():
        with open(file, "r+b") as opened:
            opened.write(bytes(file.stat().st_size))
    np.testing.assert_array_equal(model.encode("some words"), before)
    for file in tmp_path.iterdir():
        os.truncate(file, 0)
    np.testing.assert_array_equal(model.encode("some words"), before)


def test_a_table_that_stays_in_its_file_gives_an_error_if_that_changes(tiny, tmp_path):
    folder = shutil.copytree(tiny("bert").folder, tmp_path / "model")
    weights, config = load_file(folder / WEIGHTS), json.loads((folder / "config.json").read_text())
    name, rows = "embeddings.word_embeddings.weight", (129 << 18) // config["hidden_size"]
    save_file(weights | {name: np.resize(weights[name], (rows, config["hidden_size"]))}, folder / WEIGHTS)
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": rows}))
    model = plancha.Embedder(folder, device="cpu")
    expected = plancha.Embedder(tiny("bert").folder, device="cpu").encode("some words")
    np.testing.assert_array_equal(model.encode("some words"), expected)
    os.truncate(folder / WEIGHTS, 0)
    with pytest.raises(ValueError, match="has changed since it was opened"):
        model.encode("some words")
