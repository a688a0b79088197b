"""64 clients at once on a cache too small for them, with a fifth of their requests abandoned."""

import collections
import contextlib
import json
import random
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from conftest import ROOT
from serving import CHAT, serve

CLIENTS = 64
TIE = 1e-3  # greedy runs may part where two tokens' scores are this close


def make_requests(count):
    """Some share a prefix, and some are far longer than others."""
    generator = random.Random(1)
    start = generator.choices(range(10, 200), k=40)
    return [
        {
            "prompt": start[: generator.choice([0, 20, 40])]
            + generator.choices(range(10, 200), k=generator.choice([1, 9, 60]))
        }
        | {"max_tokens": generator.randint(8, 90), "temperature": 0, "ignore_eos": True, "logprobs": 2}
        for _ in range(count)
    ]


def generate(server, request, stream=False):
    """For each choice: each token, with the best two scores at its step."""
    response = server.request("/v1/completions", request | {"stream": stream})
    assert response.status == 200, response.text
    texts = re.findall(r"^data: (\{.*)$", response.text, re.MULTILINE) if stream else [response.text]
    replies = collections.defaultdict(list)
    for choice in (choice for text in texts for choice in json.loads(text)["choices"]):
        logprobs = choice["logprobs"]
        replies[choice["index"]] += zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True)
    assert {len(steps) for steps in replies.values()} == {request["max_tokens"]}
    return replies


def assert_same(steps, solo):
    for (token, _), (expected, scores) in zip(steps, solo, strict=False):
        if token != expected:
            assert abs(scores[expected] - scores[token]) < TIE
            return


def abandon(server, request, stream, generator):
    with contextlib.closing(server.send("/v1/completions", request | {"stream": stream})) as connection:
        if stream and generator.random() < 0.5:
            connection.getresponse().readline()
        else:
            time.sleep(generator.choice([0, 0.01, 0.05]))


def crowd(server, requests, solo, seed):
    def client(number):
        generator = random.Random(f"{seed} {number}")
        index, stream = generator.randrange(len(requests)), generator.random() < 0.7
        if generator.random() < 0.2:
            abandon(server, requests[index], stream, generator)
        else:
            assert_same(generate(server, requests[index], stream)[0], solo[index])

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(2 * CLIENTS)))
    server.wait_until_idle()  # every page is back in the pool


def resident_bytes(server):
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


def run_crowds(command, run, model, rounds):
    """The server's resident memory after each round."""
    token_bytes = json.loads(run("inspect", model, "--dtype", "float32", "--json").stdout)[
        "cache_bytes_per_token"
    ]
    with serve(command, model, "--dtype", "float32", "--cache-size", 768 * token_bytes) as server:
        requests = make_requests(24)
        solo = [generate(server, request)[0] for request in requests]
        # All prompts in one request overflow the cache, however the clients below are timed.
        together = requests[0] | {"prompt": [request["prompt"] for request in requests], "max_tokens": 90}
        for index, steps in generate(server, together).items():
            assert_same(steps, solo[index])
        sizes = []
        for seed in range(rounds):
            crowd(server, requests, solo, seed)
            sizes.append(resident_bytes(server))
        assert server.metric("preemptions_total") > 0
        assert server.metric("cached_tokens_total") > 0
        assert server.metric('requests_total{route="/v1/completions",status="499"}') > 0
        assert "ThreadSanitizer" not in server.log(), server.log()
    return sizes


def test_replies_equal_solo_runs_and_memory_is_flat(command, run, tiny):
    sizes = run_crowds(command, run, tiny("llama")[0], rounds=4)
    assert max(sizes[2:]) - max(sizes[:2]) < 4 << 20


@pytest.mark.slow
def test_on_a_published_model(command, run):
    run_crowds(command, run, CHAT, rounds=1)


@pytest.mark.slow
def test_thread_sanitizer_is_quiet(run, tiny):
    build = ROOT / "build" / "thread-sanitizer"
    flags = "-DCMAKE_CXX_FLAGS=-fsanitize=thread -O1 -g1", "-DCMAKE_BUILD_TYPE=None"
    subprocess.run(["cmake", "-S", ROOT, "-B", build, "-G", "Ninja", *flags], check=True)
    subprocess.run(["cmake", "--build", build, "--target", "plancha"], check=True)
    run_crowds(build / "bin" / "plancha", run, tiny("llama")[0], rounds=2)
