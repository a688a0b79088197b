"""The `plancha` command as a user meets it: results, streams, signals and errors."""

import json
import math
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import gates
from optimum.grilly.export import export_to_grilly
from oracle import assert_greedy_tokens, edited

EXACT = "--device", "cpu", "--dtype", "float32"
GREEDY = "--max-new-tokens", "8", "--temperature", "0", "--json", *EXACT
TEXTS = ["the first text", "[a, b]", "café au lait", "embed", "x"]
# A child's peak memory starts at its parent's, so a small process stands between.
PEAK = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"


def json_lines(result):
    return [json.loads(line) for line in result.stdout.split("\n")[:-1]]


def limited(command, *args, limit, to):
    return subprocess.run(
        [command, *args],
        preexec_fn=lambda: resource.setrlimit(limit, (to, to)),
        restore_signals=False,  # SIGXFSZ stays ignored, so a write fails as on a full disk
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_generate(run, tiny, family):
    folder, oracle, tokenizer = tiny(family)
    result = run("generate", folder, "Rivers flow", *GREEDY)
    [reply] = json_lines(result)
    assert_greedy_tokens(
        reply["token_ids"], oracle, **tokenizer("Rivers flow", return_tensors="pt"), max_new_tokens=8
    )
    assert reply["text"] == tokenizer.decode(reply["token_ids"], skip_special_tokens=True)
    assert reply["finish_reason"] == "length"
    assert "running on" in result.stderr
    streamed = subprocess.check_output(
        [result.args[0], "generate", folder, "-", *GREEDY[:4], *EXACT], input=b"Rivers flow"
    )
    assert streamed.decode() == reply["text"] + "\n"


def test_a_seed_repeats_and_stop_strings_cut(run, tiny):
    def text(*options):
        arguments = (
            "generate",
            tiny("llama").folder,
            "Hi",
            "-t",
            2,
            "-n",
            40,
            "--ignore-eos",
            "--json",
            *options,
        )
        return json_lines(run(*arguments, *EXACT))[0]["text"]

    whole = text("--seed", 1)
    assert whole == text("--seed", 1) != text("--seed", 2)
    stop = next(character for character in whole[10:] if character.isalnum())
    assert text("--seed", 1, "--stop", "[never, seen]", "--stop", stop) == whole.partition(stop)[0]


def test_a_conversation_keeps_its_history_and_its_cache(run, tiny):
    folder, oracle, tokenizer = tiny("llama")
    question = "Why is the sky blue, and why is the grass green?"
    lines = f"{question}\r\n\nAnd?\n/clear\n{question}\n/exit\nunread\n"
    first, second, again = json_lines(run("chat", folder, "--system", "Be brief.", *GREEDY, input=lines))
    turns = [("system", "Be brief."), ("user", question), ("assistant", first["text"]), ("user", "And?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    for reply, count in (first, 2), (second, 4), (again, 2):
        prompt = tokenizer.apply_chat_template(
            messages[:count], add_generation_prompt=True, return_tensors="pt"
        )
        assert_greedy_tokens(reply["token_ids"], oracle, **prompt, max_new_tokens=8)
    assert second["cached_tokens"] > 0


def test_on_a_terminal_lines_are_edited_and_ctrl_c_stops_only_the_reply(command, tiny, tmp_path):
    folder = edited(tiny("llama").folder, tmp_path, {"max_position_embeddings": 10**6})
    ours, theirs = pty.openpty()
    arguments = [command, "chat", folder, "--ignore-eos", "-t", "2", *EXACT]
    with subprocess.Popen(arguments, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE) as chat:

        def answer_prompt(keys):
            shown = b""
            while not shown.endswith(b"> "):
                shown += os.read(ours, 1)
            os.write(ours, keys)

        answer_prompt("é\n".encode())
        assert chat.stdout.read1(1)
        chat.send_signal(signal.SIGINT)
        answer_prompt(b"exit\x01/\n")  # Ctrl-A goes to the start of the line
        chat.communicate(timeout=30)
    assert chat.returncode == 0


@pytest.mark.parametrize("text", ["", "two\r\nlines\n", "[a, b]", "- schön 🙂"])
def test_tokenize(run, tiny, text):
    folder, _, tokenizer = tiny("llama")
    ids = tokenizer(text)["input_ids"]
    assert json_lines(run("tokenize", folder, text, "--json")) == [{"ids": ids}]
    assert run("tokenize", folder, "-", input=text).stdout.split() == list(map(str, ids))


def test_devices_and_inspect(run, tiny):
    assert json_lines(run("devices", "--json"))[0][-1]["id"] == "cpu"
    folder, oracle, _ = tiny("llama")
    [shape] = json_lines(run("inspect", folder, "--json"))
    assert (shape["layers"], shape["kv_heads"], shape["parameters"]) == (2, 2, oracle.num_parameters())
    assert "2 layers of width 60" in run("inspect", folder).stdout


def test_bench_times_every_combination(run, tiny):
    arguments = "bench", "--prompt", "7,20", tiny("llama").folder, "--new", 3, "--batch", "1,3", "--depth", 5
    rows = json_lines(run(*arguments, "--repeats", 1, "--profile", "--json", *EXACT))
    assert [(row["batch"], row["prompt"]) for row in rows] == [(1, 7), (1, 20), (3, 7), (3, 20)]
    assert all(row["prefill_tokens_per_s"] > 0 < row["decode_tokens_per_s"] for row in rows)
    assert all(row["decode_profile"] for row in rows)


def test_perplexity_and_kl_divergence(run, tiny, tmp_path):
    folder, oracle, tokenizer = tiny("llama")
    other = tiny("qwen2")
    text = "One line of the text.\nAnd another, a little longer.\n"
    (tmp_path / "text").write_text("\ufeff" + text.replace("\n", "\r\n"))
    arguments = "--reference", other.folder, "--reference-dtype", "float32", "--window", 128, "--json", *EXACT
    [result] = json_lines(run("perplexity", folder, tmp_path / "text", *arguments))
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    output = oracle(ids, labels=ids)
    assert result["tokens"] == ids.shape[1] - 1
    gates.assert_float32(result["perplexity"], math.exp(output.loss))
    gates.assert_float32(
        result["mean_kl"], gates.mean_kl(output.logits[0, :-1], other.model(ids).logits[0, :-1])
    )


def test_embed_takes_arguments_or_lines_and_writes_json_or_npy(run, tiny, tmp_path):
    folder, oracle, tokenizer = tiny("bert")
    expected = torch.cat([oracle(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in TEXTS])
    rows = json_lines(run("embed", folder, *TEXTS, *EXACT))
    assert [(row["index"], row["text"]) for row in rows] == list(enumerate(TEXTS))
    gates.assert_float32([row["embedding"] for row in rows], expected)
    run(
        "embed",
        folder,
        "-",
        "-o",
        tmp_path / "out.npy",
        *EXACT,
        input="\ufeff" + " \r\n \r\n".join(TEXTS * 500),
    )
    gates.assert_float32(np.load(tmp_path / "out.npy"), expected.repeat(500, 1))


def test_results_keep_their_lines_numbers(run, tiny, tmp_path):
    words, lines = ("embed", tiny("bert").folder, "-", *EXACT), "a\n\n \nb\r\nc\n\n"
    assert [(row["index"], row["line"]) for row in json_lines(run(*words, input=lines))] == [
        (0, 1),
        (1, 4),
        (2, 5),
    ]
    assert "2 blank lines" in run(*words, "-o", tmp_path / "out.npy", input=lines).stderr
    assert "blank" not in run(*words, "-o", tmp_path / "out.npy", input="a\nb\n\n").stderr


def test_an_output_replaces_neither_the_model_nor_standard_input(command, run, tiny, tmp_path, refusal):
    folder = shutil.copytree(tiny("bert").folder, tmp_path / "model")
    run("export", folder, tmp_path / "m.gguf")
    (tmp_path / "in.txt").write_text("a\n")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    assert "would replace" in refusal("embed", tmp_path / "m.gguf", "a", "--output", tmp_path / "m.gguf")
    for file in folder.iterdir():
        assert "would replace" in refusal("embed", folder, "a", "--output", file)
    with open(tmp_path / "in.txt") as lines:
        words = [command, "embed", folder, "-", "--output", lines.name]
        assert (
            "would replace the input"
            in subprocess.run(words, stdin=lines, capture_output=True, text=True).stderr
        )
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == before
    for output in 2 * [folder / "vectors.npy", tmp_path / "vectors.json"]:
        run("embed", folder, "a", "--output", output, *EXACT)


def test_classify(run, tiny, tmp_path):
    folder, oracle, tokenizer = tiny("bert", "SequenceClassification")
    (tmp_path / "in").write_text("\n".join(TEXTS))
    run("classify", folder, "--file", tmp_path / "in", "--output", tmp_path / "out", *EXACT)
    rows = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    expected = oracle(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.softmax(1)
    gates.assert_float32([list(row["scores"].values()) for row in rows], expected)
    assert [row["label"] for row in rows] == [f"LABEL_{best}" for best in expected.argmax(1)]


def test_rerank(run, tiny):
    folder, oracle, tokenizer = tiny("bert", "SequenceClassification", num_labels=1)
    pairs = tokenizer(["why"] * len(TEXTS), TEXTS, padding=True, return_tensors="pt")
    expected = oracle(**pairs).logits[:, 0].sigmoid()
    gates.assert_float32(
        [row["score"] for row in json_lines(run("rerank", folder, "why", *TEXTS, *EXACT))], expected
    )
    best = json_lines(run("rerank", folder, "why", *TEXTS, "--top", 2, *EXACT))
    assert [row["index"] for row in best] == expected.argsort(descending=True)[:2].tolist()


def test_a_bad_line_is_named_and_leaves_no_output(tiny, tmp_path, refusal):
    (tmp_path / "in").write_bytes(b"fine\n" * 3000 + "café".encode("latin-1"))
    arguments = "embed", tiny("bert").folder, "--file", tmp_path / "in", *EXACT, "--output"
    assert "line 3001" in refusal(*arguments, tmp_path / "out.npy")
    assert "would replace" in refusal(*arguments, tmp_path / "in")
    os.mkfifo(tmp_path / "pipe")
    assert "regular file" in refusal(*arguments, tmp_path / "pipe")
    assert {file.name for file in tmp_path.iterdir()} == {"in", "pipe"}


@pytest.mark.slow
def test_a_million_lines_take_no_more_memory_than_ten_thousand(command, tiny, tmp_path):
    def peak_kib(lines):
        (tmp_path / "in").write_text("".join(f"{line}\n" for line in range(lines)))
        arguments = ["embed", tiny("bert").folder, "-f", tmp_path / "in", "-o", tmp_path / "out.npy", *EXACT]
        report = subprocess.check_output([sys.executable, "-S", "-c", PEAK, command, *arguments])
        assert np.load(tmp_path / "out.npy", mmap_mode="r").shape == (lines, 54)
        return int(report)

    assert peak_kib(1_000_000) < 1.25 * peak_kib(10_000)


def test_sharded_weights(run, tiny, tmp_path, refusal):
    folder, oracle, tokenizer = tiny("llama")
    oracle.save_pretrained(tmp_path, max_shard_size="100KB")
    tokenizer.save_pretrained(tmp_path)
    assert run("generate", tmp_path, "Hi", *GREEDY).stdout == run("generate", folder, "Hi", *GREEDY).stdout
    shard = max(tmp_path.glob("*.safetensors"))
    shard.unlink()
    assert shard.name in refusal("generate", tmp_path, "Hi", *GREEDY)


def test_export_replaces_another_model_only_when_told_to(run, tiny, tmp_path, refusal):
    first, second = tiny("llama").folder, tiny("qwen2").folder
    run("export", first, tmp_path)
    assert "overwrite" in refusal("export", second, tmp_path)
    run("export", second, tmp_path, "--overwrite")
    assert json_lines(run("inspect", tmp_path, "--json"))[0]["model_type"] == "qwen2"
    with pytest.raises(ValueError, match="overwrite"):
        export_to_grilly(first, tmp_path)
    export_to_grilly(first, tmp_path, overwrite=True)
    assert json_lines(run("inspect", tmp_path, "--json"))[0]["model_type"] == "llama"


def test_a_failed_export_leaves_the_folder_as_it_was(command, run, tiny, tmp_path, refusal):
    (tmp_path / "notes.bin").write_text("mine")
    run("export", tiny("qwen2").folder, tmp_path, "--dtype", "bfloat16")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for output in tmp_path, tmp_path / "model.gguf":
        result = limited(
            command, "export", tiny("qwen2").folder, output, limit=resource.RLIMIT_FSIZE, to=50_000
        )
        assert result.returncode == 1
        assert "cannot write" in result.stderr
    assert "its own weights" in refusal("export", tmp_path, tmp_path, "--dtype", "float16")
    assert ".gguf" in refusal("export", tiny("llama").folder, tmp_path, "--quantize", "q8_0")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    assert before[tmp_path / "notes.bin"] == b"mine"


@pytest.mark.parametrize(
    ("options", "causes"),
    [
        (["--device", "tpu"], ["tpu"]),
        (["--device", "vulkan:99"], ["vulkan:99"]),
        (["--device", "cuda:99"], ["cuda:99"]),
        (["--tier", "warp", "--device", "cpu"], ["warp"]),
        (["--dtype", "int3"], ["int3"]),
        (["--quantize", "q1"], ["q1"]),
        (["--temperature", "-1"], ["temperature"]),
        (["--top-k", "many"], ["--top-k"]),
        (["--colour"], ["--colour"]),
        (["--context", "16"], ["400", "16"]),
        ([], ["400", "256"]),
    ],
)
def test_a_bad_request_is_named(tiny, refusal, options, causes):
    line = refusal("generate", tiny("llama").folder, "x" * 400, *options, env={"ALLOW_CPU_VULKAN": 0})
    assert all(cause in line for cause in causes), line


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("config.json", lambda data: data.replace(b'"llama"', b'"mam\\nba"'), "'mam ba' is not supported"),
        ("config.json", lambda data: data[:-5], "not valid JSON"),
        ("model.safetensors", lambda data: data[:-5], "cut short"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("tokenizer.json", lambda data: data[:-5], "JSON"),
    ],
)
def test_a_damaged_file_is_named(tiny, tmp_path, refusal, file, damage, cause):
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "model")
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    line = refusal("generate", folder, "Hi", *EXACT)
    assert file in line
    assert cause in line


def test_a_prompt_that_is_not_utf8(tiny, refusal):
    assert "UTF-8" in refusal("chat", tiny("llama").folder, os.fsdecode(b"caf\xe9"))


def test_too_little_memory(command, tiny, tmp_path):
    """The weights, 1 GB of a sparse file, can be mapped under the limit but not loaded as well."""
    rows = 2**22
    folder = edited(tiny("llama").folder, tmp_path, {"vocab_size": rows, "tie_word_embeddings": True})
    data = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header, used = json.loads(data[8:start]), len(data) - start
    del header["lm_head.weight"]
    header["model.embed_tokens.weight"] |= {"shape": [rows, 60], "data_offsets": [used, used + rows * 240]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data[start:])
    os.truncate(folder / "model.safetensors", 8 + len(text) + used + rows * 240)
    result = limited(command, "generate", folder, "Hi", *EXACT, limit=resource.RLIMIT_AS, to=1600 << 20)
    assert result.returncode == 1
    assert "memory" in result.stderr.splitlines()[-1]
