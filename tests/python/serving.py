"""Runs `plancha serve` on a free loopback port."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import openai

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
DEVICE = os.environ.get("PLANCHA_TEST_DEVICE", "cpu").split(",")[0]


def user(text):
    return [{"role": "user", "content": text}]


def eventually(condition, patience=120):
    """The condition's first true value."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, process, log_path):
        self.process, self.log = process, log_path.read_text
        eventually(lambda: "Listening on" in self.log() or process.poll() is not None, patience=900)
        assert process.poll() is None, self.log()
        self.port = int(re.search(r"Listening on \S+:(\d+)", self.log())[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def send(self, path, body=None, headers=None, method=None):
        """Starts a request, and returns its connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def request(self, *args, **options):
        """The response, with its body as `text`."""
        with contextlib.closing(self.send(*args, **options)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def metric(self, name):
        """Summed over its labels, or over those that `name` leaves open."""
        lines = self.request("/metrics").text.splitlines()
        values = [float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"plancha_{name}")]
        return sum(values)

    def wait_until_idle(self):
        names = "sequences_running", "sequences_waiting", "cache_pages_in_use"
        eventually(lambda: not any(map(self.metric, names)))


@contextlib.contextmanager
def serve(command, *arguments, device=DEVICE, env=None):
    with tempfile.TemporaryDirectory() as folder, open(log := Path(folder, "log"), "w") as output:
        words = [command, "serve", *map(str, arguments), "--port", "0", "--device", device]
        with subprocess.Popen(words, stderr=output, env=os.environ | (env or {})) as process:
            try:
                server = Server(process, log)
                yield server
                server.client.close()
                if process.poll() is None:
                    process.terminate()
                assert process.wait(120) == 0, server.log()
            finally:
                process.kill()
