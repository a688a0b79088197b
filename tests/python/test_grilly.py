"""optimum.grilly around the models: configuration, export, weights and pipelines."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import gates
from optimum import grilly
from optimum.grilly import GrillyConfig, export_to_grilly
from optimum.grilly.utils import load_weights, save_weights
from oracle import assert_equal_outputs, load, sample_inputs
from tiny_models import SHAPES


def test_config_defaults():
    config = GrillyConfig()
    assert repr(config).startswith("GrillyConfig(model_type='llama', hidden_size=4096, ")
    assert (config.num_key_value_heads, config.effective_kv_heads) == (None, 32)
    assert GrillyConfig.from_hf_config({}).to_dict() == config.to_dict()
    assert set(config.to_dict()) == {
        "model_type",
        "backend",
        "optimum_grilly_version",
        "layer_map",
        "extra",
        "architecture",
    }


def test_config_round_trips(tmp_path):
    scaling = {"rope_type": "linear", "factor": 2.0}
    keys = {"hidden_size": 64, "num_hidden_layers": 2, "rms_norm_eps": 1e-6, "rope_scaling": scaling}
    config = GrillyConfig.from_hf_config(keys | {"id2label": {0: "no", 1: "yes"}})
    assert (config.norm_eps, config.extra["rope_scaling"], config.id2label[1]) == (1e-6, scaling, "yes")
    assert config.save(tmp_path / "new") == tmp_path / "new" / "grilly_config.json"
    assert GrillyConfig.load(tmp_path / "new") == GrillyConfig.from_dict(config.to_dict()) == config
    assert GrillyConfig.from_dict({"hidden_size": 8, "mine": 1}) == GrillyConfig(
        hidden_size=8, extra={"mine": 1}
    )


@pytest.mark.parametrize(
    ("family", "patterns"),
    [
        ("llama", ["model.embed_tokens.weight", "model.layers.0", "model.norm.weight", "lm_head.weight"]),
        ("bert", ["bert.embeddings", "bert.encoder.layer.0"]),
        ("xlm-roberta", ["roberta.embeddings", "roberta.encoder.layer.0"]),
        ("gpt2", ["wte.weight", "h.0", "ln_f"]),
        ("t5", ["shared.weight", "encoder.block.0", "encoder.final_layer_norm.weight", "lm_head.weight"]),
    ],
)
def test_layer_map(family, patterns):
    layers = GrillyConfig(family, hidden_size=8, num_hidden_layers=1, vocab_size=9).get_layer_map()
    assert [layer["hf_pattern"] for layer in layers] == patterns
    assert [layer["name"] for layer in layers] == ["embedding", "layer.0", "final_norm", "lm_head"][
        : len(layers)
    ]
    assert layers[0]["params"] == {"vocab_size": 9, "hidden_size": 8}


@pytest.mark.parametrize("family", SHAPES)
def test_from_arrays_then_saved_and_loaded_from_two_files(tiny, tmp_path, family):
    folder, oracle, _ = tiny(family)
    model_class = type(load(folder, oracle, device="cpu"))
    config = GrillyConfig.from_hf_config(oracle.config.to_dict())
    model = model_class(config, {name: w.numpy() for name, w in oracle.state_dict().items()}, device="cpu")
    assert model.config.hidden_size == oracle.config.hidden_size
    assert_equal_outputs(model, oracle, **sample_inputs(oracle))
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    assert_equal_outputs(load(tmp_path, oracle, device="cpu"), oracle, **sample_inputs(oracle))


def test_from_a_config_written_by_hand(tiny):
    oracle = tiny("llama").model
    config = GrillyConfig("llama", 60, 2, 6, 2, 77, 301, norm_eps=1e-6)
    model = grilly.GrillyModelForCausalLM(config, oracle.state_dict(), device="cpu")
    assert_equal_outputs(pickle.loads(pickle.dumps(model)), oracle, **sample_inputs(oracle))


def test_save_pretrained_over_its_own_source(tiny, tmp_path):
    source, oracle, _ = tiny("gpt2")
    folder = shutil.copytree(source, tmp_path / "model")
    model = load(folder, oracle, device="cpu")
    model.save_pretrained(folder)
    assert_equal_outputs(model, oracle, **sample_inputs(oracle))
    assert_equal_outputs(load(folder, oracle, device="cpu"), oracle, **sample_inputs(oracle))


@pytest.mark.parametrize(
    ("family", "head"), [("llama", "CausalLM"), ("bert", "SequenceClassification"), ("gpt2", "CausalLM")]
)
def test_a_folder_in_the_layout_of_the_optimum_grilly_package(tiny, tmp_path, family, head):
    """That package saves parameters and buffers alike as float32, beside both configs."""
    _, oracle, _ = tiny(family, head)
    tensors = dict(oracle.named_parameters()) | dict(oracle.named_buffers())
    arrays = {name: tensor.float().contiguous().numpy() for name, tensor in tensors.items()}
    save_file(
        arrays,
        tmp_path / "model.safetensors",
    )
    (tmp_path / "config.json").write_text(json.dumps(oracle.config.to_dict(), default=str))
    GrillyConfig.from_hf_config(oracle.config.to_dict()).save(tmp_path)
    assert_equal_outputs(load(tmp_path, oracle, device="cpu"), oracle, **sample_inputs(oracle))


def test_a_grilly_config_wins_over_a_stub_but_not_over_a_whole_config(tiny, tmp_path):
    source, oracle, _ = tiny("llama")
    folder = shutil.copytree(source, tmp_path / "model")
    keys = oracle.config.to_dict()
    GrillyConfig.from_hf_config(keys | {"rms_norm_eps": 0.5}).save(folder)
    assert_equal_outputs(load(folder, oracle, device="cpu"), oracle, **sample_inputs(oracle))
    GrillyConfig.from_hf_config(keys).save(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "hidden_size": 8, "mine": 1}))
    model = load(folder, oracle, device="cpu")
    assert model.config.mine == 1
    assert_equal_outputs(model, oracle, **sample_inputs(oracle))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_export(tiny, tmp_path, dtype):
    folder, oracle, tokenizer = tiny("llama", tie_word_embeddings=True)
    (tmp_path / "pytorch_notes.bin").write_text("mine")
    assert export_to_grilly(str(folder), output_dir=str(tmp_path), dtype=dtype) == tmp_path
    kept = ["model.safetensors", "grilly_config.json", "config.json", "generation_config.json"]
    assert all((tmp_path / name).exists() for name in [*kept, "pytorch_notes.bin"])
    weights = load_weights(tmp_path)
    assert set(weights) == set(oracle.state_dict()) - {"lm_head.weight"}
    for name, weight in weights.items():
        np.testing.assert_array_equal(weight, oracle.state_dict()[name].to(getattr(torch, dtype)).float())
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (exported.encode("Hi"), exported.chat_template) == (
        tokenizer.encode("Hi"),
        tokenizer.chat_template,
    )


@pytest.mark.parametrize("option", [{"task": "translation"}, {"dtype": "int8"}])
def test_export_refuses_before_it_writes(tiny, tmp_path, option):
    with pytest.raises(ValueError, match=next(iter(option.values()))):
        export_to_grilly(tiny("llama").folder, tmp_path / "out", **option)
    assert not (tmp_path / "out").exists()


def export_command(*arguments):
    """Runs optimum-grilly-export where torch cannot be imported."""
    code = "import sys; sys.modules['torch'] = None; from optimum.grilly.export import _cli_main; _cli_main()"
    environment = os.environ | {"PYTHONPATH": str(Path(grilly.__file__).parents[2])}
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], env=environment, capture_output=True, text=True
    )


def test_export_command_needs_no_torch(tiny, tmp_path):
    folder, oracle, _ = tiny("bert")
    done = export_command(
        "--model", folder, "--output", tmp_path, "--task", "feature-extraction", "--no-tokenizer"
    )
    assert done.returncode == 0, done.stderr
    assert not list(tmp_path.glob("tokenizer*"))
    assert_equal_outputs(load(tmp_path, oracle, device="cpu"), oracle, **sample_inputs(oracle))


def test_pytorch_model_bin_is_read_by_export_alone(tiny, tmp_path):
    source, oracle, _ = tiny("gpt2")
    folder = shutil.copytree(source, tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(oracle.state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(NotImplementedError, match="optimum-grilly-export"):
        load(folder, oracle, device="cpu")
    without_torch = export_command("--model", folder, "--output", tmp_path / "new")
    assert (without_torch.returncode, without_torch.stderr.count("\n")) == (1, 1)
    assert "plancha[export]" in without_torch.stderr

    exported = export_to_grilly(folder, tmp_path / "new")
    assert "lm_head.weight" not in load_weights(exported)
    assert_equal_outputs(load(exported, oracle, device="cpu"), oracle, **sample_inputs(oracle))
    torch.save({"not a weight": Path("x")}, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="more than weights"):
        export_to_grilly(folder, tmp_path / "other")


def test_weights_round_trip(tmp_path):
    weights = {"matrix": np.arange(6.0).reshape(2, 3).T, "counts": np.arange(3), "scalar": np.float32(2)}
    save_weights(weights, tmp_path / "new" / "a.safetensors")
    for loaded in load_file(tmp_path / "new" / "a.safetensors"), load_weights(tmp_path / "new"):
        assert set(loaded) == set(weights)
        for name, weight in weights.items():
            np.testing.assert_array_equal(loaded[name], np.asarray(weight, np.float32), strict=True)
    for absent in tmp_path, tmp_path / "absent":
        with pytest.raises(FileNotFoundError):
            load_weights(absent)


def test_text_generation_pipeline(tiny):
    folder, oracle, tokenizer = tiny("llama")
    text = grilly.grilly_text_generation_pipeline(
        load(folder, oracle, device="cpu"), tokenizer, "Hi", 9, top_k=1
    )
    greedy = oracle.generate(**tokenizer("Hi", return_tensors="pt"), max_new_tokens=9)
    assert text == tokenizer.decode(greedy[0], skip_special_tokens=True)


def test_feature_extraction_pipeline(tiny):
    folder, oracle, tokenizer = tiny("bert")
    model, states = (
        load(folder, oracle, device="cpu"),
        oracle(**tokenizer("Hi there", return_tensors="pt"))[0],
    )
    for pooling, expected in {"mean": states.mean(1), "cls": states[:, 0], "last": states[:, -1]}.items():
        gates.assert_float32(
            grilly.grilly_feature_extraction_pipeline(model, tokenizer, "Hi there", pooling), expected
        )
    with pytest.raises(ValueError, match="median"):
        grilly.grilly_feature_extraction_pipeline(model, tokenizer, "Hi", "median")


def test_the_cache_has_both_its_names(tiny):
    folder, oracle, _ = tiny("llama")
    model = load(folder, oracle, device="cpu")
    first = model([[5, 6]])
    assert first.cache is first["cache"] is first.past_key_values
    gates.assert_float32(model([[7]], cache=first.cache).logits[0, 0], model([[5, 6, 7]]).logits[0, 2])
