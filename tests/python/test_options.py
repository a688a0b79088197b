"""The table of options reaches every front."""

import json
import runpy

import pytest

import plancha
from conftest import ROOT
from plancha import _native
from serving import serve

TABLES = _native.Result("options").json()


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("llama").folder


def test_the_types_and_the_page_are_current():
    for path, text in runpy.run_path(ROOT / "scripts" / "write_options.py")["files"]().items():
        assert path.read_text() == text, "run scripts/write_options.py"


def test_the_command_offers_each_flag(run):
    words = run("generate", "--help").stdout
    for row in TABLES["load"] + TABLES["generate"]:
        assert all(flag.lstrip("!") in words for flag in row["flags"].split(","))


def test_every_front_gives_the_same_reply(command, run, folder):
    options = {"max_new_tokens": 12, "temperature": 1.5, "top_k": -1, "seed": 3, "no_repeat_ngram_size": 1}
    options |= {"logit_bias": {"70": 4}, "eos_token_ids": [], "frequency_penalty": 0.5}
    expected = plancha.LLM(folder, device="cpu", dtype="float32").generate("Hi", **options)
    flags = [word for name, it in options.items() for word in ("--" + name.replace("_", "-"), json.dumps(it))]
    printed = run("generate", folder, "Hi", "--json", "--device", "cpu", "--dtype", "float32", *flags)
    assert json.loads(printed.stdout)["token_ids"] == expected.tokens
    with serve(command, folder, "--dtype", "float32", device="cpu") as server:
        reply = json.loads(server.request("/v1/completions", {"prompt": "Hi", **options}).text)
        assert reply["choices"][0]["text"] == expected
        refused = json.loads(server.request("/v1/completions", {"prompt": "Hi", "top_p": 2}).text)["error"]
        assert (refused["param"], refused["message"]) == ("top_p", "'top_p' must be from 0 to 1, not 2")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--top-p", "2"], "from 0 to 1"),
        (["--threads", "-1"], "at least 0"),
        (["--cache-type", "q4"], "auto or q8"),
        (["--seed", ""], "cannot be ''"),
        (["--json-schema", ""], "empty"),
        (["--json-schema", "/dev/null"], "empty"),
    ],
)
def test_a_bad_flag_is_refused_before_any_model_is_read(refusal, words, cause):
    line = refusal("generate", "./no such model", "Hi", *words)
    assert words[0] in line
    assert cause in line


def test_a_stop_string_may_look_like_a_list(run, folder):
    words = "generate", folder, "Hi", "--json-schema", '{"const": [{}]}', "--json", "--device", "cpu"
    assert json.loads(run(*words, "--stop", "{}", "--stop", "[x]").stdout)["text"].strip() == "["
