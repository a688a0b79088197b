"""Other servers' request fields, and what one client may cost another, on tiny random models."""

import json
import re
from pathlib import Path

import pytest

import plancha
from serving import eventually, serve, user

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
HELLO = {"messages": user("Hi"), "max_tokens": 30, "temperature": 0}
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("one", "two")]


@pytest.fixture(scope="module")
def models(tiny):
    llama = tiny("llama", max_position_embeddings=8192).folder
    return llama, tiny("bert").folder, tiny("bert", "SequenceClassification", num_labels=1).folder


@pytest.fixture(scope="module")
def server(command, models):
    with serve(command, *models, "--dtype", "float32", device="cpu") as running:
        yield running


def answer(server, path, body, headers=None):
    response = server.request(path, body, headers)
    assert response.status == 200, response.text
    return json.loads(response.text)


def refusal(server, path, body):
    response = server.request(path, body)
    assert response.status == 400, response.text
    return json.loads(response.text)["error"]


def message(server, **fields):
    return answer(server, CHAT, HELLO | fields)["choices"][0]["message"]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_json": {"const": 7}}, r"\s*7"),
        ({"guided_json": '{"const": 7}'}, r"\s*7"),
        ({"guided_regex": "[0-9]{3}"}, r"\d{3}"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"structured_outputs": {"json": {"const": 7}, "grammar": None}}, r"\s*7"),
        ({"structured_outputs": {"regex": "[0-9]{3}"}}, r"\d{3}"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, r"\s*7"),
        ({"json_schema": {"const": 7}, "response_format": {"type": "text"}}, r"\s*7"),
    ],
)
def test_constraints(server, fields, pattern):
    assert re.fullmatch(pattern, message(server, max_tokens=60, **fields)["content"])


def test_continue_final_message_and_stop_token_ids(server, models):
    llm = plancha.LLM(models[0], device="cpu", dtype="float32")
    expected = llm.generate("<s>user\nHi</s>\n<s>assistant\nWell", max_new_tokens=30)
    started = [*user("Hi"), {"role": "assistant", "content": "Well"}]
    fields = {"messages": started, "continue_final_message": True, "add_generation_prompt": False}
    assert message(server, **fields)["content"] == expected
    stopped = answer(server, CHAT, HELLO | fields | {"stop_token_ids": [expected.tokens[3]]})
    assert stopped["choices"][0]["finish_reason"] == "stop"
    assert stopped["usage"]["completion_tokens"] == expected.tokens.index(expected.tokens[3]) + 1


@pytest.mark.parametrize("name", ["one", "two"])
def test_allowed_tools(server, name):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": name}}]}
    for fields in (
        {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}},
        {"tool_choice": "required", "allowed_tools": [name]},
    ):
        [call] = message(server, tools=TOOLS, max_tokens=300, **fields)["tool_calls"]
        assert call["function"]["name"] == name


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, HELLO | {"grammar": 'root ::= "a"'}, "'grammar'"),
        (CHAT, HELLO | {"guided_grammar": "a"}, "'guided_grammar'"),
        (CHAT, HELLO | {"structured_outputs": {"grammar": "a"}}, "'structured_outputs.grammar'"),
        (CHAT, HELLO | {"guided_json": ""}, "'guided_json' is empty"),
        (CHAT, HELLO | {"guided_choice": []}, "'guided_choice'"),
        (CHAT, HELLO | {"guided_json": {}, "response_format": {"type": "json_object"}}, "only one"),
        (CHAT, HELLO | {"response_format": {"type": "json_schema"}}, "schema' is required"),
        (
            CHAT,
            HELLO | {"response_format": {"type": "json_object", "json_schema": {}}},
            "schema' is required",
        ),
        (CHAT, HELLO | {"prompt_logprobs": 0}, "'prompt_logprobs'"),
        (CHAT, HELLO | {"typical_p": 0.5}, "'typical_p'"),
        (CHAT, HELLO | {"num_beams": 2}, "'num_beams'"),
        (CHAT, HELLO | {"add_generation_prompt": False}, "'add_generation_prompt'"),
        (CHAT, HELLO | {"tools": TOOLS, "allowed_tools": ["three"]}, "three"),
        (COMPLETIONS, {"prompt": "a", "skip_special_tokens": False}, "'skip_special_tokens'"),
        (EMBEDDINGS, {"input": "a", "input_type": "query"}, "'prompt_name'"),
        (EMBEDDINGS, {"input": ["a", "a " * 127], "truncate": False}, "input 1 is longer"),
        ("/v1/rerank", {"query": "a", "documents": ["a " * 127], "truncate": False}, "input 0 is longer"),
        (EMBEDDINGS, {"input": [[40, 41, 42]]}, "check_embedding_ctx_length=False"),
        (EMBEDDINGS, {"input": [[0, 90_000, 2]]}, "check_embedding_ctx_length=False"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_is_not_honoured_is_refused_by_name(server, path, body, cause):
    assert cause in refusal(server, path, body)["message"]


def test_fields_that_change_nothing_are_let_in(server):
    idle = {
        "typical_p": 1.0,
        "grammar": "",
        "bad_words": [],
        "skip_special_tokens": True,
        "user": "u",
        "new": 1,
    }
    assert message(server, **idle) == message(server)
    assert (
        answer(server, EMBEDDINGS, {"input": "a " * 126, "truncate": False})["usage"]["total_tokens"] == 128
    )


def peak_megabytes(server):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) >> 10


def test_large_requests_cost_a_few_times_their_size(command, models):
    text = "some words, " * 1_300_000
    stops = [f"{number:02}" * (32 << 10) for number in range(64)]
    with serve(command, *models, device="cpu") as server:
        before = peak_megabytes(server)
        assert len(answer(server, CHAT, HELLO | {"n": 128, "stop": stops, "max_tokens": 3})["choices"]) == 128
        assert refusal(server, CHAT, {"messages": user(text)})["code"] == "context_length_exceeded"
        assert refusal(server, COMPLETIONS, {"prompt": text})["code"] == "context_length_exceeded"
        cut, short = (answer(server, EMBEDDINGS, {"input": it})["data"] for it in (text, text[:1000]))
        assert cut == short
        assert peak_megabytes(server) - before < 150


def test_keys_and_salts_have_their_own_prefixes_of_whole_pages(command, models):
    with serve(command, models[0], device="cpu", env={"PLANCHA_API_KEY": "one\r\ntwo\n"}) as server:

        def cached(key, length=200, **fields):
            body = {"prompt": [*range(10, 10 + length), 5, 6], "max_tokens": 1, **fields}
            usage = answer(server, COMPLETIONS, body, {"Authorization": f"Bearer {key}"})["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        assert [cached("one"), cached("two"), cached("one", cache_salt="s")] == [0, 0, 0]
        assert cached("one") == cached("two") == cached("one", cache_salt="s") > 0
        assert len({cached("one", length) for length in range(130, 140)}) == 1


def test_one_large_batch_leaves_room_for_others(command, models):
    with serve(command, *models, "--max-sequences", 4, "--max-queue", 2, device="cpu") as server:
        batch = server.send(COMPLETIONS, {"prompt": ["a"] * 512, "max_tokens": 8000, "ignore_eos": True})
        eventually(lambda: server.metric("sequences_waiting") > 500)
        answer(server, COMPLETIONS, {"prompt": "b", "max_tokens": 2})
        batch.close()
        server.wait_until_idle()
        batch = server.send(EMBEDDINGS, {"input": [f"{number} " * 40 for number in range(2048)]})
        while not server.log().count("/v1/embeddings 200") > 3:
            answer(server, EMBEDDINGS, {"input": "b"})
        assert batch.getresponse().status == 200
