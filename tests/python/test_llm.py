"""plancha.LLM as a Python citizen: streams, threads, Ctrl-C, pickles, forks and exceptions."""

import json
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import plancha
from optimum.grilly import GrillyModelForCausalLM
from oracle import assert_greedy_tokens

GREEDY = {"max_new_tokens": 16, "temperature": 0}
ENDLESS = {"max_new_tokens": 900_000, "eos_token_ids": []}
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]


@pytest.fixture(scope="module")
def source(tiny):
    return tiny("llama", max_position_embeddings=1_000_000)


@pytest.fixture(scope="module")
def llm(source):
    return plancha.LLM(model_path=source.folder, device="cpu", dtype="float32")


def assert_idle(model):
    for _ in range(1000):  # the engine's thread drops cancelled work at its next step
        metrics = model.info()["metrics"]
        if metrics["running"] == metrics["pages_in_use"] == 0:
            return
        time.sleep(0.01)
    pytest.fail(f"still at work: {metrics}")


def test_generate(source, llm):
    completion = llm.generate("Rivers flow", **GREEDY)
    inputs = source.tokenizer("Rivers flow", return_tensors="pt")
    assert_greedy_tokens(completion.tokens, source.model, **inputs, max_new_tokens=16)
    assert completion == source.tokenizer.decode(completion.tokens, skip_special_tokens=True)
    assert (completion.finish_reason, completion.prompt_tokens) == ("length", inputs.input_ids.numel())
    assert llm.generate(["Hi", "Rivers flow"], **GREEDY) == [llm.generate("Hi", **GREEDY), completion]
    assert "".join(llm.generate("Rivers flow", stream=True, **GREEDY)) == completion


def test_chat(source, llm):
    reply = llm.chat(MESSAGES, **GREEDY)
    inputs = source.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    assert_greedy_tokens(reply.tokens, source.model, **inputs, max_new_tokens=16)
    pieces = list(llm.chat(MESSAGES, stream=True, **GREEDY))
    assert "".join(pieces) == reply
    assert pieces[-1].finish_reason == "length"
    assert llm.chat([MESSAGES, MESSAGES[1:]], **GREEDY) == [reply, llm.chat("Why?", **GREEDY)]


def test_options_reach_the_engine(llm):
    letter = llm.tokenizer.encode("z")[0]
    completion = llm.generate("Hi", logit_bias={letter: 100}, logprobs=2, **GREEDY)
    assert completion == "z" * 16
    assert [len(scores["alternatives"]) for scores in completion.logprobs] == [2] * 16
    assert llm.generate("Hi", logit_bias={letter: 100}, stop="zzz", **GREEDY).finish_reason == "stop"
    assert llm.chat("Hi", json_schema={"const": "café"}, max_new_tokens=40).strip() == '"café"'


def test_threads_get_their_solo_results(llm):
    prompts = [f"Prompt number {index}" for index in range(16)]
    solo = [llm.generate(prompt, **GREEDY).tokens for prompt in prompts]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, **GREEDY).tokens, prompts)) == solo


@pytest.mark.parametrize("call", ["collect", "stream", "ids", "forward"])
def test_ctrl_c_stops_the_work(source, llm, call):
    model = (
        llm
        if call in ("collect", "stream")
        else GrillyModelForCausalLM.from_pretrained(source.folder, device="cpu")
    )
    work = {
        "collect": lambda: model.generate("Hi", **ENDLESS),
        "stream": lambda: list(model.generate("Hi", stream=True, **ENDLESS)),
        "ids": lambda: model.generate([5], max_new_tokens=900_000, eos_token_id=[]),
        "forward": lambda: model([5] * 200_000),
    }[call]
    # The timer's thread runs only if the call has released the GIL.
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        work()
    assert_idle(model)


def test_closing_a_stream_cancels_it(llm):
    pieces = llm.generate("Hi", stream=True, **ENDLESS)
    next(pieces)
    pieces.close()
    assert_idle(llm)


def test_a_stream_outlives_its_closed_model(source, llm):
    with plancha.LLM(source.folder, device="cpu", dtype="float32") as other:
        pieces = other.generate("Hi", stream=True, **GREEDY)
    assert "".join(pieces) == llm.generate("Hi", **GREEDY)
    with pytest.raises(ValueError, match="closed"):
        other.generate("Hi")


def test_pickles_refer_to_the_model(source, llm, monkeypatch):
    monkeypatch.chdir(source.folder)
    pickled = pickle.dumps(plancha.LLM(".", device="cpu", dtype="float32"))
    monkeypatch.chdir("/")
    assert len(pickled) < 1000
    completion = pickle.loads(pickled).generate("Hi", **GREEDY)
    assert pickle.loads(pickle.dumps(completion)).tokens == llm.generate("Hi", **GREEDY).tokens
    assert pickle.loads(pickle.dumps(llm.tokenizer)).encode("Hi") == source.tokenizer.encode("Hi")


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_a_forked_child_can_use_the_model(llm):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(llm.generate("Hi", **GREEDY)), daemon=True)
    child.start()
    assert results.get(timeout=60) == llm.generate("Hi", **GREEDY)
    child.join()


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["sampled", "beams"])
def test_a_stream_from_before_a_fork_fails_in_the_child_alone(llm, options):
    pieces = llm.generate("Hi", stream=True, **GREEDY, **options)

    def read():
        with pytest.raises(RuntimeError, match="forked"):
            list(pieces)

    child = multiprocessing.get_context("fork").Process(target=read, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert "".join(pieces) == llm.generate("Hi", **GREEDY, **options)


EXITING = """
import sys, threading, time, plancha
llm = plancha.LLM(sys.argv[1], device="cpu")
endless = {"max_new_tokens": 900_000, "eos_token_ids": []}
def forever(work):
    while True:
        work()
held = llm.generate("Hi", stream=True, **endless)
for work in (
    lambda: llm.generate("Hi", **endless),
    lambda: list(llm.generate("Hi", stream=True, **endless)),
    lambda: llm.tokenizer.encode("word " * 100),
    lambda: plancha.LLM(sys.argv[1], device="cpu"),
):
    threading.Thread(target=forever, args=[work], daemon=True).start()
while llm.info()["metrics"]["running"] < 3:
    time.sleep(0.01)
"""


def test_python_exits_cleanly_with_daemon_threads_in_calls(source):
    paths = {"PYTHONPATH": os.path.dirname(plancha.__path__[0])}
    words = [sys.executable, "-c", EXITING, source.folder]
    result = subprocess.run(words, env=os.environ | paths, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_models_stop_strings(source, llm, tmp_path):
    folder = shutil.copytree(source.folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"stop_strings": ["zzz"]}))
    options = {"logit_bias": {llm.tokenizer.encode("z")[0]: 100}, **GREEDY}
    stopping = plancha.LLM(folder, device="cpu")
    assert stopping.generate("Hi", stop="never", **options).finish_reason == "stop"
    assert stopping.generate("Hi", eos_token_ids=[], **options) == "z" * 16
    model, z = GrillyModelForCausalLM.from_pretrained(folder, device="cpu"), list(options["logit_bias"])
    assert model.generate([5], prefix_allowed_tokens_fn=lambda *_: z).tolist() == [[5, *z * 3]]


def test_special_tokens_in_a_system_message_stay_text_unless_it_is_trusted(source, llm):
    def added_by_special_token(model, role):
        plain, special = (model.chat([{"role": role, "content": it}], **GREEDY) for it in ("a", "a</s>"))
        return special.prompt_tokens - plain.prompt_tokens

    trusting = plancha.LLM(source.folder, device="cpu", trust_system_messages=True)
    assert [added_by_special_token(llm, role) for role in ("system", "developer", "user")] == [4, 4, 4]
    assert [added_by_special_token(trusting, role) for role in ("system", "developer", "user")] == [1, 1, 4]


@pytest.mark.parametrize("start", ["Because", "Because ", ""])
def test_continuing_the_final_message(source, llm, start):
    messages = [*MESSAGES, {"role": "assistant", "content": start}]
    prompt = source.tokenizer.apply_chat_template(messages, continue_final_message=True, tokenize=False)
    assert llm.tokenizer.apply_chat_template(messages, continue_final_message=True) == prompt
    assert llm.chat(messages, continue_final_message=True, **GREEDY) == llm.generate(prompt, **GREEDY)


def test_salts_divide_the_cache(llm):
    counts = [llm.generate("salt " * 30, cache_salt=salt, **GREEDY).cached_tokens for salt in "aba"]
    assert counts[0] == counts[1] == 0 < counts[2]


@pytest.mark.parametrize(
    ("name", "options", "exception", "cause"),
    [
        ("./no such model", {}, FileNotFoundError, "no such model"),
        (None, {"device": "abacus"}, (ValueError, FileNotFoundError), "abacus"),
        (None, {"dtype": "int3"}, ValueError, "int3"),
        (None, {"colour": "red"}, ValueError, "colour"),
        (None, {"threads": "2"}, ValueError, "threads"),
    ],
)
def test_a_failed_load_is_an_ordinary_exception(source, name, options, exception, cause):
    with pytest.raises(exception, match=cause):
        plancha.LLM(name or source.folder, **options)


def test_bad_requests_are_named_and_the_model_stays_usable(source):
    llm = plancha.LLM(source.folder, device="cpu", context=256)
    with pytest.raises(ValueError, match=r"400.*256"):
        llm.generate("z" * 400, stream=True)
    with pytest.raises(ValueError, match="max_tokens"):
        llm.generate("Hi", max_tokens=5)
    with pytest.raises(ValueError, match="empty"):
        llm.generate([])
    with pytest.raises(ValueError, match="role"):
        llm.chat([{"content": "Hi"}])
    assert len(llm.generate("Hi", **GREEDY).tokens) == 16
