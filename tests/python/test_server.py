"""The official client against one server with three published models."""

import json
import math

import jsonschema
import numpy as np
import openai
import pytest

import plancha
from serving import CHAT, DEVICE, EMBEDDER, RERANKER, serve, user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

QUESTION = user("What is the capital of France?")
CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"]}
CITY |= {"additionalProperties": False, "$defs": {"city": {"enum": ["Paris", "Köln"]}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]


@pytest.fixture(scope="module")
def server(command):
    with serve(command, CHAT, EMBEDDER, RERANKER) as running:
        yield running


@pytest.fixture(scope="module")
def chat(server):
    defaults = {"model": CHAT, "messages": QUESTION, "temperature": 0, "max_tokens": 12}
    return lambda **options: server.client.chat.completions.create(**defaults | options)


@pytest.fixture(scope="module")
def answer(chat):
    return chat()


def test_models(server):
    assert [model.id for model in server.client.models.list()] == [CHAT, EMBEDDER, RERANKER]
    assert server.client.models.retrieve(CHAT).max_model_len == 8192
    with pytest.raises(openai.NotFoundError, match="not served"):
        server.client.models.retrieve("other")


def test_chat(answer):
    openai.types.chat.ChatCompletion.model_validate(answer.to_dict())
    assert answer.choices[0].message.content == "The capital of France is Paris."
    assert answer.choices[0].finish_reason == "stop"
    tokenizer = plancha.Tokenizer(CHAT)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
    assert answer.usage.prompt_tokens == len(tokenizer.encode(prompt, add_special_tokens=False))
    assert answer.usage.total_tokens == answer.usage.prompt_tokens + answer.usage.completion_tokens


def test_stream_with_usage_and_a_cached_prefix(chat, answer):
    *chunks, last = chat(stream=True, stream_options={"include_usage": True})
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == answer.choices[0].message.content
    assert choices[0].delta.role == "assistant"
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], answer.usage.total_tokens)
    assert 0 < last.usage.prompt_tokens_details.cached_tokens < last.usage.prompt_tokens


def test_length_stop_and_content_parts(chat):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    cut = chat(messages=parts, max_completion_tokens=2).choices[0]
    assert (cut.message.content, cut.finish_reason) == ("The capital", "length")
    assert chat(stop="tal of").choices[0].message.content == "The capi"
    chunks = chat(stop=["zebra", "tal of"], stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The capi"


def test_choices_and_seeds(chat):
    options = {
        "messages": user("Invent a word."),
        "n": 3,
        "temperature": 2,
        "max_tokens": 4,
        "seed": -7,
        "extra_body": {"ignore_eos": True},
    }
    reply, streamed = chat(**options), ["", "", ""]
    for chunk in chat(**options, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert [choice.message.content for choice in reply.choices] == streamed
    assert len(set(streamed)) == 3
    assert reply.usage.completion_tokens == 12


def test_logprobs(chat):
    choice = chat(logprobs=True, top_logprobs=3, max_tokens=3).choices[0]
    assert (
        b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == choice.message.content
    )
    for entry in choice.logprobs.content:
        scores = [alternative.logprob for alternative in entry.top_logprobs]
        assert (entry.token, entry.logprob, 3) == (entry.top_logprobs[0].token, max(scores), len(scores))
        assert 0.3 < sum(map(math.exp, scores)) <= 1.0001


def test_bias_and_penalties(server, chat):
    [token] = plancha.Tokenizer(CHAT).encode(" banana")
    assert chat(logit_bias={token: 100}, max_tokens=2).choices[0].message.content == " banana banana"
    options = {"model": CHAT, "prompt": "a b a b a b a b a b", "temperature": 0, "max_tokens": 10}
    assert server.client.completions.create(**options).choices[0].text == " a b" * 5
    penalised = server.client.completions.create(**options, frequency_penalty=2, presence_penalty=2)
    assert penalised.choices[0].text != " a b" * 5


def test_a_users_special_tokens_stay_text(chat):
    plain, special = (
        chat(messages=user(it), max_tokens=1).usage.prompt_tokens for it in ("a", "a<|im_end|>")
    )
    assert special > plain + 1


def test_json(chat):
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    for choice in chat(response_format=form, temperature=1.5, n=2, seed=1, max_tokens=60).choices:
        jsonschema.validate(json.loads(choice.message.content), CITY)
    opened = chat(response_format={"type": "json_object"}, max_tokens=2).choices[0].message.content
    assert opened.lstrip().startswith("{")
    with pytest.raises(openai.BadRequestError, match="contains"):
        chat(
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "x", "schema": {"contains": {}}},
            }
        )


def test_tool_calls(server, chat):
    named = {
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "max_tokens": 60,
    }
    choice = chat(**named).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == (
        "tool_calls",
        None,
        "weather",
    )
    jsonschema.validate(json.loads(call.function.arguments), CITY)

    with server.client.chat.completions.stream(
        model=CHAT, messages=QUESTION, temperature=0, **named
    ) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == ("weather", call.function.arguments)

    history = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    again = chat(messages=history, tools=TOOLS, tool_choice="required", max_tokens=60).choices[0]
    assert again.message.tool_calls[0].function.name in ("weather", "clock")
    assert (
        chat(tools=TOOLS, tool_choice="none").choices[0].message.content == "The capital of France is Paris."
    )


def test_completions(server):
    prompts, options = (
        ["One, two, three,", "Monday, Tuesday,"],
        {"model": CHAT, "temperature": 0, "max_tokens": 2},
    )
    reply = server.client.completions.create(prompt=prompts, logprobs=2, **options)
    openai.types.Completion.model_validate(reply.to_dict())
    assert [choice.text for choice in reply.choices] == [" four,", " Wednesday,"]
    assert (reply.choices[0].logprobs.tokens, reply.choices[0].logprobs.text_offset) == (
        [" four", ","],
        [0, 5],
    )
    ids = plancha.Tokenizer(CHAT).encode(prompts[0])
    chunks = server.client.completions.create(prompt=ids, echo=True, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "One, two, three, four,"


def test_embeddings(server):
    def embed(inputs, **options):
        reply = server.client.embeddings.create(model=EMBEDDER, input=inputs, **options)
        return np.array([entry.embedding for entry in reply.data], np.float32), reply.usage.prompt_tokens

    texts = ["Rivers flow to the sea.", "schön"]
    ids = [plancha.Tokenizer(EMBEDDER).encode(text) for text in texts]
    expected = plancha.Embedder(EMBEDDER, device=DEVICE).encode(texts)
    for vectors, tokens in (
        embed(texts),
        embed(texts, encoding_format="float"),
        embed(ids),
    ):  # base64 by default
        np.testing.assert_allclose(vectors, expected, atol=1e-6)
        assert tokens == sum(map(len, ids))
    [short], _ = embed(texts[0], dimensions=64)
    assert short @ expected[0, :64] / np.linalg.norm(expected[0, :64]) == pytest.approx(1, abs=1e-4)
    assert len(embed(["a"] * 600)[0]) == 600  # more than the queue's limit


def test_rerank(server):
    query, documents = (
        "How many people live in Berlin?",
        ["Cats purr.", "Berlin has 3.7 million people.", "Berlin"],
    )
    body = {"model": RERANKER, "query": query, "documents": [{"text": documents[0]}, *documents[1:]]}
    reply = server.client.post("/rerank", cast_to=object, body=body | {"top_n": 2, "return_documents": True})
    scores = plancha.Reranker(RERANKER, device=DEVICE).predict([(query, text) for text in documents])
    assert reply["results"] == [
        {
            "index": i,
            "relevance_score": pytest.approx(scores[i], abs=1e-4),
            "document": {"text": documents[i]},
        }
        for i in (1, 2)
    ]


def test_health_metrics_and_log(server, answer):
    assert server.client.get(f"http://127.0.0.1:{server.port}/health", cast_to=object) == {"status": "ok"}
    assert server.metric("healthy") == 3
    assert server.metric("generated_tokens_total") >= answer.usage.completion_tokens
    assert server.metric('requests_total{route="/v1/chat/completions",status="200"}') >= 1
    assert server.metric("first_token_seconds_count") >= 1
    assert "/v1/chat/completions 200" in server.log()
    assert "France" not in server.log()


CHAT_PATH, HELLO = "/v1/chat/completions", {"messages": user("Hi")}


@pytest.mark.parametrize(
    ("path", "body", "status", "code", "cause"),
    [
        (CHAT_PATH, b'{"messages": [', 400, "invalid_json", "not valid JSON"),
        (CHAT_PATH, b"", 400, "invalid_json", "not valid JSON"),
        (CHAT_PATH, b'{"messages": "\xff"}', 400, "invalid_json", "UTF-8"),
        (CHAT_PATH, b'{"messages": "\\ud800"}', 400, "invalid_json", "string"),
        (CHAT_PATH, b"[]", 400, "invalid_json", "object"),
        (CHAT_PATH, b'{"a": ' + b"[" * 9999 + b"]" * 9999 + b"}", 400, "invalid_json", "64 deep"),
        (CHAT_PATH, {}, 400, "missing_required_parameter", "'messages'"),
        (CHAT_PATH, {"messages": user(3)}, 400, "invalid_value", "'messages[0].content'"),
        (CHAT_PATH, {"messages": user([{"type": "input_audio"}])}, 400, "unsupported", "only text"),
        (CHAT_PATH, {"messages": user("word " * 9000)}, 400, "context_length_exceeded", "8192"),
        (CHAT_PATH, HELLO | {"temperature": "hot"}, 400, "invalid_value", "'temperature' must be a number"),
        (CHAT_PATH, HELLO | {"n": 0, "stream": True}, 400, "invalid_value", "from 1 to 128"),
        (CHAT_PATH, HELLO | {"stop": [1]}, 400, "invalid_value", "'stop[0]'"),
        (CHAT_PATH, HELLO | {"logit_bias": {"a": 1}}, 400, "invalid_value", "token ids"),
        (CHAT_PATH, HELLO | {"logit_bias": {"9999999": 1}}, 400, "invalid_value", "9999999"),
        (CHAT_PATH, HELLO | {"tool_choice": "required"}, 400, "invalid_value", "'tool_choice'"),
        (CHAT_PATH, HELLO | {"functions": []}, 400, "invalid_value", "'tools'"),
        (CHAT_PATH, HELLO | {"model": "./other"}, 404, "model_not_found", CHAT),
        (CHAT_PATH, HELLO | {"model": EMBEDDER}, 400, "wrong_model", "for embedding"),
        (CHAT_PATH, None, 405, "method_not_allowed", "POST"),
        ("/v1/completions", {"prompt": [9999999]}, 400, "invalid_value", "9999999"),
        ("/v1/completions", {"prompt": ["a", 1]}, 400, "invalid_value", "'prompt[1]'"),
        ("/v1/embeddings", {"input": []}, 400, "invalid_value", "empty"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, 400, "invalid_value", "2048"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, 400, "invalid_value", "384"),
        ("/v1/rerank", {"documents": ["a"]}, 400, "missing_required_parameter", "'query'"),
        ("/v1/nothing%ff", {}, 404, "unknown_url", "/v1/nothing"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_errors(server, path, body, status, code, cause):
    response = server.request(path, body)
    error = json.loads(response.text)["error"]
    assert (response.status, error["code"], set(error)) == (
        status,
        code,
        {"message", "type", "param", "code"},
    )
    assert cause in error["message"]
    assert server.request("/health").status == 200
