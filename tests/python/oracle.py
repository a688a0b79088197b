"""Helpers for running one model through optimum.grilly and through transformers."""

import copy
import json
import shutil

import torch
from safetensors.torch import load_file, save_file

import gates
from optimum import grilly
from tiny_models import WITH_TOKEN_TYPES, random_ids


def load(folder, oracle, **options):
    """Our equal of a transformers model."""
    name = (
        type(oracle)
        .__name__.replace("LMHeadModel", "ForCausalLM")
        .replace("ConditionalGeneration", "Seq2SeqLM")
    )
    head = name.partition("For")[2] or "FeatureExtraction"
    return getattr(grilly, f"GrillyModelFor{head}").from_pretrained(folder, **options)


def cast(model, dtype):
    """A copy as from_pretrained(dtype=...) gives it: buffers such as RoPE's frequencies stay float32."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def sample_inputs(oracle, length=37):
    inputs = {"input_ids": random_ids(2, length)}
    if oracle.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = random_ids(2, length - 4, seed=1)
    if oracle.config.model_type in (*WITH_TOKEN_TYPES, "distilbert"):
        inputs["token_type_ids"] = random_ids(2, length, seed=2) % 2
    return inputs


def assert_equal_outputs(model, oracle, **inputs):
    ours, theirs = model(**inputs), oracle(**inputs)
    for name, expected in theirs.items():
        if isinstance(expected, tuple):
            for layer in zip(ours[name], expected, strict=True):
                gates.assert_float32(*layer)
        elif name not in ("cache", "past_key_values"):
            gates.assert_float32(ours[name], expected)


def edited(source, tmp_path, config=None, remove=(), weights=None):
    """A copy of a model's folder with other keys in its config, or with its weights changed by a function."""
    folder = shutil.copytree(source, tmp_path / "edited")
    settings = json.loads((folder / "config.json").read_text())
    settings = {key: value for key, value in settings.items() if key not in remove} | (config or {})
    (folder / "config.json").write_text(json.dumps(settings))
    if weights:
        save_file(weights(load_file(source / "model.safetensors")), folder / "model.safetensors")
    return folder


def assert_same_generation(model, oracle, input_ids, **options):
    options = {"max_new_tokens": 24, "return_dict_in_generate": True} | options
    ours = model.generate(input_ids, **options)
    theirs = oracle.generate(input_ids, output_scores=True, **options)
    assert ours.sequences.dtype == torch.int64
    if options.get("num_beams", 1) > 1:
        gates.assert_float32(ours.sequences_scores, theirs.sequences_scores)
        assert ours.sequences.tolist() == theirs.sequences.tolist()
        return
    start = theirs.sequences.shape[1] - len(theirs.scores)
    assert ours.sequences[:, :start].tolist() == theirs.sequences[:, :start].tolist()
    for row, scores in enumerate(torch.stack(theirs.scores, 1)):
        gates.assert_same_tokens(
            ours.sequences[row, start:].tolist(), theirs.sequences[row, start:].tolist(), scores
        )


def assert_greedy_tokens(tokens, oracle, **arguments):
    """`tokens` are the new ones of one sequence."""
    theirs = oracle.generate(**arguments, do_sample=False, output_scores=True, return_dict_in_generate=True)
    new = theirs.sequences[0, -len(theirs.scores) :].tolist()
    gates.assert_same_tokens(tokens, new, torch.cat(theirs.scores))
