"""Qwen3.5's prediction layer against a PyTorch model of it. A wrong one would cost only speed."""

import json
import subprocess

import pytest
import torch

import gates
import recurrent_models
from conftest import BUILD
from oracle import edited
from recurrent_models import PREDICTING, Predictor, save, variant
from tiny_models import random_ids

saved = recurrent_models.saved


def assert_same_guesses(source, oracle, device="cpu", length=40, predictor=None):
    predictor, ids = predictor or Predictor(oracle), random_ids(1, length)
    program = [BUILD / "bin/print_prediction", source, device, *map(str, ids[0].tolist())]
    ours = json.loads(subprocess.check_output(program))
    head = oracle.lm_head.weight[: 1 << 16]

    hidden = oracle.get_decoder()(input_ids=ids[:, :-1]).last_hidden_state
    first = predictor(oracle, hidden, ids[:, 1:])
    gates.assert_float32(ours["first"], (first @ head.T).flatten())
    assert ours["guess"] == (first[0, -1] @ head.T).argmax()

    next_ids = torch.cat([ids[:, 1:], torch.tensor([[ours["guess"]]])], 1)
    second = predictor(oracle, torch.cat([hidden, first[:, -1:]], 1), next_ids)
    gates.assert_float32(ours["second"], second[0, -1] @ head.T)


@pytest.mark.parametrize("case", PREDICTING)
@pytest.mark.slow_on_vulkan
def test_its_logits_from_a_folder_and_from_an_export(run, saved, device, tmp_path, case):
    folder, oracle = saved(case)
    assert_same_guesses(folder, oracle, device)
    run("export", folder, tmp_path / "model.gguf")
    assert_same_guesses(tmp_path / "model.gguf", oracle, device)


def test_it_guesses_among_the_first_tokens_of_a_large_vocabulary(run, tmp_path):
    model = variant("qwen3.5-1", vocab_size=66000, hidden_size=12)
    predictor = Predictor(model)
    assert_same_guesses(save(model, tmp_path, predictor), model, length=3)
    count = sum(weight.numel() for weight in (*model.parameters(), *predictor.parameters()))
    assert json.loads(run("inspect", tmp_path, "--json").stdout)["parameters"] == count


def test_a_layer_that_lacks_a_tensor_is_refused(saved, tmp_path, refusal):
    def without_norm(weights):
        return {name: weight for name, weight in weights.items() if name != "mtp.norm.weight"}

    folder = edited(saved("qwen3.5-1")[0], tmp_path, weights=without_norm)
    assert "mtp.norm.weight is missing" in refusal("inspect", folder)
