"""The server's guards, queue and shutdown, on a tiny random model."""

import json
import shutil
import signal
import socket

import openai
import pytest
import tokenizers

import plancha
from serving import eventually, serve, user

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 2}
ENDLESS = {"prompt": "a", "max_tokens": 1_000_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama", max_position_embeddings=1_000_000)[0]


@pytest.fixture(scope="module")
def server(command, model):
    limits = "--max-body", 1_000_000, "--max-sequences", 1, "--max-queue", 1
    with serve(command, model, "--name", 'a "name"', "--allow-origin", "http://app.test", *limits) as running:
        yield running


def exchange(server, data):
    """All that the server sends before it closes the connection."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


def test_listens_on_loopback_and_keeps_its_port(server, run, model):
    assert "Listening on http://127.0.0.1:" in server.log()
    assert "cannot listen" in run("serve", model, "--port", server.port, check=False).stderr


def test_a_name_stays_text(server):
    assert server.client.models.list().data[0].id == 'a "name"'
    assert server.metric(r'healthy{model="a \"name\""}') == 1


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("127.0.0.1", 200),
        ("other.test", 403),
        ("127.0.0.1.other.test", 403),
    ],
)
def test_host_header(server, host, status):
    assert server.request(COMPLETIONS, SHORT, {"Host": host}).status == status


def test_origins(server):
    refused = server.request(COMPLETIONS, SHORT, {"Origin": "http://other.test"})
    assert (refused.status, refused.getheader("Access-Control-Allow-Origin")) == (403, None)
    for options in {"body": SHORT}, {"method": "OPTIONS"}:
        allowed = server.request(COMPLETIONS, headers={"Origin": "http://app.test"}, **options)
        assert (allowed.status, allowed.getheader("Access-Control-Allow-Origin")) == (200, "http://app.test")


def test_a_refused_body_is_not_taken_for_a_request(server):
    body = b"GET /v1/models HTTP/1.1\r\n\r\n"
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nOrigin: http://other.test\r\nContent-Length: {len(body)}\r\n\r\n"
    answer = exchange(server, head.encode() + body)
    assert answer.startswith(b"HTTP/1.1 403")
    assert answer.count(b"HTTP/1.1") == 1


def test_sizes(server):
    assert server.request(COMPLETIONS, b" " * 1_000_001).status == 413
    assert server.request(COMPLETIONS, iter([b" " * 600_000] * 2)).status == 413  # in chunks
    assert server.request(COMPLETIONS, iter([b" " * 600_000, json.dumps(SHORT).encode()])).status == 200
    assert b" 413 " in exchange(
        server, b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n"
    )
    for head in b"nonsense\r\n\r\n", b"GET /health HTTP/1.1\r\n" + b"a: b\r\n" * 20_000 + b"\r\n":
        assert b'"code":"bad_request"' in exchange(server, head)


def test_a_full_queue_and_clients_that_leave(server):
    running = server.send(COMPLETIONS, ENDLESS | {"stream": True})
    eventually(lambda: server.metric("sequences_running") == 1)
    waiting = server.send(COMPLETIONS, ENDLESS)
    eventually(lambda: server.metric("sequences_waiting") == 1)
    refused = server.request(COMPLETIONS, SHORT)
    assert (refused.status, refused.getheader("Retry-After")) == (429, "1")
    waiting.close()
    eventually(lambda: server.metric("sequences_waiting") == 0)
    assert server.metric("sequences_running") == 1
    running.close()
    server.wait_until_idle()
    assert server.request(COMPLETIONS, SHORT).status == 200


def test_api_key(command, model):
    with serve(command, model, env={"PLANCHA_API_KEY": "sesame"}) as server:
        for key in "sesam", "sesamE":
            with pytest.raises(openai.AuthenticationError):
                server.client.with_options(api_key=key).models.list()
        assert server.client.with_options(api_key="sesame").models.list().data
        assert [server.request(path).status for path in ("/metrics", "/health")] == [401, 200]
        assert "sesam" not in server.log()


def test_a_key_is_taken_as_it_is_sent(command, model):
    with serve(command, model, "--api-key", "ab%41cd", "--api-key", "{}") as server:
        keys = {"ab%41cd": 200, "{}": 200, "ab%2541cd": 401, "abAcd": 401, "": 401}
        for key, status in keys.items():
            assert server.request("/v1/models", headers={"Authorization": f"Bearer {key}"}).status == status


def test_an_empty_key_does_not_leave_the_server_open(refusal, model):
    assert "--api-key is empty" in refusal("serve", model, "--port", 0, "--api-key", "", timeout=60)
    assert "is empty" in refusal("serve", model, "--port", 0, env={"PLANCHA_API_KEY": ""}, timeout=60)


def test_a_header_cannot_add_one_to_the_response(server):
    asked = {"Origin": "http://app.test", "Access-Control-Request-Headers": "a%0d%0aSet-Cookie: b"}
    response = server.request(COMPLETIONS, headers=asked, method="OPTIONS")
    assert response.getheader("Set-Cookie") is None
    assert response.getheader("Access-Control-Allow-Headers") == "a%0d%0aSet-Cookie: b"
    assert b" 400 " in exchange(server, b"OPTIONS / HTTP/1.1\r\nOrigin: a\rb: c\r\n\r\n")


def test_requests_may_be_pipelined(server):
    first, last = b"GET /health HTTP/1.1\r\n\r\n", b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n"
    assert exchange(server, first + last).count(b"200 OK") == 2


def test_a_client_that_stops_reading_does_not_hold_the_drain(command, model):
    with serve(command, model, "--drain-seconds", 0) as server:
        deaf = server.send(COMPLETIONS, ENDLESS | {"n": 128, "logprobs": 20, "stream": True})
        eventually(lambda: server.metric("generated_tokens_total") > 30_000)  # more than the sockets hold
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(20) == 0  # a write would wait for 30 s
        assert "/v1/completions 499" in server.log()
        deaf.close()


def test_a_long_step_does_not_hold_the_exit(command, tiny):
    length = 300_000  # an encoder reads a text in one step, here of minutes
    folder = tiny("bert", hidden_size=12, max_position_embeddings=length).folder
    with serve(command, folder, "--drain-seconds", 0, "--threads", 1, device="cpu") as server:
        slow = server.send("/v1/embeddings", {"input": [0, *[9] * (length - 2), 2]})
        eventually(lambda: server.metric("sequences_waiting") + server.metric("sequences_running") == 1)
        server.process.send_signal(signal.SIGTERM)
        assert slow.getresponse().status == 503
        assert server.process.wait(20) == 0


def test_sigterm_lets_requests_finish(command, model):
    with serve(command, model, "--max-sequences", 1, "--drain-seconds", 600) as server:
        blocker = server.send(COMPLETIONS, ENDLESS)
        eventually(lambda: server.metric("sequences_running") == 1)
        queued = server.send(COMPLETIONS, SHORT | {"stream": True})
        eventually(lambda: server.metric("sequences_waiting") == 1)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.request("/health").status == 503)
        assert server.request(COMPLETIONS, SHORT).status == 503
        blocker.close()
        assert queued.getresponse().read().endswith(b"data: [DONE]\n\n")
        server.process.wait(60)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_sigterm_ends_what_outlasts_the_drain(command, model):
    with serve(command, model, "--drain-seconds", 0) as server:
        stream = server.client.completions.create(
            model=str(model), prompt="a", stream=True, extra_body=ENDLESS
        )
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        server.process.wait(60)


def test_reasoning_and_one_bos(command, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    source = "{{ bos_token }}{{ messages[0].content }}{{ '<think>' if enable_thinking is not false }}"
    (folder / "chat_template.jinja").write_text(source)
    adding_bos = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    adding_bos.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    adding_bos.save(str(folder / "tokenizer.json"))
    tokenizer = plancha.Tokenizer(folder)
    letter = tokenizer.encode("e", add_special_tokens=False)[-1]
    with serve(command, folder, "--name", "m") as server:
        options = {"model": "m", "messages": user("Hi"), "max_tokens": 3, "logit_bias": {letter: 100}}
        reply = server.client.chat.completions.create(**options)
        message = reply.choices[0].message
        assert (message.reasoning_content.replace(" ", ""), message.content) == ("eee", "")
        prompt = tokenizer.apply_chat_template(user("Hi"))
        assert reply.usage.prompt_tokens == len(tokenizer.encode(prompt, add_special_tokens=False))
        assert reply.usage.prompt_tokens < len(tokenizer.encode(prompt))  # which adds a second BOS
        for off in (
            {"reasoning_effort": "none"},
            {"extra_body": {"enable_thinking": False}},
            {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
        ):
            message = server.client.chat.completions.create(**options, **off).choices[0].message
            assert message.content.replace(" ", "") == "eee"
