"""`list` and `rm`, over a cache of the test's own."""

import fcntl
import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest

import gguf_files
import plancha
from mock_hub import cache_model


@pytest.fixture
def cache(tiny, tmp_path, monkeypatch):
    """A language model, an embedder, a repository of two GGUF files and a model that cannot run."""
    cache, ggufs = tmp_path / "hub", tmp_path / "ggufs"
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    ggufs.mkdir()
    for name, family in ("m-Q4_K_M.gguf", "qwen2"), ("m-Q8_0.gguf", "llama"):
        gguf_files.write(ggufs / name, tiny(family).model)
    cache_model(cache, "o/chat", tiny("llama").folder)
    cache_model(cache, "o/chat-GGUF", ggufs)
    cache_model(cache, "embedder", tiny("bert").folder)
    (cache_model(cache, "o/other", tiny("bert").folder) / "config.json").write_text('{"model_type": "other"}')
    return cache


def names():
    return {model["name"] for model in plancha.cached_models()}


def sizes(folder):
    """Of each file, with 0 for a link."""
    return {it: 0 if it.is_symlink() else it.stat().st_size for it in folder.rglob("*") if not it.is_dir()}


def test_list_names_what_can_run_as_other_commands_take_it(run, cache, tiny, tmp_path):
    cache_model(cache, "o/chat", tiny("qwen2").folder, "2" * 40, "v2")
    cache_model(cache, "o/chat", tiny("llama").folder, "3" * 40, "same-weights")
    listed = [json.loads(line) for line in run("list", "--json").stdout.splitlines()]
    assert listed == plancha.cached_models()
    assert names() == {"o/chat", "o/chat@v2", "o/chat-GGUF:Q4_K_M", "o/chat-GGUF:Q8_0", "embedder"}
    for model in listed:
        path = Path(model["path"])
        assert run("pull", model["name"]).stdout.strip() == str(path)
        assert model["bytes"] == sum(
            it.stat().st_size for it in (path.iterdir() if path.is_dir() else [path])
        )
    rows = {line.split()[0]: line.split()[2:] for line in run("list").stdout.splitlines()}
    assert rows["embedder"] == ["kB", "bert", "embed", "just", "now"]
    empty = run("list", env={"HF_HUB_CACHE": tmp_path / "none"})
    assert not empty.stdout
    assert "plancha pull" in empty.stderr


def test_rm_says_what_goes_and_asks_first(run, refusal, cache):
    before = sizes(cache)
    for answer in "", "\n", "no\n":
        asked = run("rm", "o/chat", input=answer, check=False)
        assert asked.returncode == 1
        assert all(part in asked.stderr for part in ("models--o--chat,", "model.safetensors", "[y/N]"))
    assert "Did you mean the cached embedder?" in refusal("rm", "--yes", "o/chat", "embeder")
    assert "o/chat-GGUF:Q4_K_M, o/chat-GGUF:Q8_0" in refusal("rm", "--yes", "o/chat-GGUF")
    for wrong in "o/chat:Q8_0", "o/chat@v9", "..", "o/..", "o/chat@..", "", cache / "models--o--chat":
        refusal("rm", "--yes", wrong)
    assert sizes(cache) == before
    run("rm", "o/chat", input="Y\r\n")
    assert sizes(cache) == {it: size for it, size in before.items() if "models--o--chat" not in it.parts}
    assert not (cache / "models--o--chat").exists()


def test_rm_leaves_other_quantisations_and_revisions(run, cache, tiny):
    cache_model(cache, "o/chat", tiny("qwen2").folder, "2" * 40, "v2")  # with the same tokenizer
    before = sizes(cache)
    planned = [plancha.remove_model(name, dry_run=True) for name in ("o/chat-GGUF:q8_0", "o/chat@v2")]
    assert sizes(cache) == before
    assert plancha.remove_model("hf.co/o/chat-GGUF:Q8_0") == planned[0]
    assert planned[0]["files"] == [f"{'1' * 40}/m-Q8_0.gguf"]
    assert json.loads(run("rm", "o/chat@v2", "-y", "--json").stdout) == planned[1] | {"name": "o/chat@v2"}
    freed = sum(before.values()) - sum(sizes(cache).values())
    assert freed == sum(removal["bytes"] for removal in planned) + len("2" * 40)
    assert names() == {"o/chat", "o/chat-GGUF:Q4_K_M", "embedder"}
    run("tokenize", "o/chat", "its files are whole")
    assert not huggingface_hub.scan_cache_dir(cache).warnings


def test_rm_follows_no_link_but_to_a_blob_that_nothing_else_needs(run, refusal, cache, tiny, tmp_path):
    """The layout is that of huggingface_hub's store for blobs that repositories share."""
    outside, shared = tmp_path / "mine.txt", cache / "blobs" / "ab" / ("ab" * 32)
    outside.write_text("mine")
    shared.parent.mkdir(parents=True)
    (cache / "blobs" / ".huggingface-shared-blobs").write_text("1\n")
    for id in "o/first", "o/second":
        snapshot = cache_model(cache, id, tiny("llama").folder)
        blob = shutil.move(weights := (snapshot / "model.safetensors").resolve(), shared)
        weights.symlink_to(Path("../..") / blob.relative_to(cache))
        (snapshot / "file").symlink_to(outside)
        (snapshot / "folder").symlink_to(tmp_path)
    locks = cache / ".locks" / "models--o--first"
    locks.mkdir(parents=True)
    with open(locks / "download.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "is downloading" in run("rm", "o/first", "-y", check=False).stderr
    size = shared.stat().st_size
    assert plancha.remove_model("o/first")["bytes"] < size
    assert "o/second" in names()
    assert plancha.remove_model("o/second")["bytes"] > size
    assert not shared.exists()
    assert outside.read_text() == "mine"
    assert "o/chat" in names()
