"""The numbers that each API gives, on tiny random models."""

import json

import anthropic
import cohere
import huggingface_hub
import numpy as np
import ollama
import pytest
import torch

import plancha
import scripted_chat
from serving import serve, user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

TEXTS = ["rivers flow to the sea", "cats purr", "a"]


@pytest.fixture(scope="module")
def models(tiny):
    return {
        "llama": tiny("llama", max_position_embeddings=8192),
        "embedder": tiny("bert"),
        "reranker": tiny("bert", "SequenceClassification", num_labels=1),
        "classifier": tiny("bert", "SequenceClassification", num_labels=3),
    }


@pytest.fixture(scope="module")
def server(command, models):
    names = [word for name in models for word in ("--name", name)]
    with serve(
        command, *(it.folder for it in models.values()), *names, "--dtype", "float32", device="cpu"
    ) as running:
        yield running


def post(server, path, status=200, **body):
    response = server.request(path, body)
    assert response.status == status, response.text
    return json.loads(response.text)


def logits(model, *texts):
    return model.model(**model.tokenizer(*texts, return_tensors="pt")).logits[0]


def test_greedy_text_is_the_same_through_every_api(server, models):
    question, system = user("Why?"), [{"role": "system", "content": "Be brief."}]
    _, model, tokenizer = models["llama"]
    prompt = tokenizer.apply_chat_template(system + question, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    expected = tokenizer.decode(ids, skip_special_tokens=True)
    assert len(expected) > 20

    client, llama = server.client, ollama.Client(server.url)
    claude = anthropic.Anthropic(base_url=server.url, api_key="none")
    greedy, options = {"model": "llama", "temperature": 0}, {"temperature": 0, "num_predict": 40}
    for call, request, whole, piece in [
        (
            client.chat.completions.create,
            greedy | {"messages": system + question, "max_tokens": 40},
            lambda it: it.choices[0].message.content,
            lambda it: it.choices[0].delta.content,
        ),
        (
            client.completions.create,
            greedy | {"prompt": prompt["input_ids"][0].tolist(), "max_tokens": 40},
            lambda it: it.choices[0].text,
            None,
        ),
        (
            client.responses.create,
            greedy | {"input": "Why?", "instructions": "Be brief.", "max_output_tokens": 40},
            lambda it: it.output_text,
            lambda it: getattr(it, "delta", ""),
        ),
        (
            claude.messages.create,
            {
                "model": "llama",
                "messages": question,
                "system": "Be brief.",
                "max_tokens": 40,
                "extra_body": greedy,
            },
            lambda it: it.content[0].text,
            lambda it: it.delta.text if it.type == "content_block_delta" else "",
        ),
        (
            llama.chat,
            {"model": "llama", "messages": system + question, "options": options},
            lambda it: it.message.content,
            None,
        ),
        (
            llama.generate,
            {"model": "llama", "prompt": "Why?", "system": "Be brief.", "options": options},
            lambda it: it.response,
            None,
        ),
    ]:
        assert whole(call(**request)) == expected
        assert "".join((piece or whole)(it) or "" for it in call(**request, stream=True)) == expected


@pytest.mark.parametrize("new", [0, 1])
def test_echo_scores_prompts(server, models, new):
    generator = torch.Generator().manual_seed(new)
    rows = [
        torch.randint(3, 301, [size], generator=generator) for size in (5, 1300, 1, 300)
    ]  # in several parts
    reply = server.client.completions.create(
        model="llama",
        prompt=[row.tolist() for row in rows],
        echo=True,
        logprobs=2,
        max_tokens=new,
        temperature=0,
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (1606, 4 * new)
    for row, choice in zip(rows, reply.choices, strict=True):
        expected = models["llama"].model(row[None]).logits[0].log_softmax(-1)
        scores = choice.logprobs
        assert (scores.token_logprobs[0], scores.top_logprobs[0], len(scores.tokens)) == (
            None,
            None,
            len(row) + new,
        )
        chosen = torch.cat([row[1:], expected[-1:].argmax(-1)[:new]])
        np.testing.assert_allclose(
            scores.token_logprobs[1:], expected[torch.arange(len(chosen)), chosen], atol=1e-3
        )
        best = [sorted(top.values(), reverse=True)[:2] for top in scores.top_logprobs[1:]]
        np.testing.assert_allclose(
            np.reshape(best, (-1, 2)), expected.topk(2).values[: len(chosen)], atol=1e-3
        )
        assert [
            top[token] for token, top in zip(scores.tokens[1:], scores.top_logprobs[1:], strict=True)
        ] == scores.token_logprobs[1:]


def test_echoed_text_and_sampled_tokens(server):
    request = {
        "model": "llama",
        "prompt": "<s>é the",
        "logprobs": 1,
        "temperature": 5,
        "seed": 1,
        "max_tokens": 20,
    }
    [choice] = server.client.completions.create(**request, echo=True).choices
    scores = choice.logprobs
    assert choice.text.startswith("<s>é the")
    assert scores.tokens[:3] == ["<s>", r"bytes:\xc3", r"bytes:\xa9"]
    assert (scores.text_offset[:4], scores.text_offset[-20]) == ([0, 3, 4, 4], 8)
    assert all(token in top for token, top in zip(scores.tokens[1:], scores.top_logprobs[1:], strict=True))
    assert max(map(len, scores.top_logprobs[-20:])) == 2
    chunks = server.client.completions.create(**request, echo=True, stream=True)
    assert [token for chunk in chunks for token in chunk.choices[0].logprobs.tokens] == scores.tokens
    large = post(server, "/v1/completions", 400, prompt=[5] * 8000, echo=True, logprobs=20, n=20)
    assert "more than 2000000" in large["error"]["message"]


def test_a_suffix_is_filled_up_to(command, server, tmp_path):
    assert "'suffix'" in post(server, "/v1/completions", 400, prompt="a", suffix="b")["error"]["message"]
    with serve(command, scripted_chat.make(tmp_path), device="cpu") as coder:
        reply = post(coder, "/v1/completions", prompt=["ab"], suffix="<s>")
        assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("return 1", "stop")
        assert reply["usage"]["prompt_tokens"] == 3 + 2 + 3  # the special token stays text


def test_a_repetition_window(server, models):
    _, model, _ = models["llama"]
    ids = [40, 41, 42]
    for _ in range(30):
        scores = model(torch.tensor([ids])).logits[0, -1]
        scores[ids[-2:]] = torch.where(scores > 0, scores / 0.3, scores * 0.3)[ids[-2:]]
        ids.append(int(scores.argmax()))
    request = {"prompt": ids[:3], "max_tokens": 30, "ignore_eos": True, "repeat_penalty": 0.3}
    near, everywhere = (
        post(server, "/v1/completions", **request, repeat_last_n=size)["choices"][0]["text"]
        for size in (2, -1)
    )
    assert near == models["llama"].tokenizer.decode(ids[3:], skip_special_tokens=True) != everywhere


def test_tokenize(server, models):
    for name in "llama", "embedder":
        tokenizer = models[name].tokenizer
        ids = post(server, "/tokenize", model=name, prompt=TEXTS[0])["tokens"]
        assert ids == tokenizer.encode(TEXTS[0])
        assert post(server, "/detokenize", model=name, tokens=ids)["prompt"] == tokenizer.decode(ids)
    assert post(server, "/tokenize", model="embedder", prompt="ab", add_special_tokens=False)["count"] == 2
    expected = models["llama"].tokenizer.apply_chat_template(user("Hi"), add_generation_prompt=True)[
        "input_ids"
    ]
    assert post(server, "/tokenize", messages=user("Hi"))["tokens"] == expected
    assert json.loads(server.request("/tokenizer_info").text)["eos_token"] == "</s>"
    assert "from 0 to 300" in post(server, "/detokenize", 400, tokens=[301])["error"]["message"]


def test_embeddings(server, models):
    plain = plancha.Embedder(models["embedder"].folder, device="cpu", dtype="float32").encode(TEXTS)
    unit = plain / np.linalg.norm(plain, axis=1, keepdims=True)
    hub, llama = huggingface_hub.InferenceClient(base_url=server.url, token="none"), ollama.Client(server.url)
    for vectors, expected in [
        (hub.feature_extraction(TEXTS), unit),
        (hub.feature_extraction(TEXTS[0], normalize=False, model=f"{server.url}/embed"), plain[:1]),
        (hub.sentence_similarity(TEXTS[0], TEXTS[1:]), unit[1:] @ unit[0]),
        (llama.embed("embedder", TEXTS).embeddings, unit),
        (
            llama.embed("embedder:latest", TEXTS[0], dimensions=8).embeddings[0],
            plain[0, :8] / np.linalg.norm(plain[0, :8]),
        ),
        (llama.embeddings("embedder", TEXTS[0]).embedding, plain[0]),
    ]:
        np.testing.assert_allclose(vectors, expected, atol=1e-5)
    info = huggingface_hub.InferenceClient(
        server.url, provider="hf-inference", token="none"
    ).get_endpoint_info()
    assert (info["model_id"], info["model_type"], info["max_input_length"]) == (
        "embedder",
        {"embedding": {"pooling": "mean"}},
        128,
    )
    assert llama.show("embedder").capabilities == ["embedding"]
    assert post(server, "/embed", 422, inputs="a " * 200, truncate=False)["error_type"] == "Validation"
    with pytest.raises(ollama.ResponseError, match="longer than the context"):
        llama.embed("embedder", "a " * 200, truncate=False)


def test_rerankers(server, models):
    raw = torch.cat([logits(models["reranker"], "sea", text) for text in TEXTS])
    order = raw.argsort(descending=True).tolist()
    for fields, scores in ({}, raw.sigmoid()), ({"raw_scores": True}, raw):
        ranks = post(server, "/rerank", query="sea", texts=TEXTS, return_text=True, **fields)
        assert ranks == [
            {"index": i, "score": pytest.approx(float(scores[i]), abs=1e-4), "text": TEXTS[i]} for i in order
        ]
    client = cohere.ClientV2(api_key="none", base_url=server.url)
    request = {"model": "reranker", "query": "sea", "documents": TEXTS}
    results = client.rerank(**request, top_n=2, max_tokens_per_doc=4096).results
    assert [(it.index, it.relevance_score) for it in results] == [
        (i, pytest.approx(float(raw[i].sigmoid()), abs=1e-4)) for i in order[:2]
    ]
    with pytest.raises(cohere.BadRequestError) as refused:
        client.rerank(**request, max_tokens_per_doc=2)
    assert "'max_tokens_per_doc'" in refused.value.body["message"]


def test_classifiers(server, models):
    def ranked(scores):
        return [
            {"score": pytest.approx(float(scores[i]), abs=1e-4), "label": f"LABEL_{i}"}
            for i in scores.argsort(descending=True)
        ]

    single, pair = logits(models["classifier"], "a"), logits(models["classifier"], "a", "b")
    assert post(server, "/predict", inputs="a") == ranked(single.softmax(0))
    assert post(server, "/predict", inputs=["a", "b"], raw_scores=True) == ranked(pair)
    assert post(server, "/predict", inputs=[["a"], ["a", "b"]]) == [
        ranked(single.softmax(0)),
        ranked(pair.softmax(0)),
    ]
    best = huggingface_hub.InferenceClient(base_url=server.url, token="none").text_classification(
        "a", top_k=2
    )
    assert [{"score": it.score, "label": it.label} for it in best] == ranked(single.softmax(0))[:2]
    assert "longer" in post(server, "/predict", 422, inputs="a " * 200, truncate=False)["error"]
