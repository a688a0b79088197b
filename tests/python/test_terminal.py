"""The command as a person meets it: the chat, progress, hints and completion."""

import contextlib
import json
import os
import re
import shutil
import sys
import time

import pytest

from conftest import ROOT
from mock_hub import MockHub, cache_model
from terminal import on_terminal

OPTIONS = ["--device", "cpu", "--dtype", "float32", "--json", "-t", 0, "--ignore-eos"]
PROMPT = r"\x1b\[\?2004h> "


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("llama", max_position_embeddings=32768).folder


@pytest.fixture(scope="module")
def reply_to(run, folder):
    """What a first message must get, if it reached the model as it stands."""

    def reply(text, *more, **options):
        return essence(run("chat", folder, text, *OPTIONS, "-n", 8, *more, **options).stdout)

    return reply


def essence(shown):
    reply = json.loads(re.search(r'\{"text".*\}', shown)[0])
    return reply["prompt_tokens"], reply["token_ids"]


@pytest.fixture
def chat(command, folder):
    """chat(*options) gives press(keys), which returns all that is shown up to the next prompt."""

    @contextlib.contextmanager
    def open_chat(*options):
        with on_terminal(command, "chat", folder, *OPTIONS, *options) as terminal:

            def press(keys, until=PROMPT):
                terminal.type(keys)
                return terminal.expect(until)

            terminal.expect(PROMPT)
            yield press
            terminal.type("\x04")

    return open_chat


def test_a_paste_is_one_message(chat, reply_to):
    text = "Première line\n\n\t/exit\nlast"
    expected = reply_to(text)
    with chat("-n", 8) as press:
        for ending in "\r", "\n", "\r\n":
            press(f"\x1b[200~{text.replace(chr(10), ending)}\x1b[201~", until="last")
            assert essence(press("\r")) == expected
            press("/clear\r")
        assert essence(press(text.replace("\n", "\r") + "\r")) == expected  # a terminal that marks no paste
        press("/clear\r")
        press("Première line\\\r", until="line")
        time.sleep(0.3)
        assert essence(press("\x1b\r\t/exit\x1b\rlast\r")) == expected
        press("/clear\r")
        assert essence(press("\x1b[A\x1b[A\r")) == expected


def test_commands_do_not_reach_the_model(chat, reply_to):
    with chat("-n", 8) as press:
        for keys, shown in [
            ("/help\r", "/retry"),
            ("/h\t\r", "/retry"),
            ("/claer\r", "try /clear"),
            ("/undo\r", "nothing has been said"),
            ("/clear the table\r", "takes no text"),
            ("\x03", "Ctrl-D or /exit leaves"),
            ("never sent\x03", "never sent"),
        ]:
            answer = press(keys)
            assert shown in answer
            assert "token_ids" not in answer
        first = essence(press("/etc/hosts is what?\r"))
        assert first == reply_to("/etc/hosts is what?")
        second = essence(press("And?\r"))
        assert second[0] > first[0]
        press("a draft\x03")
        assert essence(press("/retry\r")) == second
        press("/undo\r")
        assert essence(press("/retry\r")) == first
        press("/clear\r")
        press("/system Be brief.\r")
        assert essence(press("//help\r")) == reply_to("/help", "--system", "Be brief.")


def test_ctrl_c_stops_a_reply_and_a_model_cannot_steer_the_terminal(command, folder, tiny):
    escape, letter = tiny("llama").tokenizer("\x1bz")["input_ids"]
    bias = json.dumps({escape: 1000, letter: 1000})
    options = ["--device", "cpu", "--logit-bias", bias, "-t", 100, "--seed", 0]
    with on_terminal(command, "chat", folder, *options) as terminal:
        terminal.expect(PROMPT)
        terminal.type("Hi\r")
        terminal.expect(r"2004l")
        assert set(terminal.expect("z{20}")) == {"z"}
        terminal.type("\x03")
        assert "tokens/s" not in terminal.expect(PROMPT)
        terminal.type("/exit\r")


def test_a_full_context_forgets_the_oldest_exchanges(chat):
    with chat("-n", 8, "--context", 128, "--system", "Kept.") as press:
        answers = [press(f"Turn {turn}\r") for turn in range(6)]
        assert all(len(essence(answer)[1]) == 8 for answer in answers)
        assert any("is full, so the oldest" in answer for answer in answers)
        last = essence(answers[-1])
        assert "the context" in press("x" * 200 + "\r")
        assert essence(press("/retry\r")) == last


def test_what_is_piped_in_goes_before_the_prompt(reply_to):
    assert reply_to("Summarise", input="\ufeffOne\r\n\r\nTwo\r\n") == reply_to("One\n\nTwo\n\nSummarise")
    assert reply_to("Summarise", input="\n") == reply_to("-", input="Summarise")


@pytest.mark.parametrize("front", ["command", pytest.param("python", marks=pytest.mark.slow)])
def test_a_download_shows_its_size_rate_and_time_left(command, tiny, tmp_path, front):
    code = "from plancha import _native as n, loading as l;"
    code += "print(n.Result('pull', b'owner/model', 0, l.download_listener()).text())"
    words = [command, "pull", "owner/model"] if front == "command" else [sys.executable, "-c", code]
    files = {"config.json": (tiny("llama").folder / "config.json").read_bytes()}
    with MockHub(files | {"model.safetensors": bytes(1_200_000)}) as hub:
        hub.spoil = lambda body, start: time.sleep(0.15) or body[:200_000]
        env = {"HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": hub.url, "no_proxy": "127.0.0.1"}
        with on_terminal(*words, env=env | {"PYTHONPATH": str(ROOT / "python")}) as terminal:
            shown = terminal.expect("snapshots")
    assert re.search(r"model.safetensors( \[=* *\]|:) +\d+% of 1.2 MB, [\d.]+ [kM]B/s, \d+ s left", shown)
    assert max(map(len, re.findall(r"\r([^\r\x1b]*)\x1b\[K", shown))) < 80


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("caht gpt2 Hi", "try 'plancha chat'"),
        ("run gpt2", "try 'plancha chat'"),
        ("ls", "try 'plancha list'"),
        ("owner/model", "try 'plancha chat owner/model'"),
        ("xyzzy", "try 'plancha --help'"),
        ("chat gpt2 --temprature 0", "try --temperature"),
        ("chat gpt2 Hi --max-tokens=3", "try --max-new-tokens"),
        ("chat --top_p", "try --top-p"),
        ("serve --prot 80", "try --port"),
    ],
)
def test_a_slip_names_what_was_meant(run, words, hint):
    result = run(*words.split(), check=False, env={"HF_HUB_OFFLINE": 1})
    assert result.returncode == 2
    assert hint in result.stderr


def test_a_refused_model_names_the_command_that_takes_it(refusal, tiny, tmp_path):
    bert, ranker = tiny("bert").folder, tiny("bert", "SequenceClassification", num_labels=1).folder
    base = shutil.copytree(tiny("llama").folder, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    for used, model, better in [
        ("chat", bert, "embed"),
        ("generate", ranker, "rerank"),
        ("classify", base, "chat"),
        ("chat", base, "generate"),
    ]:
        assert refusal(used, model, "Hi", "--device", "cpu").endswith(f"Try 'plancha {better} {model}'")
    (base / "config.json").write_text('{"model_type": "mistral99"}')
    assert refusal("chat", base, "Hi").endswith("The nearest family that runs is mistral")


SHELLS = {
    "bash": (["bash", "--norc", "-i"], "source <(plancha completion bash)"),
    "zsh": (["zsh", "-f"], "autoload compinit; compinit -Du; source <(plancha completion zsh)"),
    "fish": (["fish", "--no-config"], "plancha completion fish | source"),
}


@pytest.mark.parametrize(
    "shell", ["bash", *(pytest.param(it, marks=pytest.mark.slow) for it in ("zsh", "fish"))]
)
def test_a_shell_completes_commands_options_and_cached_models(command, tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (tmp_path / "m-Q8_0.gguf").touch()
    cache_model(tmp_path / "hub", "owner/model", tmp_path)
    words, setup = SHELLS[shell]
    env = {"PATH": f"{command.parent}:{os.environ['PATH']}", "HF_HUB_CACHE": str(tmp_path / "hub")}
    with on_terminal(*words, env=env | {"HOME": str(tmp_path), "TERM": "dumb"}) as terminal:
        terminal.type(f"{setup}; cd; echo re''ady\n")
        terminal.expect("ready")
        for typed, completed in [
            ("ch\t", "chat"),
            ("chat ow\t--dty\tfl\t", "chat owner/model:Q8_0 --dtype float32"),
            ("rm owner/model:Q\t", "rm owner/model:Q8_0"),
            ("chat m-\t", "chat m-Q8_0.gguf"),
        ]:
            terminal.type(f"plancha {typed}\x01echo go''t \n")
            assert terminal.expect(r"got plancha .*\r").split("got plancha ")[-1].strip() == completed
        terminal.type("exit\n")
