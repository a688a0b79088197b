"""OpenAI's Responses, Anthropic's Messages and Ollama's API through their clients, on scripted replies."""

import copy
import json
import random
import re
import time

import anthropic
import ollama
import openai
import pydantic
import pytest

import scripted_chat
from mock_hub import cache_model
from scripted_chat import ANSWER, ARGUMENTS, THOUGHT, WEATHER
from serving import eventually, serve, user

RESPONSES, MESSAGES, CHAT = "/v1/responses", "/v1/messages", "/api/chat"
QUESTION = user("Weather?")
FUNCTIONS = [{"name": "weather", "description": "Of a city", "parameters": WEATHER}, {"name": "clock"}]
CHAT_TOOLS = [{"type": "function", "function": it} for it in FUNCTIONS]
RESPONSES_TOOLS = [{"type": "function", **it} for it in FUNCTIONS]
MESSAGES_TOOLS = [{"name": "weather", "description": "Of a city", "input_schema": WEATHER}, {"name": "clock"}]
THINK = {"type": "adaptive"}
BODIES = {
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": QUESTION, "max_tokens": 99},
    CHAT: {"messages": QUESTION},
}
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted_chat.make(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def server(command, model):
    with serve(command, model, "--name", "m", device="cpu") as running:
        yield running


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def llama(server):
    return ollama.Client(server.url)


def cause_of(path, response):
    """The message, from the shape of the API's errors."""
    body = json.loads(response.text)
    if path.startswith(MESSAGES):
        assert (body["type"], set(body["error"])) == ("error", {"type", "message"})
    return body["error"] if path.startswith("/api/") else body["error"]["message"]


def shown(server, path, body):
    """The messages and tools that reach the template, less the ids of calls."""
    text = ""
    while len(text) % 400 == 0:  # an error quotes only so much
        response = server.request(path, body | {"chat_template_kwargs": {"show_from": len(text)}})
        text += re.search("«(.*)»", cause_of(path, response))[1] or " "
    seen = json.loads(text)
    names = {}
    for message in seen["messages"]:
        message.pop("thinking", None)
        for call in message.get("tool_calls", []):
            names[call.pop("id")] = call["function"]["name"]
        if message["role"] == "tool":
            assert names[message.pop("tool_call_id")] == message["name"]
    return seen


CALLS = [
    {"type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}},
    {"type": "function", "function": {"name": "clock", "arguments": {}}},
]
HISTORY = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        *QUESTION,
        {"role": "assistant", "content": "Let me look.", "reasoning_content": THOUGHT, "tool_calls": CALLS},
        {"role": "tool", "content": "Sun", "name": "weather"},
        {"role": "tool", "content": "Noon", "name": "clock"},
    ],
    "tools": CHAT_TOOLS,
}


class Choice(pydantic.BaseModel):
    sunny: bool


def respond(server, streamed, **request):
    """Holds every event to the client's types, and the deltas to the items that they build."""
    request = {"max_output_tokens": 99} | request
    if not streamed:
        response = server.client.responses.create(model="m", **request)
        openai.types.responses.Response.model_validate(response.to_dict())
        return response
    events = list(server.client.responses.create(model="m", stream=True, **request))
    for event in events:
        type(event).model_validate(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    for index, item in enumerate(response.output):
        first, *middle, last = (it for it in events if getattr(it, "output_index", None) == index)
        assert (first.type, first.item.id, last.item) == ("response.output_item.added", item.id, item)
        text = (
            item.content[0].text
            if hasattr(item, "content")
            else getattr(item, "input", None) or item.arguments
        )
        assert "".join(event.delta for event in middle if event.type.endswith(".delta")) == text
    return response


@both_ways
def test_responses_tool_loop(server, streamed):
    request = {"tools": RESPONSES_TOOLS, "reasoning": {"effort": "low"}, "instructions": "Be brief."}
    first = respond(server, streamed, input="Weather?", **request)
    thought, text, weather, clock = first.output
    assert (thought.content[0].text, text.content[0].text) == (THOUGHT, "Let me look.")
    assert (weather.name, json.loads(weather.arguments), clock.arguments) == ("weather", ARGUMENTS, "{}")
    assert first.tools[0].parameters == WEATHER
    assert 0 < first.usage.output_tokens_details.reasoning_tokens <= first.usage.output_tokens
    assert server.client.responses.retrieve(first.id).output == first.output

    results = [
        {"type": "function_call_output", "call_id": weather.call_id, "output": "Sun"},
        {
            "type": "function_call_output",
            "call_id": clock.call_id,
            "output": [{"type": "input_text", "text": "Noon"}],
        },
    ]
    for history in (
        {"input": results, "previous_response_id": first.id},
        {"input": [*QUESTION, *(item.to_dict() for item in first.output), *results]},
        {
            "input": [
                *QUESTION,
                *({"type": "item_reference", "id": item.id} for item in first.output),
                *results,
            ]
        },
    ):
        assert shown(server, RESPONSES, request | history) == HISTORY
        last = respond(server, streamed, **request, **history)
        assert (last.output_text, last.status) == (ANSWER, "completed")
        counted = server.client.responses.input_tokens.count(model="m", **request, **history)
        assert counted.input_tokens == last.usage.input_tokens


def test_responses_helpers_and_choices(server):
    with server.client.responses.stream(model="m", input="Hi", text_format=Choice) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Choice)
    assert isinstance(
        server.client.responses.parse(model="m", input="Hi", text_format=Choice).output_parsed, Choice
    )
    only_clock = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "name": "clock"}],
    }
    for choice in {"type": "function", "name": "clock"}, only_clock:
        [call] = respond(
            server, False, input="Hi", tools=RESPONSES_TOOLS, tool_choice=choice, reasoning={"effort": "none"}
        ).output
        assert call.name == "clock"
    assert respond(server, False, input="Hi", tools=RESPONSES_TOOLS, tool_choice="none").output_text == ANSWER
    single = respond(server, False, input="Hi", tools=RESPONSES_TOOLS, parallel_tool_calls=False)
    assert [item.type for item in single.output] == ["message", "function_call"]


@both_ways
def test_a_cut_response_with_logprobs(server, streamed):
    response = respond(server, streamed, input="Hi", max_output_tokens=2, top_logprobs=2)
    assert (response.output_text, response.incomplete_details.reason) == ("It is sunny", "max_output_tokens")
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    scores = response.output[0].content[0].logprobs
    assert [(score.token, len(score.top_logprobs)) for score in scores] == [("It is", 2), (" sunny", 2)]


@both_ways
def test_a_free_form_tool_in_a_namespace(server, streamed):
    tools = [
        {
            "type": "namespace",
            "name": "desk",
            "description": "D",
            "tools": [{"type": "custom", "name": "note"}],
        }
    ]
    response = respond(server, streamed, input="note", tools=tools)
    [call] = response.output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "desk", "note", "a\nb")
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Kept"}
    seen = shown(server, RESPONSES, {"input": [result], "previous_response_id": response.id, "tools": tools})
    assert seen["messages"][1]["tool_calls"][0]["function"] == {
        "name": "desk__note",
        "arguments": {"input": "a\nb"},
    }


def test_stored_responses_and_keys(command, model):
    with serve(command, model, "--api-key", "one", "--api-key", "two", device="cpu") as server:
        one, two = (server.client.with_options(api_key=key).responses for key in ("one", "two"))
        kept, dropped = one.create(input="Hi"), one.create(input="Hi", store=False)
        for responses, response in (two, kept), (one, dropped):
            for action in responses.retrieve, responses.delete:
                with pytest.raises(openai.NotFoundError):
                    action(response.id)
            with pytest.raises(openai.BadRequestError, match="is not stored"):
                responses.create(input="Hi", previous_response_id=response.id)
            with pytest.raises(openai.BadRequestError, match="no item"):
                responses.create(input=[{"id": response.output[0].id}])

        large = {"input": "Hi", "metadata": {"note": "x" * (12 << 20)}}
        ids = [
            json.loads(server.request(RESPONSES, large, {"x-api-key": "two"}).text)["id"] for _ in range(3)
        ]
        found = [server.request(f"{RESPONSES}/{id}", headers={"x-api-key": "two"}).status for id in ids]
        assert found == [404, 200, 200]
        one.delete(kept.id)  # which the other key could not push out
        with pytest.raises(openai.NotFoundError):
            one.retrieve(kept.id)

        for path, body in BODIES.items():
            assert [server.request(path, body, {"x-api-key": key}).status for key in ("", "on")] == [401, 401]
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            anthropic.Anthropic(base_url=server.url, api_key="three").messages.create(
                model="m", **BODIES[MESSAGES]
            )

        def cached(key):
            body = {"messages": user("word " * 80), "max_tokens": 1}
            return json.loads(server.request(MESSAGES, body, {"x-api-key": key}).text)["usage"][
                "cache_read_input_tokens"
            ]

        assert (cached("one"), cached("two")) == (0, 0)
        assert cached("one") > 0


def message(claude, streamed, **request):
    request = {"model": "m", "max_tokens": 99, "messages": QUESTION} | request
    if not streamed:
        reply = claude.messages.create(**request)
    else:
        with claude.messages.stream(**request) as stream:
            reply = stream.get_final_message()
    anthropic.types.Message.model_validate(reply.to_dict())
    return reply


@both_ways
def test_messages_tool_loop(server, claude, streamed):
    request = {"tools": MESSAGES_TOOLS, "thinking": THINK, "system": "Be brief."}
    first = message(claude, streamed, **request)
    thought, text, weather, clock = first.content
    assert (thought.thinking, text.text, first.stop_reason) == (THOUGHT, "Let me look.", "tool_use")
    assert (weather.name, weather.input, clock.input) == ("weather", ARGUMENTS, {})
    assert thought.signature

    results = [
        {"type": "tool_result", "tool_use_id": weather.id, "content": "Sun"},
        {"type": "tool_result", "tool_use_id": clock.id, "content": [{"type": "text", "text": "Noon"}]},
    ]
    request["messages"] = [
        *QUESTION,
        {"role": "assistant", "content": first.to_dict()["content"]},
        *user(results),
    ]
    assert shown(server, MESSAGES, request) == HISTORY
    last = message(claude, streamed, **request)
    assert (last.content[-1].text, last.stop_reason) == (ANSWER, "end_turn")
    read = last.usage.input_tokens + last.usage.cache_read_input_tokens
    assert claude.messages.count_tokens(model="m", **request).input_tokens == read


@both_ways
def test_how_a_message_ends(claude, streamed):
    stopped = message(claude, streamed, stop_sequences=["zebra", "ny in"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "It is sun",
        "stop_sequence",
        "ny in",
    )
    cut = message(claude, streamed, max_tokens=2)
    assert (cut.content[0].text, cut.stop_reason, cut.usage.output_tokens) == ("It is sunny", "max_tokens", 2)
    prefilled = message(claude, streamed, messages=[*QUESTION, {"role": "assistant", "content": "It is"}])
    assert prefilled.content[0].text == " sunny in Paris."


@both_ways
def test_thinking_ends_at_its_budget(claude, streamed):
    thinking = {"type": "enabled", "budget_tokens": 20}
    reply = message(claude, streamed, messages=user("ponder"), thinking=thinking, max_tokens=8000)
    thought, text = reply.content
    assert thought.thinking.startswith("Well," + " hmm," * 19)
    assert (text.text, reply.stop_reason) == ("Very well.", "end_turn")
    assert message(claude, streamed, thinking=THINK | {"display": "omitted"}).content[0].thinking == ""


def test_messages_choices_and_formats(claude):
    parsed = claude.messages.parse(model="m", max_tokens=99, messages=QUESTION, output_format=Choice)
    assert isinstance(parsed.parsed_output, Choice)
    [call] = message(
        claude, False, tools=MESSAGES_TOOLS, tool_choice={"type": "tool", "name": "clock"}
    ).content
    assert call.name == "clock"
    single = message(
        claude, False, tools=MESSAGES_TOOLS, tool_choice={"type": "auto", "disable_parallel_tool_use": True}
    )
    assert [block.type for block in single.content] == ["text", "tool_use"]
    cut = message(claude, False, tools=MESSAGES_TOOLS, max_tokens=2)
    assert (cut.stop_reason, cut.content[-1].input) == ("max_tokens", {"INVALID_JSON": '{"city":'})


def test_what_coding_agents_add_is_let_in(server):
    expected = [{"role": "system", "content": "One\n\nTwo"}, {"role": "user", "content": "Hi\n\nLater"}]
    texts = [("developer", "One"), ("developer", "Two"), ("user", "Hi"), ("developer", "Later")]
    codex = {
        "input": [
            {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
            for role, text in texts
        ],
        "tools": [{"type": "web_search", "external_web_access": False}],
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "k",
        "client_metadata": {"a": "b"},
    }
    assert shown(server, RESPONSES, codex)["messages"] == expected
    system = ["x-anthropic-billing-header: cch=1;", "One\n\nTwo"]
    claude_code = {
        "system": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in system],
        "messages": [*user("Hi"), {"role": "system", "content": "Later"}],
        "metadata": {"user_id": "u"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    assert shown(server, f"{MESSAGES}?beta=true", claude_code)["messages"] == expected


def joined(call, streamed, **request):
    """Ollama's pieces, of which only the last is done."""
    pieces = list(call("m:latest", stream=True, **request)) if streamed else [call("m:latest", **request)]
    assert [piece.done for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert pieces[-1].total_duration >= pieces[-1].eval_duration > 0
    return pieces


@both_ways
def test_ollama_tool_loop(server, llama, streamed):
    messages = HISTORY["messages"][:2]
    pieces = [
        it.message for it in joined(llama.chat, streamed, messages=messages, tools=CHAT_TOOLS, think=True)
    ]
    said = {key: "".join(piece.get(key) or "" for piece in pieces) for key in ("content", "thinking")}
    calls = [call.model_dump() for piece in pieces for call in piece.tool_calls or []]
    assert (said, calls) == (
        {"content": "Let me look.", "thinking": THOUGHT},
        [{"function": it["function"]} for it in CALLS],
    )

    messages += [{"role": "assistant", "tool_calls": calls, **said}]
    messages += [
        {"role": "tool", "content": "Sun"},
        {"role": "tool", "content": "Noon", "tool_name": "clock"},
    ]
    assert shown(server, CHAT, {"messages": messages, "tools": CHAT_TOOLS}) == HISTORY
    last = joined(llama.chat, streamed, messages=messages, tools=CHAT_TOOLS, think=False)
    assert ("".join(piece.message.content for piece in last), last[-1].done_reason) == (ANSWER, "stop")


@both_ways
def test_ollama_generate(server, llama, streamed):
    def text(**request):
        return "".join(piece.response for piece in joined(llama.generate, streamed, **request))

    assert text(prompt="It is", raw=True, options={"num_ctx": 4096, "num_predict": -1}) == " sunny in Paris."
    assert text(prompt="def f():", suffix="\n") == "return 1"
    assert text(prompt="Hi", options={"stop": [" in"]}) == "It is sunny"
    Choice.model_validate_json(text(prompt="Hi", format=Choice.model_json_schema()))
    pieces = joined(llama.generate, streamed, prompt="Hi", options={"num_predict": 2}, logprobs=True)
    assert [score.token for piece in pieces for score in piece.logprobs or []] == ["It is", " sunny"]
    assert (pieces[-1].done_reason, pieces[-1].eval_count) == ("length", 2)
    seen = shown(server, "/api/generate", {"prompt": "More", "system": "S", "context": pieces[-1].context})
    assert [it["content"] for it in seen["messages"]] == ["S", "Hi", "It is sunny", "More"]


def test_ollama_describes_and_loads_models(server, llama):
    [listed], [running], described = llama.list().models, llama.ps().models, llama.show("m:latest")
    assert (listed.model, listed.details.family, listed.digest) == ("m", "llama", running.digest)
    assert (running.size_vram, running.context_length) == (0, described.modelinfo["llama.context_length"])
    assert (described.template, described.capabilities) == (
        scripted_chat.TEMPLATE,
        ["completion", "tools", "thinking", "insert"],
    )
    assert llama.generate("m", keep_alive="1h30m").done_reason == "load"
    assert llama.chat("m", keep_alive=0).done_reason == "unload"
    assert json.loads(server.request("/api/version").text).keys() == {"version", "plancha"}
    with pytest.raises(ollama.ResponseError, match="not served") as refused:
        llama.show("other")
    assert refused.value.status_code == 404


def test_ollama_loads_and_unloads_cached_models(command, model, tmp_path):
    cache_model(tmp_path, "o/m", model)
    with serve(command, device="cpu", env={"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}) as server:
        llama = ollama.Client(server.url)
        assert [it.model for it in llama.list().models] == ["o/m"]
        assert "tools" in llama.show("o/m").capabilities
        assert not llama.ps().models
        assert llama.chat("o/m:latest", QUESTION, keep_alive="1h30m").message.content == ANSWER
        [running] = llama.ps().models
        assert running.expires_at.timestamp() - time.time() == pytest.approx(5400, abs=300)
        llama.generate("o/m", keep_alive=0)
        eventually(lambda: not llama.ps().models)


IMAGE = {"type": "image", "source": {"type": "url", "url": "x"}}


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (RESPONSES, {"input": None}, "'input' is required"),
        (
            RESPONSES,
            {"input": user([{"type": "input_file"}])},
            "'input[0].content[0]' has the type 'input_file'",
        ),
        (RESPONSES, {"input": [{"type": "mcp_call"}]}, "'mcp_call'"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "searches the web"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "'tools[0].type'"),
        (RESPONSES, {"tools": [{"type": "custom", "name": "a", "format": {"type": "grammar"}}]}, "format"),
        (RESPONSES, {"background": True}, "'background'"),
        (RESPONSES, {"conversation": "c"}, "'previous_response_id'"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "'text.verbosity'"),
        (RESPONSES, {"n": 2}, "'n' must be 1"),
        (MESSAGES, {"messages": user([IMAGE])}, "'messages[0].content[0].source.url' is refused"),
        (MESSAGES, {"messages": [{"role": "robot", "content": "a"}]}, "'messages[0].role'"),
        (MESSAGES, {"messages": user("a" * 300_000)}, "prompt is too long"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'tools[0].type'"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "edits[0]"),
        (MESSAGES, {"stop_sequences": ["a"] * 65}, "at most 64"),
        (MESSAGES, {"mcp_servers": [{}]}, "'mcp_servers'"),
        (CHAT, {"messages": [{"role": "user", "images": ["AA=="]}]}, "only text"),
        (CHAT, {"options": {"mirostat": 2}}, "'options.mirostat'"),
        (CHAT, {"options": {"top_p": 2}}, "'options.top_p'"),
        (CHAT, {"format": "xml"}, "'format'"),
        (CHAT, {"keep_alive": "soon"}, "'keep_alive'"),
        ("/api/generate", {"prompt": "a", "template": "{{ .Prompt }}"}, "'template'"),
        ("/api/generate", {"prompt": "a", "raw": True, "system": "b"}, "'system'"),
        ("/api/generate", {"prompt": "a", "context": [1, 2]}, "'context'"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_is_not_honoured_is_refused_by_name(server, path, fields, cause):
    response = server.request(path, BODIES.get(path, {}) | fields)
    assert response.status == 400
    assert cause in cause_of(path, response)


@pytest.mark.parametrize("path", BODIES)
def test_guards_speak_each_api(server, path):
    for status, cause, response in [
        (403, "origin", server.request(path, BODIES[path], {"Origin": "http://other.test"})),
        (404, "not served", server.request(path, BODIES[path] | {"model": "other"})),
        (405, "POST", server.request(path)),
        (400, "not valid JSON", server.request(path, b"{")),
        (413, "larger", server.request(path, b"", {"Content-Length": "99999999"})),
    ]:
        assert response.status == status
        assert cause in cause_of(path, response)


ENDLESS = {"max_tokens": 200_000, "ignore_eos": True}


def test_a_stream_that_fails_ends_with_its_apis_error(command, model):
    with serve(
        command, model, "--name", "m", "--drain-seconds", 0, "--max-sequences", 1, device="cpu"
    ) as server:
        claude = anthropic.Anthropic(base_url=server.url, api_key="none")
        pieces = ollama.Client(server.url).chat("m", QUESTION, stream=True, options=ENDLESS)
        next(pieces)
        streams = {
            ollama.ResponseError: pieces,
            openai.APIError: server.client.responses.create(input="Hi", stream=True, extra_body=ENDLESS),
            anthropic.APIStatusError: claude.messages.create(
                model="m", **BODIES[MESSAGES], stream=True, extra_body=ENDLESS
            ),
        }
        server.process.terminate()
        for error, stream in streams.items():
            with pytest.raises(error, match="shutting down"):
                list(stream)
        server.process.wait(60)


@pytest.mark.slow
def test_a_silent_stream_is_kept_alive(command, model):
    with serve(command, model, "--max-sequences", 1, device="cpu") as server:
        blocker = server.send(MESSAGES, BODIES[MESSAGES] | ENDLESS)
        eventually(lambda: server.metric("sequences_running") == 1)
        waiting = server.send(MESSAGES, BODIES[MESSAGES] | {"stream": True}).getresponse()
        assert waiting.readline() == b"event: ping\n"
        blocker.close()
        assert b"event: message_stop" in waiting.read()


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def test_damaged_requests_are_answered_or_refused(server):
    call = {"type": "function_call", "call_id": "a", "name": "clock", "arguments": "{}"}
    use = {"type": "tool_use", "id": "a", "name": "clock", "input": {}}
    seeds = {
        RESPONSES: {
            "input": [*QUESTION, call, {"type": "function_call_output", "call_id": "a", "output": "b"}],
            "tools": [{"type": "namespace", "name": "n", "tools": RESPONSES_TOOLS}],
            "text": {"format": {"type": "text"}},
        },
        MESSAGES: {
            "messages": [
                *QUESTION,
                {"role": "assistant", "content": [use]},
                *user([{"type": "tool_result", "tool_use_id": "a"}]),
            ],
            "tools": MESSAGES_TOOLS,
            "tool_choice": {"type": "auto"},
            "thinking": {"type": "enabled", "budget_tokens": 1},
        },
        CHAT: HISTORY | {"stream": False, "keep_alive": "5m", "think": "low"},
        "/api/generate": {"prompt": "a", "stream": False, "context": [], "keep_alive": "1h", "format": ""},
    }
    odd = [
        None,
        True,
        -1,
        1e300,
        "",
        "_",
        "a_b_9",
        "-",
        "1e99h",
        "nan",
        ".s",
        "\0",
        [],
        [[]],
        [-1],
        {},
        {"id": "a__"},
    ]
    generator = random.Random(0)
    for path, seed in [*seeds.items()] * 40:
        body = copy.deepcopy(seed)
        holder, key = generator.choice(list(places(body)))
        holder[key] = generator.choice(odd)
        response = server.request(path, body | {"max_tokens": 9, "options": {"num_predict": 9}})
        assert response.status in (200, 400), (body, response.text)
