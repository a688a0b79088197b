"""`plancha serve` with no model: the cache's models come and go."""

import concurrent.futures
import contextlib
import json
import re
import resource
import shutil
from pathlib import Path

import openai
import pytest

import gguf_files
from mock_hub import MockHub, cache_model
from serving import eventually, serve, user

ENDLESS = {"prompt": "a", "max_tokens": 30_000, "n": 8, "ignore_eos": True, "stream": True}


@pytest.fixture
def cache(tiny, tmp_path):
    """The environment of a cache with three language models, an embedder and one that cannot run."""
    for name in "abc":
        cache_model(tmp_path, f"o/{name}", tiny("llama", max_position_embeddings=32768).folder)
    cache_model(tmp_path, "o/embedder", tiny("bert").folder)
    unknown = cache_model(tmp_path, "o/unknown", tiny("bert").folder)
    (unknown / "config.json").write_text('{"model_type": "unheard_of"}')
    with MockHub({}) as hub:
        yield {"HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": hub.url, "no_proxy": "127.0.0.1"}
    assert not hub.tokens, "the server asked the Hub"


def loaded(server):
    lines = server.request("/metrics").text.splitlines()
    return {line.split('"')[1] for line in lines if line.startswith("plancha_healthy")}


def ask(server, model):
    reply = server.client.chat.completions.create(model=model, messages=user("Hi"), max_tokens=4)
    return reply.choices[0].message.content


@contextlib.contextmanager
def running(server, model):
    """A request that lasts until the block ends."""
    with contextlib.closing(server.send("/v1/completions", ENDLESS | {"model": model})) as connection:
        response = connection.getresponse()
        assert response.status == 200
        yield response
        response.close()


def test_models_load_on_demand_and_the_least_recently_used_leaves(command, cache, tiny, tmp_path):
    with serve(command, "--max-loaded", 2, "--context", 2000, device="cpu", env=cache) as server:
        purposes = {model.id: model.purpose for model in server.client.models.list()}
        assert purposes == dict.fromkeys(["o/a", "o/b", "o/c"], "generation") | {"o/embedder": "embedding"}
        assert not loaded(server)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            replies = set(pool.map(ask, [server] * 4, ["o/a", "o/a", "o/a:latest", "hf.co/o/a"]))
        assert server.log().count("o/a: generation on") == 1
        replies |= {ask(server, model) for model in ("o/b", "o/a", "o/c")}
        assert len(replies) == 1
        assert loaded(server) == {"o/a", "o/c"}

        assert server.request("/v1/embeddings", {"input": "the only one"}).status == 200
        assert "must name one of" in server.request("/v1/completions", {"prompt": "a"}).text
        with pytest.raises(openai.BadRequestError, match="is for embedding"):
            ask(server, "o/embedder")
        for model, cause in [
            ("o/embeder", "did you mean 'o/embedder'"),
            ("o/unknown", "unheard_of"),
            ("someone/else", "not served"),
            (str(tiny("llama").folder), "not served"),
        ]:
            with pytest.raises(openai.NotFoundError, match=cause):
                ask(server, model)

        (tmp_path / "new").mkdir()
        gguf_files.write(tmp_path / "new/m-F32.gguf", tiny("qwen2").model)
        cache_model(tmp_path, "o/new", tmp_path / "new")
        shutil.rmtree(tmp_path / "models--o--b")
        assert {"o/new:F32", "o/b"} & {model.id for model in server.client.models.list()} == {"o/new:F32"}
        failed = server.request("/v1/completions", {"model": "o/new", "prompt": "a"})
        assert "no tokenizer" in json.loads(failed.text)["error"]["message"]
        assert {ask(server, "o/a")} == replies


def test_an_idle_model_leaves_and_a_busy_one_stays(command, cache):
    with serve(command, "--idle-seconds", 0, device="cpu", env=cache) as server:
        with running(server, "o/a") as response:
            ask(server, "o/b")
            eventually(lambda: loaded(server) == {"o/a"})
            assert b'"error"' not in response.read(4000)
        eventually(lambda: not loaded(server))


def test_a_request_waits_for_room_and_is_not_overtaken(command, cache):
    with (
        serve(command, "--max-loaded", 1, device="cpu", env=cache) as server,
        concurrent.futures.ThreadPoolExecutor(2) as pool,
    ):
        with running(server, "o/a") as response:
            with contextlib.closing(server.send("/v1/completions", {"model": "o/c", "prompt": "a"})):
                eventually(lambda: "o/c waits" in server.log())
            eventually(lambda: " 499 " in server.log())
            other = pool.submit(ask, server, "o/b")
            eventually(lambda: "o/b waits" in server.log())
            later = pool.submit(ask, server, "o/a")
            assert not concurrent.futures.wait([other, later], timeout=0.5).done
            assert b'"error"' not in response.read(4000)
            assert loaded(server) == {"o/a"}
        assert other.result() == later.result()
        loads = [line.split()[1] for line in server.log().splitlines() if "generation on" in line]
        assert loads == ["o/a:", "o/b:", "o/a:"]


def test_a_model_leaves_when_memory_is_short(command, cache):
    with serve(command, device="cpu", env=cache | {"MALLOC_ARENA_MAX": "1"}) as server:
        assert ask(server, "o/a") == ask(server, "o/b")
        assert loaded(server) == {"o/a", "o/b"}
        used = (
            int(re.search(r"VmSize:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])
            << 10
        )
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (used + (200 << 20),) * 2)
        ask(server, "o/c")
        assert "o/a" not in loaded(server)


@pytest.mark.slow
def test_one_models_loading_holds_up_no_other(command, cache, tiny, tmp_path):
    """Quantising the large one takes seconds, in which a small one loads and answers."""
    cache_model(tmp_path, "o/large", tiny("llama", hidden_size=768, intermediate_size=16384).folder)
    with (
        serve(command, "--quantize", "q4_k_m", device="cpu", env=cache) as server,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        large = pool.submit(ask, server, "o/large")
        eventually(lambda: "o/large: loading" in server.log())
        ask(server, "o/a")
        assert loaded(server) == {"o/a"}
        large.result()


@pytest.mark.parametrize("flag", ["--device", "--quantize"])
def test_a_wrong_option_is_an_error_at_the_start(refusal, flag):
    assert "wrong" in refusal("serve", "--port", 0, flag, "wrong", timeout=60)
