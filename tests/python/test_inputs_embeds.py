"""Embeddings in place of token ids, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import decoder_models
import gates
import recurrent_models
from optimum import grilly
from oracle import assert_equal_outputs, assert_same_generation, load
from tiny_models import random_ids

saved, recurrent = decoder_models.saved, recurrent_models.saved
UNTIED = {"tie_word_embeddings": False}


def random_rows(oracle, *shape, seed=0):
    width = oracle.get_input_embeddings().weight.shape[1]
    return torch.randn(*shape, width, generator=torch.Generator().manual_seed(seed))


def assert_same_table(model, oracle):
    ours, theirs = model.get_input_embeddings(), oracle.get_input_embeddings()
    gates.assert_float32(ours(random_ids(2, 5)), theirs(random_ids(2, 5)))
    gates.assert_float32(ours.weight, theirs.weight)


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("gpt2", "CausalLM"),
        ("llama", "SequenceClassification"),
        *((family, "") for family in ("llama", "bert", "roberta", "electra", "modernbert", "t5")),
    ],
)
@pytest.mark.slow_on_vulkan(["gpt2"])
def test_forward(tiny, device, family, head):
    folder, oracle, _ = tiny(family, head)
    model, inputs = load(folder, oracle, device=device), {"inputs_embeds": random_rows(oracle, 1, 37)}
    if family == "bert":
        inputs["token_type_ids"] = random_ids(1, 37) % 2
    if family == "t5":
        inputs["decoder_inputs_embeds"] = random_rows(oracle, 1, 5, seed=1)
    assert_equal_outputs(model, oracle, **inputs, output_hidden_states=not head)
    assert_same_table(model, oracle)


@pytest.mark.parametrize("case", ["gemma3", "granite3", "muse-glimmer"])
def test_families_that_scale_or_norm_their_embeddings(saved, case):
    folder, oracle = saved(case)
    model, rows = (
        grilly.AutoModelForCausalLM.from_pretrained(folder, device="cpu"),
        random_rows(oracle, 2, 21),
    )
    assert_same_table(model, oracle)
    gates.assert_float32(model(inputs_embeds=rows).logits, oracle(inputs_embeds=rows).logits)


@pytest.mark.parametrize("case", ["qwen3.5-2", "lfm2"])
def test_recurrent_layers(recurrent, case):
    folder, oracle = recurrent(case)
    model = grilly.AutoModelForCausalLM.from_pretrained(folder, device="cpu")
    for seed in 0, 1:
        assert_same_generation(model, oracle, None, inputs_embeds=random_rows(oracle, 1, 21, seed=seed))


def test_layers_that_look_up_ids_refuse_them(saved):
    folder, oracle = saved("gemma4-small")
    with pytest.raises(NotImplementedError, match="takes no embeddings"):
        grilly.AutoModelForCausalLM.from_pretrained(folder, device="cpu")(
            inputs_embeds=random_rows(oracle, 1, 3)
        )


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"max_new_tokens": None, "max_length": 50}],
    ids=str,
)
def test_generate_from_a_padded_batch(tiny, family, options):
    folder, oracle, _ = tiny(family, **UNTIED)
    mask = torch.tensor([[1] * 40, [0] * 33 + [1] * 7]).flip([1] if family == "t5" else [])
    inputs = {"inputs_embeds": random_rows(oracle, 2, 40), "attention_mask": mask}
    assert_same_generation(load(folder, oracle, device="cpu"), oracle, None, **inputs, **options)


@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")
@pytest.mark.parametrize("ids", [None, random_ids(2, 9)], ids=["alone", "with ids"])
def test_only_ids_beside_them_are_returned_and_penalised(tiny, ids):
    folder, oracle, _ = tiny("llama", **UNTIED)
    options = {"inputs_embeds": random_rows(oracle, 2, 9), "repetition_penalty": 0.02}
    assert_same_generation(load(folder, oracle, device="cpu"), oracle, ids, **options)


def test_the_cache_tells_them_apart(tiny):
    folder, oracle, _ = tiny("llama", **UNTIED)
    model, rows = load(folder, oracle, device="cpu"), random_rows(oracle, 1, 70)
    other = torch.cat([rows[:, :1] + 1, rows[:, 1:]], 1)
    assert_same_generation(model, oracle, torch.zeros(1, 70, dtype=torch.long))  # as their placeholders are
    for given, cached in (rows, 0), (other, 0), (rows, 69):
        assert_same_generation(model, oracle, None, inputs_embeds=given)
        assert model.info()["metrics"]["cached_tokens"] == cached


def test_ids_and_embeddings_take_turns_over_one_past(tiny):
    folder, oracle, _ = tiny("gpt2")
    model, ids = load(folder, oracle, device="cpu"), random_ids(2, 44)
    past, logits = None, []
    for turn, part in enumerate(ids.split([3, 37, 1, 2, 1], dim=1)):
        inputs = {"inputs_embeds": model.get_input_embeddings()(part)} if turn % 2 else {"input_ids": part}
        output = model(**inputs, past_key_values=past)
        past = output.past_key_values
        logits.append(output.logits)
    gates.assert_float32(torch.cat(logits, 1), oracle(ids).logits)


def test_they_share_steps_with_tokens_across_chunks_and_devices(tiny):
    folder, oracle, _ = tiny("llama", max_position_embeddings=1024, **UNTIED)
    model = load(folder, oracle, device="cpu,cpu")
    calls = [{"input_ids": random_ids(3, 5)}, {"inputs_embeds": random_rows(oracle, 2, 600)}] * 2
    with ThreadPoolExecutor(len(calls)) as pool:
        results = pool.map(lambda it: model.generate(**it, max_new_tokens=40), calls)
        for inputs, ours in zip(calls, results, strict=True):
            assert ours.tolist() == oracle.generate(**inputs, max_new_tokens=40).tolist()
