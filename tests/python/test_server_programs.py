"""Programs that people already use, pointed at the server."""

import asyncio
import json
import os
import subprocess
import sys

import anthropic
import numpy as np
import openai
import pytest
import torch

import plancha
import scripted_chat
from scripted_chat import ANSWER, ARGUMENTS
from serving import serve, user

pytestmark = pytest.mark.slow


def library(name):
    return pytest.importorskip(name, reason="it is in tests/python/requirements-full.txt")


@pytest.fixture(scope="module")
def server(command, tiny, tmp_path_factory):
    models = scripted_chat.make(tmp_path_factory.mktemp("scripted")), tiny("bert").folder
    with serve(command, *models, "--name", "m", "--name", "e", "--dtype", "float32", device="cpu") as running:
        yield running


@pytest.fixture
def tools():
    """Two functions, and the calls that they get."""
    calls = []

    def weather(city: str, days: float) -> str:
        """Gives a city's weather."""
        calls.append({"city": city, "days": days})
        return "Sun"

    def clock() -> str:
        """Gives the time."""
        calls.append({})
        return "Noon"

    yield [weather, clock]
    assert sorted(calls, key=len) == [{}, ARGUMENTS]


@pytest.mark.parametrize("streamed", [False, True])
def test_openai_agents(server, tools, streamed):
    agents = library("agents")
    agents.set_tracing_disabled(True)  # or it uploads each run to OpenAI
    agents.set_default_openai_client(openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none"))
    agent = agents.Agent(
        name="a", instructions="Be brief.", model="m", tools=[agents.function_tool(it) for it in tools]
    )

    async def run():
        if not streamed:
            return await agents.Runner.run(agent, "Weather?")
        result = agents.Runner.run_streamed(agent, "Weather?")
        assert [event async for event in result.stream_events()]
        return result

    assert asyncio.run(run()).final_output == ANSWER


@pytest.mark.parametrize("streamed", [False, True])
def test_anthropic_tool_runner(server, tools, streamed):
    runner = anthropic.Anthropic(base_url=server.url, api_key="none").beta.messages.tool_runner(
        model="m",
        max_tokens=99,
        messages=user("Weather?"),
        thinking={"type": "adaptive"},
        tools=[anthropic.beta_tool(it) for it in tools],
        stream=streamed,
    )
    assert runner.until_done().content[-1].text == ANSWER


@pytest.mark.parametrize("responses", [False, True])
def test_langchain_chat(server, tools, responses):
    chat = library("langchain_openai").ChatOpenAI(
        model="m", base_url=f"{server.url}/v1", api_key="none", use_responses_api=responses
    )
    assert "".join(chunk.text for chunk in chat.stream("Hi")) == ANSWER
    tools = {it.__name__: library("langchain_core.tools").tool(it) for it in tools}
    chat = chat.bind_tools(list(tools.values()))
    reply = chat.invoke("Weather?")
    results = [tools[call["name"]].invoke(call) for call in reply.tool_calls]
    assert chat.invoke([("user", "Weather?"), reply, *results]).text == ANSWER


def test_langchain_embeddings(server, tiny):
    embeddings = library("langchain_openai").OpenAIEmbeddings(
        model="e", base_url=f"{server.url}/v1", api_key="none", check_embedding_ctx_length=False
    )
    texts = ["rivers flow", "cats purr"]
    expected = plancha.Embedder(tiny("bert").folder, device="cpu", dtype="float32").encode(texts)
    np.testing.assert_allclose(embeddings.embed_documents(texts), expected, atol=1e-5)


def test_lm_evaluation_harness(command, tiny, tmp_path):
    library("lm_eval")
    folder, model, tokenizer = tiny("llama")
    rows = [
        {"text": f"Question {number} is", "choices": ["the sea", "é", "not so"], "gold": 0}
        for number in range(3)
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "own", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "data.jsonl"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "gold"}
    (tmp_path / "own.yaml").write_text(json.dumps(task))
    with serve(command, folder, "--name", "m", "--dtype", "float32", device="cpu") as server:
        words = [
            "--model",
            "local-completions",
            "--model_args",
            f"model=m,base_url={server.url}/v1/completions",
        ]
        words += [
            "--tasks",
            "own",
            "--include_path",
            ".",
            "--batch_size",
            "4",
            "--log_samples",
            "--output_path",
            "out",
        ]
        offline = {
            "HF_HUB_OFFLINE": "1",
            "HF_DATASETS_OFFLINE": "1",
            "HF_DATASETS_CACHE": str(tmp_path / "cache"),
        }
        subprocess.run(
            [sys.executable, "-m", "lm_eval", *words], cwd=tmp_path, env=os.environ | offline, check=True
        )

    [samples] = tmp_path.glob("out/*/samples_own_*.jsonl")
    for row, line in zip(rows, samples.read_text().splitlines(), strict=True):
        for choice, (score, _) in zip(row["choices"], json.loads(line)["filtered_resps"], strict=True):
            ids = torch.tensor(tokenizer.encode(f"{row['text']} {choice}"))
            expected = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])
            assert float(score) == pytest.approx(
                float(expected[len(tokenizer.encode(row["text"])) - 1 :].sum()), abs=1e-3
            )
