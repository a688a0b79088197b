"""Images in chat through Python, the command and every API, against transformers' processor and model."""

import concurrent.futures
import functools
import json
from types import SimpleNamespace

import anthropic
import numpy as np
import ollama
import pytest

import gates
import plancha
from pictures import as_base64, data_url, encoded, photo, png_that_claims, tiled_chat_model
from serving import serve, user

FIRST, SECOND = photo(70, 40), photo(20, 64)
FILES = encoded(FIRST), encoded(SECOND)
NEW = 6
CHAT_PATH = "/v1/chat/completions"


def text(words):
    return {"type": "text", "text": words}


def image(value):
    return {"type": "image", "image": value}


def image_url(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def assistant(words):
    return [{"role": "assistant", "content": [text(words)]}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    oracle, processor = tiled_chat_model(folder)

    def reply(messages):
        parts = [part for message in messages for part in message["content"]]
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        images = [part["image"] for part in parts if "image" in part] or None
        inputs = processor(text=prompt, images=images, return_tensors="pt")
        made = oracle.generate(**inputs, max_new_tokens=NEW, output_logits=True, return_dict_in_generate=True)
        tokens = made.sequences[0, inputs.input_ids.shape[1] :].tolist()
        return SimpleNamespace(
            prompt=inputs.input_ids[0].tolist(),
            tokens=tokens,
            text=processor.decode(tokens, skip_special_tokens=True),
            logprobs=[
                step[0].log_softmax(-1)[token] for step, token in zip(made.logits, tokens, strict=True)
            ],
        )

    return SimpleNamespace(
        folder=folder, reply=reply, two=reply(user([image(FIRST), image(SECOND), text("Which?")]))
    )


@pytest.fixture(scope="module")
def chat(model):
    llm = plancha.LLM(model.folder, device="cpu", dtype="float32")
    return functools.partial(llm.chat, max_new_tokens=NEW, logprobs=0)


@pytest.fixture(scope="module")
def server(command, model):
    with serve(command, model.folder, "--name", "m", "--dtype", "float32", device="cpu") as running:
        yield running


def assert_same_reply(ours, oracle):
    assert (ours.prompt_tokens, ours.tokens) == (len(oracle.prompt), oracle.tokens)
    gates.assert_float32([it["chosen"]["log_probability"] for it in ours.logprobs], oracle.logprobs)


def test_python_takes_paths_bytes_pillow_arrays_and_data_urls(model, chat, tmp_path):
    SECOND.save(path := tmp_path / "a.webp", lossless=True)
    for first, second in [
        (image(FIRST), image(path)),
        (image_url(data_url(FILES[0])), {"type": "image", "path": str(path)}),
        (image(np.asarray(FIRST)), image(FILES[1])),
        (image(FIRST.convert("RGBA")), {"type": "image", "url": data_url(FILES[1]).rstrip("=")}),
    ]:
        assert_same_reply(chat(user([first, second, text("Which?")])), model.two)
    with pytest.raises(ValueError, match="no path is read"):
        chat(user([image_url(str(path))]))
    with pytest.raises(ValueError, match="1 image parts with no URL, but 0"):
        chat(user([{"type": "image"}]))


def test_images_across_turns_and_between_texts(model, chat):
    first = user([text("See "), image(FIRST), text(" here")])
    for messages in user([text("No image")]), first, first + assistant("Yes") + user([image(SECOND)]):
        reply = chat(messages)
        assert_same_reply(reply, model.reply(messages))
    assert reply.cached_tokens > len(model.reply(first).prompt) // 2


def test_text_that_spells_an_image_token_stays_text(model, server):
    def tokens(content):
        return json.loads(server.request("/tokenize", {"messages": user(content)}).text)["tokens"]

    urls = [image_url(data_url(file)) for file in FILES]
    assert tokens([*urls, text("Which?")]) == model.two.prompt
    row = max(model.two.prompt, key=model.two.prompt.count)
    for forged in "<image>", "\ufdd0", "\ufdd0<image><image>", "<fake_token_around_image>":
        content = [text(forged), urls[0], text(forged), urls[1], text(forged)]
        assert tokens(content).count(row) == model.two.prompt.count(row)
        assert row not in tokens(forged)
    assert server.request(CHAT_PATH, {"messages": user(content), "max_tokens": 1}).status == 200


def test_the_command_takes_images_by_flag_and_by_slash(model, run, refusal, tmp_path):
    paths = tmp_path / "a.png", tmp_path / "two words.png"
    for path, file in zip(paths, FILES, strict=True):
        path.write_bytes(file)
    words = "chat", model.folder, "--device", "cpu", "--dtype", "float32", "--max-new-tokens", NEW, "--json"
    once = json.loads(run(*words, "--image", paths[0], "--image", paths[1], "Which?").stdout)
    assert (once["prompt_tokens"], once["text"]) == (len(model.two.prompt), model.two.text)
    typed = run(*words, "--image", paths[0], input=f"/image '{paths[1]}'\nWhich?\n/retry\nAnd?\n").stdout
    first, again, later = map(json.loads, typed.splitlines())
    assert first["text"] == again["text"] == model.two.text
    assert 0 < later["prompt_tokens"] - first["prompt_tokens"] < 60
    assert "none.png" in refusal(*words, "--image", tmp_path / "none.png", "Which?")


def test_every_api_gives_the_same_reply(model, server):
    urls, expected = [*map(data_url, FILES)], (len(model.two.prompt), model.two.text)
    messages = user([*map(image_url, urls), text("Which?")])
    reply = server.client.chat.completions.create(model="m", messages=messages, max_tokens=NEW)
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == expected

    parts = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in urls]
    parts.append({"type": "input_text", "text": "Which?"})
    reply = server.client.responses.create(model="m", input=user(parts), max_output_tokens=NEW)
    assert (reply.usage.input_tokens, reply.output_text) == expected
    later = server.client.responses.create(
        model="m", input="?", previous_response_id=reply.id, max_output_tokens=1
    )
    assert later.usage.input_tokens > expected[0]

    sources = [{"type": "base64", "media_type": "image/png", "data": as_base64(file)} for file in FILES]
    messages = user([*({"type": "image", "source": source} for source in sources), text("Which?")])
    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
        reply = client.messages.create(model="m", messages=messages, max_tokens=NEW)
        assert (
            client.messages.count_tokens(model="m", messages=messages).input_tokens,
            reply.content[0].text,
        ) == expected

    with ollama.Client(server.url) as client:
        options = {"num_predict": NEW}
        reply = client.chat("m", [{"role": "user", "content": "Which?", "images": FILES}], options=options)
        assert (reply.prompt_eval_count, reply.message.content) == expected
        reply = client.generate("m", "Which?", images=FILES, options=options)
        assert (reply.prompt_eval_count, reply.response) == expected
        assert "vision" in client.show("m").capabilities


def test_a_tool_may_answer_with_an_image(server):
    def replies(file):
        url, source = data_url(file), {"type": "base64", "media_type": "image/png", "data": as_base64(file)}
        call = {
            "role": "assistant",
            "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": {}}}],
        }
        answer = {"role": "tool", "tool_call_id": "1", "content": [image_url(url)]}
        reply = post(CHAT_PATH, messages=[*user("?"), call, answer], max_tokens=NEW)
        yield reply["choices"][0]["message"]["content"]
        items = [{"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}]
        items += [
            {
                "type": "function_call_output",
                "call_id": "1",
                "output": [{"type": "input_image", "image_url": url}],
            }
        ]
        yield post("/v1/responses", input=user("?") + items, max_output_tokens=NEW)["output"][0]["content"][
            0
        ]["text"]
        use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        result = user(
            [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": source}]}]
        )
        yield post("/v1/messages", messages=[*user("?"), use, *result], max_tokens=NEW)["content"][0]["text"]
        answer = {"role": "tool", "images": [source["data"]]}
        reply = post(
            "/api/chat", messages=[*user("?"), call, answer], options={"num_predict": NEW}, stream=False
        )
        yield reply["message"]["content"]

    def post(path, **fields):
        response = server.request(path, fields)
        assert response.status == 200, response.text
        return json.loads(response.text)

    (one,), (other,) = ({*replies(file)} for file in FILES)
    assert one != other


def test_a_bad_image_fails_only_its_own_request(model, server, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILES[0])
    good = [*(image_url(data_url(file)) for file in FILES), text("Which?")]
    unfetched = [f"{server.url}/page/icon.svg", path.as_uri(), str(path), "data:image/png,abc", ""]
    cases = [([image_url(url)], "nothing is fetched") for url in unfetched] + [
        ([image_url("data:image/png;base64,a*b!")], "not valid base64"),
        ([image_url(data_url(png_that_claims(60_000, 60_000)))], "60000 by 60000"),
        ([good[0], image_url(data_url(FILES[1][:999]))], "'messages[0].content[1]': the PNG file cannot"),
        ([image_url(data_url(FILES[0]), detail="fine")], "the detail of"),
        ([image_url(data_url(encoded(photo(1, 1))))] * 257, "limit of 256 images"),
        ([image_url(data_url(png_that_claims(9000, 9000)))] * 200, "the context holds"),
    ]

    def ask(content):
        return server.request(CHAT_PATH, {"messages": user(content), "max_tokens": NEW})

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        pairs = [(pool.submit(ask, bad), pool.submit(ask, good), cause) for bad, cause in cases]
    for bad, beside, cause in pairs:
        assert (bad.result().status, cause in bad.result().text) == (400, True), bad.result().text
        assert json.loads(beside.result().text)["choices"][0]["message"]["content"] == model.two.text


def test_low_detail_shrinks_an_image_first(chat, model):
    large = photo(1024, 600)
    expected = model.reply(user([image(large.resize((512, 300), 1))]))
    assert_same_reply(chat(user([image_url(data_url(encoded(large)), detail="low")])), expected)


def test_a_model_with_no_tower_says_so(tiny):
    with pytest.raises(NotImplementedError, match=r"'messages\[0\].content\[0\]' is an image, and only text"):
        plancha.LLM(tiny("llama").folder, device="cpu").chat(user([image(FIRST)]))
