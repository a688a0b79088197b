#!/usr/bin/env python3
"""Measures `plancha serve`: streams against `plancha bench`, a repeated prefix, a JSON schema, and each API.

With --random NAME, MODEL is first written as a random Q4_K_M file with a synthetic vocabulary of full size.
Options that this script does not know, such as --device, go to both commands.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import string
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import random_model

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
RECORD = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["reader", "writer", "owner"]},
    "active": {"type": "boolean"},
}
# It cannot be finished within a run, and keeps even a random model moving between keys and values.
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": RECORD,
        "required": list(RECORD),
        "additionalProperties": False,
    },
}


def synthetic_tokenizer(size: int) -> dict[str, random_model.Value]:
    """A byte-level BPE vocabulary as GGUF keys: mostly words, with numbers, punctuation and white space."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = iter(range(256, 512))
    letter = [chr(byte if byte in visible else next(hidden)) for byte in range(256)]
    tokens, merges, generator = dict.fromkeys(letter), [], random.Random(1)
    kinds = [(string.ascii_lowercase, 7), (string.digits, 3), (string.punctuation, 3), (" \n\t", 6)]
    while len(tokens) < size - 256:
        alphabet, longest = generator.choices(kinds, [85, 3, 10, 2])[0]
        word = generator.choice(["", " "]) + "".join(
            generator.choices(alphabet, k=generator.randint(2, longest))
        )
        spelled = "".join(letter[byte] for byte in word.encode())
        for end in range(2, len(spelled) + 1):
            if spelled[:end] not in tokens and len(tokens) < size - 256:
                tokens[spelled[:end]] = None
                merges.append(f"{spelled[: end - 1]} {spelled[end - 1]}")
    special = ["<|start|>", "<|end|>", "<|turn|>", *(f"<|spare_{i}|>" for i in range(253))]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.tokens": [*tokens, *special],
        "tokenizer.ggml.token_type": [1] * len(tokens) + [3] * len(special),
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": len(tokens),
        "tokenizer.ggml.eos_token_id": len(tokens) + 1,
        "tokenizer.chat_template": TEMPLATE,
    }


@dataclass
class Api:
    path: str
    body: Callable[[str, dict[str, Any]], dict[str, Any]]  # from a text and the generation options
    count: str  # the key of its number of generated tokens


def with_messages(text: str, options: dict[str, Any]) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], **options}


APIS = {
    "chat": Api("/v1/chat/completions", with_messages, "completion_tokens"),
    "responses": Api("/v1/responses", lambda text, options: {"input": text, **options}, "output_tokens"),
    "messages": Api("/v1/messages", with_messages, "output_tokens"),
    "ollama": Api("/api/chat", lambda text, options: with_messages(text, {"options": options}), "eval_count"),
}


@dataclass
class Reply:
    first_event: float  # seconds from the request
    end: float
    tokens: int
    received: bytes

    @property
    def events(self) -> int:
        return self.received.count(b'data: {"id"') - 1

    @property
    def usage(self) -> Any:
        last = self.received[self.received.rindex(b'data: {"id"') + 6 :].partition(b"\n")[0]
        return json.loads(last)["usage"]


class Client:
    """Parses only the last event, so that it is never what limits the rate."""

    def __init__(self, port: int, process: int) -> None:
        self.port, self.process = port, process
        self.threads = list(Path(f"/proc/{process}/task").glob("*"))  # before any request
        self.generator = random.Random(2)
        self.tokens_per_word = 1.0

    def cpu_seconds(self) -> tuple[float, float]:
        """Of the whole server, and of the threads that it starts for requests."""
        whole = time.clock_gettime(~self.process << 3 | 2)  # Linux's id for a process's CPU clock
        lasting = sum(int((thread / "schedstat").read_text().split()[0]) for thread in self.threads)
        return whole, whole - lasting / 1e9

    def text(self, tokens: int) -> str:
        """A new text of about this many tokens."""
        count = max(1, round(tokens / self.tokens_per_word))
        return " ".join("".join(self.generator.choices(string.ascii_lowercase, k=4)) for _ in range(count))

    async def calibrate(self) -> None:
        short, long = [(await self.chat(self.text(words), 1)).usage["prompt_tokens"] for words in (10, 310)]
        self.tokens_per_word = (long - short) / 300

    async def chat(self, text: str, new: int, api: Api = APIS["chat"], **options: Any) -> Reply:
        options |= {"max_tokens": new, "temperature": 0, "ignore_eos": True}
        request = api.body(text, options) | {"stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps(request).encode()
        start, first, received = time.perf_counter(), 0.0, bytearray()
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        head = f"POST {api.path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write(head.encode() + body)
        while data := await reader.read(1 << 16):
            received += data
            if not first and b"data: " in received:
                first = time.perf_counter() - start
        end = time.perf_counter() - start
        writer.close()
        count = re.match(rb'"\w+":([1-9]\d*)', received[received.rfind(f'"{api.count}":'.encode()) :])
        if not count:
            raise SystemExit(f"the request failed: {received[-400:].decode(errors='replace')}")
        return Reply(first, end, int(count[1]), bytes(received))


async def streams(client: Client, options: argparse.Namespace) -> dict[str, float]:
    seconds = []
    for _ in range(options.repeats + 1):
        texts = [client.text(options.prompt) for _ in range(options.clients)]
        start = time.perf_counter()
        replies = await asyncio.gather(*(client.chat(text, options.new) for text in texts))
        seconds.append(time.perf_counter() - start)
    tokens = sum(reply.tokens for reply in replies)
    return {
        "prompt_tokens": round(statistics.mean(reply.usage["prompt_tokens"] for reply in replies)),
        "events_per_token": sum(reply.events for reply in replies) / tokens,
        "server_tokens_per_s": tokens / statistics.median(seconds[1:]),
    }


async def prefix(client: Client, options: argparse.Namespace) -> dict[str, float]:
    pairs = []
    for _ in range(options.repeats + 1):
        shared = client.text(options.prefix)
        pairs.append([await client.chat(f"{shared} {client.text(8)}", 1) for _ in range(2)])
    new, repeated = (statistics.median(pair[i].first_event for pair in pairs[1:]) for i in range(2))
    return {
        "prefix_cached_tokens": pairs[-1][1].usage["prompt_tokens_details"]["cached_tokens"],
        "first_token_ms": 1000 * new,
        "repeated_first_token_ms": 1000 * repeated,
        "prefix_speedup": new / repeated,
    }


async def schema(client: Client, options: argparse.Namespace) -> dict[str, float]:
    async def rate(**more: Any) -> float:
        reply = await client.chat(client.text(16), options.new, **more)
        return (reply.tokens - 1) / (reply.end - reply.first_event)

    form = {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}
    pairs = [(await rate(), await rate(response_format=form)) for _ in range(options.repeats + 1)][1:]
    free, bound = (statistics.median(pair[i] for pair in pairs) for i in range(2))
    return {"free_tokens_per_s": free, "schema_tokens_per_s": bound, "schema_cost": 1 - bound / free}


async def apis(client: Client, options: argparse.Namespace) -> dict[str, float]:
    """The APIs take turns, so that a change in the machine's load falls on all alike."""

    async def run(api: Api, clients: int) -> tuple[float, float, float]:
        texts = [client.text(options.prompt) for _ in range(clients)]
        start, before = time.perf_counter(), client.cpu_seconds()
        replies = await asyncio.gather(*(client.chat(text, options.new, api) for text in texts))
        seconds, after = time.perf_counter() - start, client.cpu_seconds()
        tokens = sum(reply.tokens for reply in replies)
        return tokens / seconds, 1e6 * (after[0] - before[0]) / tokens, 1e6 * (after[1] - before[1]) / tokens

    results = {}
    for clients in 1, options.clients:
        rounds = [
            {name: await run(api, clients) for name, api in APIS.items()} for _ in range(options.repeats + 1)
        ][1:]
        for name in APIS:
            for i, figure in enumerate(["tokens_per_s", "cpu_us_per_token", "request_cpu_us_per_token"]):
                results[f"{name}_{clients}_{figure}"] = statistics.median(it[name][i] for it in rounds)
            results[f"{name}_{clients}_share_of_chat"] = statistics.median(
                it[name][0] / it["chat"][0] for it in rounds
            )
    return results


PARTS = {"streams": streams, "prefix": prefix, "schema": schema, "apis": apis}


def measure_server(options: argparse.Namespace, loading: list[str]) -> dict[str, float]:
    command = [options.plancha, "serve", options.model, "--port", "0", "--no-prompt-lookup", *loading]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            log = ""
            while not (address := re.search(r"Listening on \S+:(\d+)", log)):
                log += (line := server.stderr.readline())
                if not line:
                    raise SystemExit(log)
            threading.Thread(target=server.stderr.read, daemon=True).start()
            client, results = Client(int(address[1]), server.pid), {}
            asyncio.run(client.calibrate())
            for part in options.only.split(","):
                results |= asyncio.run(PARTS[part](client, options))
            return results
        finally:
            server.terminate()
            server.wait()


def measure_engine(options: argparse.Namespace, loading: list[str], prompt: float) -> float:
    """`plancha bench`'s new tokens a second for the same work, with the prompts' time counted as above."""
    sizes = {
        "--prompt": prompt,
        "--new": options.new,
        "--batch": options.clients,
        "--repeats": options.repeats,
    }
    command = [
        options.plancha,
        "bench",
        options.model,
        "--json",
        *(f"{key}={it}" for key, it in sizes.items()),
    ]
    result = json.loads(subprocess.run(command + loading, stdout=subprocess.PIPE, check=True).stdout)
    return float(
        options.new / (prompt / result["prefill_tokens_per_s"] + options.new / result["decode_tokens_per_s"])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--random", choices=random_model.MODELS)
    parser.add_argument("--plancha", default=Path(__file__).resolve().parents[1] / "build/bin/plancha")
    parser.add_argument("--only", default=",".join(PARTS), help="some of: %(default)s")
    for name, default in {"clients": 32, "prompt": 128, "new": 256, "prefix": 4000, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, loading = parser.parse_known_args()
    if options.random:
        vocabulary = synthetic_tokenizer(random_model.MODELS[options.random].vocabulary)
        random_model.write(options.random, "q4_k_m", Path(options.model), vocabulary)
    results = measure_server(options, loading)
    if "server_tokens_per_s" in results:
        results["bench_tokens_per_s"] = measure_engine(options, loading, results["prompt_tokens"])
        results["share_of_bench"] = results["server_tokens_per_s"] / results["bench_tokens_per_s"]
    print(json.dumps({name: round(value, 3) for name, value in results.items()}, indent=2))


if __name__ == "__main__":
    main()
