"""Downloads from a mock Hub into a cache of the test's own, and the faults on the way."""

import json
import os
import random
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path

import gguf
import numpy as np
import pytest

import gguf_files
from mock_hub import MockHub

WEIGHTS = "model.safetensors"
SIZE = 300_000


@pytest.fixture
def hub(tmp_path, monkeypatch):
    modules = [{"path": ""}, {"path": "1_Pooling"}]
    files = {
        "README.md": b"not needed",
        "config.json": b'{"model_type": "llama"}',
        "modules.json": json.dumps(modules).encode(),
        "1_Pooling/config.json": b"{}",
        "merges.txt": b"",
        "pytorch_model.bin": b"not needed",
        WEIGHTS: random.Random(0).randbytes(SIZE),
    }
    with MockHub(files) as server:
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


@pytest.fixture
def pull(run, hub):
    """Pulls, checks what arrived against the Hub, and returns its path."""

    def pull_model(model=hub.id, **env):
        path = Path(json.loads(run("pull", model, "--json", env=env).stdout)["path"])
        assert all(file.read_bytes() == hub.files[str(file.relative_to(path))] for file in path.rglob("*.*"))
        return path

    return pull_model


def starts(hub):
    return [start for name, start in hub.downloads if name == WEIGHTS]


def test_takes_only_what_the_model_needs_and_only_once(hub, pull, tmp_path):
    folder = pull()
    assert folder == tmp_path / "hub/models--owner--model/snapshots" / hub.commit
    assert pull() == folder
    needed = [WEIGHTS, "config.json", "modules.json", "1_Pooling/config.json"]
    assert sorted(name for name, _ in hub.downloads) == sorted(needed)


def test_shares_the_cache_with_huggingface_hub(hub, pull):
    def theirs(name, **options):
        code = f"import huggingface_hub as h; print(h.hf_hub_download({hub.id!r}, {name!r}, **{options}))"
        return Path(subprocess.check_output([sys.executable, "-c", code], text=True).strip())

    weights = theirs(WEIGHTS)
    assert pull() == weights.parent
    assert starts(hub) == [0]
    assert theirs("1_Pooling/config.json", local_files_only=True).read_bytes() == b"{}"


def test_a_new_commit_is_followed_and_unchanged_files_are_kept(hub, pull, tmp_path):
    old = pull()
    hub.commit, hub.files["config.json"] = "2" * 40, b'{"model_type": "qwen2"}'
    assert pull().name == hub.commit
    assert starts(hub) == [0]
    assert pull(HF_HUB_OFFLINE=1).name == hub.commit
    hub.files["config.json"] = (old / "config.json").read_bytes()
    assert pull(f"{hub.id}@{old.name}", HF_HUB_OFFLINE=1) == old
    assert pull(HF_HUB_CACHE=tmp_path / "other").is_relative_to(tmp_path / "other")


def test_the_cache_serves_when_the_hub_does_not(hub, pull, refusal):
    assert "HF_HUB_OFFLINE" in refusal("pull", hub.id, env={"HF_HUB_OFFLINE": 1})
    assert not hub.tokens
    folder = pull()
    hub.commit, hub.listed_ids[WEIGHTS] = "2" * 40, "0" * 64  # an update that fails
    assert pull() == folder
    hub.status = 503
    assert pull() == folder
    hub.answering.clear()
    assert pull() == folder


def test_missing_models_and_weights_are_named(hub, refusal):
    assert "owner/other was not found" in refusal("pull", "owner/other")
    assert "no file, folder or Hub id" in refusal("pull", "./no/such/folder")
    assert "no GGUF file" in refusal("pull", f"{hub.id}:Q4_K_M")
    del hub.files[WEIGHTS]
    assert "optimum-grilly-export" in refusal("pull", hub.id)
    hub.status = 500
    assert "HTTP status 500" in refusal("pull", hub.id)


def test_shards_follow_the_index(hub, pull):
    hub.files["a #1.safetensors"], hub.files["unused.safetensors"] = hub.files.pop(WEIGHTS), b"x"
    hub.files[f"{WEIGHTS}.index.json"] = b'{"weight_map": {"w": "a #1.safetensors"}}'
    assert [file.name for file in pull().glob("*.safetensors")] == ["a #1.safetensors"]


def test_a_quantisation_picks_its_file_and_all_its_parts(hub, pull, refusal):
    parts = [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    names = ["m.Q6_K.gguf", "m.Q6_K_L.gguf", "m-bf16.gguf", "m-f16.gguf", "mmproj-f16.gguf", *parts]
    hub.files = {name: name.encode() for name in names}
    for quant, name in [
        ("q6_k", "m.Q6_K.gguf"),
        ("F16", "m-f16.gguf"),
        ("m-bf16.gguf",) * 2,
        ("Q8_0", parts[0]),
    ]:
        assert pull(f"{hub.id}:{quant}").read_text() == name
    assert (parts[1], 0) in hub.downloads
    assert ("mmproj-f16.gguf", 0) in hub.downloads
    assert f"try {hub.id}:Q6_K_L. It has Q8_0, BF16" in refusal("pull", f"{hub.id}:Q6_K_M")
    assert pull().read_text() == "m.Q6_K.gguf"
    hub.files |= {name: name.encode() for name in ["m-Q4_0.gguf", "m-Q4_K_M.gguf", "mtp-m-Q4_K_M.gguf"]}
    assert pull().read_text() == pull(f"hf.co/{hub.id}:latest").read_text() == "m-Q4_K_M.gguf"
    hub.files["other-Q4_K_M.gguf"] = b""
    assert "m-Q4_K_M.gguf, other-Q4_K_M.gguf" in refusal("pull", hub.id)


def test_an_address_from_a_browser_names_a_model(hub, pull, refusal):
    folder, page = pull(), f"https://huggingface.co/{hub.id}"
    for address in page, f"{page}/", f"{page}/tree/main", f"{page}/blob/main/config.json#L2", f"{page}?x=1":
        assert pull(address) == folder
    assert pull(f"{hub.url}/{hub.id}/discussions/3") == pull(f"hf.co/{hub.id}@main") == folder
    pull(f"{page}/tree/refs%2Fpr%2F1")
    assert (folder.parents[1] / "refs/refs/pr/1").read_text() == hub.commit
    parts = [f"Q8_0/m-0000{part}-of-00002.gguf" for part in (1, 2)]
    hub.files |= {name: name.encode() for name in ["a b.gguf", *parts]}
    for address, name in [
        (f"{page}/resolve/main/a%20b.gguf?download=true", "a b.gguf"),
        (f"{page}?show_file_info=a%20b.gguf", "a b.gguf"),
        (f"{page}/blob/main/{parts[1]}", parts[0]),
        (f"{page}/tree/main/Q8_0", parts[0]),
        (f"hf.co/{hub.id}:q8_0", parts[0]),
    ]:
        assert pull(address).read_text() == name
    assert "not a model's page" in refusal("pull", f"https://huggingface.co/datasets/{hub.id}")
    assert "not on the Hub" in refusal("pull", f"{hub.url.replace('http', 'ftp')}/model.gguf")
    assert "not a revision" in refusal("pull", f"{page}/tree/%2E%2E%2Fescaped")
    assert f"Did you mean the cached {hub.id}?" in refusal("pull", "onwer/model")


def test_a_large_file_comes_over_several_connections(hub, pull, tmp_path):
    piece = 8 << 20
    hub.files[WEIGHTS] = random.Random(1).randbytes(2 * piece + 5)
    together = threading.Barrier(3, timeout=60)
    hub.spoil = lambda body, start: (together.wait(), body)[1]
    with MockHub(hub.files) as hub.storage:
        hub.storage.spoil = hub.spoil
        pull(HF_TOKEN="secret")
    assert sorted(starts(hub.storage)) == [0, piece, 2 * piece]
    assert set(hub.storage.tokens) == {None}
    hub.storage, hub.spoil, hub.ranges = None, lambda body, start: body, False
    pull(HF_HOME=tmp_path / "from a server that takes no ranges")


@pytest.mark.slow
def test_a_cut_among_several_connections_leaves_a_start_to_resume_from(hub, pull, refusal, tmp_path):
    piece = 8 << 20
    hub.files[WEIGHTS], cut = random.Random(1).randbytes(3 * piece), piece + 1000
    hub.spoil = lambda body, start: body[: cut - start] if piece <= start <= cut else body
    assert "the connection was cut" in refusal("pull", hub.id)
    assert next(tmp_path.rglob("*.incomplete")).read_bytes() == hub.files[WEIGHTS][:cut]
    hub.spoil, hub.downloads = lambda body, start: body, []
    pull()
    assert sorted(starts(hub)) == [cut, cut + piece]


def test_a_connection_that_keeps_dropping_resumes(hub, pull):
    hub.spoil = lambda body, start: body[:70_000]
    assert (pull() / WEIGHTS).exists()
    assert starts(hub) == list(range(0, SIZE, 70_000))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_download_fails_and_the_next_one_works(hub, pull, refusal, ranges):
    hub.spoil = lambda body, start: body[: 100_000 - start]
    assert f"{WEIGHTS} from {hub.url}: the connection was cut" in refusal("pull", hub.id)
    assert "cache lacks" in refusal("pull", hub.id, env={"HF_HUB_OFFLINE": 1})
    hub.spoil, hub.ranges = lambda body, start: body, ranges
    assert (pull() / WEIGHTS).exists()
    assert starts(hub)[-1] == (100_000 if ranges else 0)


def test_a_damaged_download_never_enters_the_cache(hub, pull, refusal):
    hub.spoil = lambda body, start: body[::-1]
    assert "damaged" in refusal("pull", hub.id)
    hub.spoil = lambda body, start: body
    assert (pull() / WEIGHTS).exists()


def test_a_full_disk_is_an_error_and_the_download_resumes(hub, pull, command):
    """A limit on file size fails the write part-way, as a full disk does."""
    result = subprocess.run(
        [command, "pull", hub.id],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
        restore_signals=False,  # SIGXFSZ stays ignored
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "cannot write" in result.stderr
    assert (pull() / WEIGHTS).exists()
    assert starts(hub) == [0, 50_000]


def test_two_processes_download_once(hub, command):
    hub.spoil = lambda body, start: time.sleep(0.5) or body
    processes = [subprocess.Popen([command, "pull", hub.id], stdout=subprocess.PIPE, text=True) for _ in "ab"]
    folders = [Path(process.communicate()[0].strip()) for process in processes]
    assert all((folder / WEIGHTS).read_bytes() == hub.files[WEIGHTS] for folder in folders)
    assert starts(hub) == [0]


@pytest.mark.parametrize("source", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_PROFILE", "file"])
def test_the_token_goes_to_the_hub_alone(hub, pull, tmp_path, source):
    (tmp_path / "token").write_text("file\n")
    (tmp_path / "stored_tokens").write_text("[a]\nhf_token = a\n[oauth-HF_PROFILE]\nhf_token = HF_PROFILE\n")
    with MockHub(hub.files) as hub.storage:
        assert (pull(**({} if source == "file" else {source: source})) / WEIGHTS).exists()
    assert set(hub.tokens) == {f"Bearer {source}"}
    assert hub.storage.tokens == [None]


def test_no_name_from_the_hub_leaves_its_folder(hub, pull, refusal, tmp_path):
    hub.listed_ids[WEIGHTS] = "../../escaped"
    assert "not a hash" in refusal("pull", hub.id)
    hub.listed_ids = {}
    hub.files["additional_chat_templates/../../../escaped.jinja"] = b"x"
    pull()
    hub.commit = "../escaped"
    assert "not a commit" in refusal("pull", hub.id, env={"HF_HUB_CACHE": tmp_path / "other"})
    hub.commit, hub.files["modules.json"] = "3" * 40, b'[{"path": "../escaped"}]'
    assert "leads out" in refusal("pull", hub.id)
    assert not list(tmp_path.rglob("escaped*"))


def test_variables_mean_what_they_do_to_huggingface_hub(hub, pull, refusal, tmp_path):
    code = "import huggingface_hub.constants as c; print(c.HF_HUB_CACHE)"
    for case in (
        {"HF_HOME": "~/x"},
        {"HF_HOME": "$HOME/y", "HUGGINGFACE_HUB_CACHE": "${HOME}/older"},
        {"HF_HUB_CACHE": "~/newer", "HUGGINGFACE_HUB_CACHE": "~/older"},
    ):
        env = case | {"HOME": str(tmp_path)}
        theirs = subprocess.check_output([sys.executable, "-c", code], text=True, env=os.environ | env)
        assert pull(**env).parents[2] == Path(theirs.strip())
    hub.tokens.clear()
    assert "TRANSFORMERS_OFFLINE" in refusal("pull", hub.id, env={"TRANSFORMERS_OFFLINE": 1})
    assert not hub.tokens
    pull(HF_TOKEN="secret", HF_HUB_DISABLE_IMPLICIT_TOKEN=1)
    assert set(hub.tokens) == {None}


def test_requests_are_tried_again_when_the_hub_says(hub, pull, refusal):
    for asked in {"Retry_After": 3600}, {"RateLimit": '"api";r=0;t=3600'}:
        hub.failures = [("/revision/", 429, asked)]
        assert "a wait of 3600 s" in refusal("pull", hub.id)
    hub.failures = [("/revision/", 503, {}), ("/tree/", 502, {}), (WEIGHTS, 429, {"Retry_After": 2})]
    start = time.monotonic()
    assert (pull() / WEIGHTS).exists()
    assert not hub.failures
    assert time.monotonic() - start >= 2


@pytest.mark.parametrize("verb", ["pull", "chat"])
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "awq", "version": "gemv"}}, "gemv"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights(hub, refusal, verb, config, cause):
    hub.files["config.json"] = json.dumps(config).encode()
    assert cause in refusal(verb, hub.id)
    assert hub.downloads == [("config.json", 0)]


@pytest.mark.parametrize("cause", [None, "mamba", "Q8_K"])
def test_a_gguf_file_is_judged_by_its_header(hub, run, refusal, tiny, tmp_path, cause):
    def edit(writer):
        writer.add_description("long " * 50_000)
        if cause == "mamba":
            writer.add_string("general.architecture", cause)
        if cause == "Q8_K":
            writer.add_tensor("extra", np.zeros((1, 292), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_K)

    whole = gguf_files.write(tmp_path / "m.gguf", tiny("qwen2").model, edit=edit).read_bytes() + bytes(
        8 << 20
    )
    hub.files = {"m-F32.gguf": whole, "m-Q4_0.gguf": b""}
    if cause is None:
        assert Path(run("pull", f"{hub.id}:F32").stdout.strip()).read_bytes() == whole
        return
    message = refusal("pull", f"{hub.id}:F32")
    assert message.startswith(f"plancha: error: {hub.id}/m-F32.gguf: ")
    assert cause in message
    assert message.endswith(f"Try {hub.id}:Q4_0") == (cause == "Q8_K")
    assert sum(file.stat().st_size for file in tmp_path.glob("hub/*/blobs/*")) < 2 << 20


def serve(hub, folder):
    hub.files = {file.name: file.read_bytes() for file in folder.iterdir()}


def fill_cache(hub, *classes):
    code = "import transformers as t; " + "; ".join(
        f"t.{name}.from_pretrained({hub.id!r})" for name in classes
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def embedder(hub, tiny):
    serve(hub, tiny("bert").folder)
    modules = [{"path": "", "type": "Transformer"}, {"path": "1", "type": "Pooling"}, {"type": "Normalize"}]
    hub.files["modules.json"] = json.dumps(modules).encode()
    hub.files["1/config.json"] = b'{"pooling_mode": "cls"}'
    hub.files["sentence_bert_config.json"] = b'{"max_seq_length": 4}'
    return "embed", hub.id, "some words", "--device", "cpu"


def test_a_cache_that_transformers_filled_gives_no_guess(hub, run, refusal, embedder, tmp_path):
    fill_cache(hub, "AutoModel", "AutoTokenizer")
    offline = {"HF_HUB_OFFLINE": 1}
    run("tokenize", hub.id, "words", env=offline)
    assert "modules.json" in refusal(*embedder, env=offline)
    assert "cache lacks files" in refusal("export", hub.id, tmp_path / "out", env=offline)
    hub.status = 503
    assert "modules.json" in refusal(*embedder)
    hub.status, hub.failures = 200, [("/revision/", 503, {})]
    right = run(*embedder).stdout
    assert not hub.failures
    assert run(*embedder, env=offline).stdout == right


@pytest.mark.parametrize(
    "lost", ["modules.json", "1/config.json", "sentence_bert_config.json", "tokenizer_config.json"]
)
def test_a_side_file_lost_from_the_cache_is_missed(run, refusal, hub, embedder, lost):
    right = run(*embedder).stdout
    (Path(run("pull", hub.id).stdout.strip()) / lost).unlink()
    assert lost in refusal(*embedder, env={"HF_HUB_OFFLINE": 1})
    assert run(*embedder).stdout == right


def test_a_cache_with_no_record_still_serves_offline(hub, run, tiny, tmp_path):
    serve(hub, tiny("llama").folder)
    command = ["chat", hub.id, "Hi", "--max-new-tokens", 4, "--device", "cpu"]
    right = run(*command).stdout
    next(tmp_path.rglob("listings/*.json")).unlink()
    assert run(*command, env={"HF_HUB_OFFLINE": 1}).stdout == right


def test_what_transformers_cached_of_a_chat_model_is_enough(hub, run, refusal, tiny, tmp_path):
    serve(hub, tiny("llama").folder)
    fill_cache(hub, "AutoModelForCausalLM", "AutoTokenizer")
    offline, options = {"HF_HUB_OFFLINE": 1}, ["Hi", "--max-new-tokens", 4, "--device", "cpu"]
    assert (
        run("chat", hub.id, *options, env=offline).stdout
        == run("chat", tiny("llama").folder, *options).stdout
    )
    run("inspect", hub.id, env=offline)
    next(tmp_path.rglob("generation_config.json")).unlink()  # as after AutoModel
    assert "generation_config.json" in refusal("chat", hub.id, *options, env=offline)
