"""Images in chat: every family's tower, and its decoder's positions and masks, against transformers."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

import gates
import plancha
import vision_models
from oracle import assert_greedy_tokens, cast, edited
from vision_models import CASES, noise

saved = vision_models.saved
NEW_TOKENS = 5


def usually(*names):
    return [pytest.param(name, marks=() if name in names else pytest.mark.slow) for name in CASES]


def turn(*parts, role="user"):
    content = [
        {"type": "text", "text": it} if isinstance(it, str) else {"type": "image", "image": it}
        for it in parts
    ]
    return {"role": role, "content": content}


def conversation(sizes, before="Compare"):
    """Two images in a message, and the first again in a later turn."""
    first, second = (noise(*size, seed) for seed, size in enumerate(sizes))
    return [turn(before, first, "and", second, "please"), turn("No.", role="assistant"), turn(first, "Why?")]


def ask(llm, messages):
    return llm.chat(messages, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_ids=[], logprobs=20)


def oracle_scores(name, model, messages, reply):
    """The log-probabilities of the reply's alternatives, when transformers is made to give its tokens."""
    inputs = vision_models.inputs_of(name, model, messages)
    length = inputs["input_ids"].shape[1]
    assert reply.prompt_tokens == length
    # With the usual cache its masks are Gemma 3's. With this one they are Gemma 4's, as it documents.
    if name == "gemma4-unified":
        inputs |= {"cache_implementation": "static", "disable_compile": True}
    logits = model.generate(
        **inputs,
        max_new_tokens=len(reply.tokens),
        do_sample=False,
        eos_token_id=[vision_models.VOCABULARY],
        pad_token_id=1,
        prefix_allowed_tokens_fn=lambda _, ids: [reply.tokens[len(ids) - length]],
        output_logits=True,
        return_dict_in_generate=True,
    ).logits
    tokens = torch.tensor([[it["token"] for it in step["alternatives"]] for step in reply.logprobs])
    return torch.cat(logits).float().log_softmax(-1).gather(1, tokens)


def scores_of(reply):
    return [[it["log_probability"] for it in step["alternatives"]] for step in reply.logprobs]


def assert_same_reply(llm, name, model, messages):
    reply = ask(llm, messages)
    gates.assert_float32(scores_of(reply), oracle_scores(name, model, messages, reply))
    return reply


@pytest.mark.slow_on_vulkan
@pytest.mark.parametrize("name", CASES)
def test_several_images_across_turns_in_float32(saved, device, name):
    folder, model = saved(name)
    with plancha.LLM(folder, device=device, dtype="float32") as llm:
        assert_same_reply(llm, name, model, conversation(CASES[name].sizes))
        assert llm.info()["metrics"]["encoded_images"] == 2


@pytest.mark.slow_on_vulkan
@pytest.mark.parametrize("name", usually("qwen3.5", "gemma4-small", "smolvlm"))
def test_auto_precision_is_like_bfloat16(saved, device, name):
    folder, model = saved(name)
    messages = conversation(CASES[name].sizes)
    with plancha.LLM(folder, device=device) as llm:
        reply = ask(llm, messages)
    theirs = [oracle_scores(name, it, messages, reply) for it in (model, cast(model, torch.bfloat16))]
    gates.assert_like_bfloat16(scores_of(reply), *theirs)


@pytest.mark.slow_on_vulkan
@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3", "gemma4-moe"])
def test_an_image_across_the_end_of_a_step_and_with_speculation(saved, device, name):
    """The CPU's steps have 512 rows. Gemma's window of 9 is shorter than an image."""
    folder, model = saved(name)
    with plancha.LLM(folder, device=device, dtype="float32", draft=str(folder)) as llm:
        assert_same_reply(llm, name, model, conversation(CASES[name].sizes, before="x" * 497))
        assert llm.info()["metrics"]["drafted_tokens"] > 0


@pytest.mark.slow_on_vulkan
@pytest.mark.parametrize("name", ["qwen3.5", "gemma3"])
def test_an_image_is_known_by_all_its_pixels(saved, device, name):
    folder, model = saved(name)
    first = noise(*CASES[name].sizes[0])
    second = first.copy()
    second.paste((0, 0, 0), (0, first.height - 1, first.width, first.height))
    with plancha.LLM(folder, device=device, dtype="float32") as llm:
        a, b, again, other = (
            assert_same_reply(llm, name, model, [turn("x" * 30, image, question + "?" * 9)])
            for image, question in [(first, "What"), (second, "What"), (first, "What"), (first, "Is it")]
        )
        assert llm.info()["metrics"]["encoded_images"] == 2
    assert b.cached_tokens < 40
    assert again.cached_tokens == a.prompt_tokens - 1
    assert other.cached_tokens >= 50


@pytest.mark.slow
def test_smolvlm_gives_transformers_tokens_for_pictures_of_several_shapes(device, tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    assert plancha.LLM(name, device="cpu").info()["images"]
    # At most 2 by 2 tiles, where its own settings would make 4 by 4.
    published = snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    for file in Path(published).glob("*.*"):
        (tmp_path / file.name).symlink_to(file)
    settings = json.loads((tmp_path / "preprocessor_config.json").read_text()) | {
        "size": {"longest_edge": 1024}
    }
    (tmp_path / "preprocessor_config.json").unlink()
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    llm = plancha.LLM(tmp_path, device=device, dtype="float32")
    for size, colour in [((1301, 450), "red"), ((210, 433), "green"), ((640, 480), "blue")]:
        image = Image.blend(Image.new("RGB", size, "white"), noise(*size[::-1]), 0.1)
        ImageDraw.Draw(image).circle((size[0] // 2, size[1] // 2), min(size) // 3, colour)
        messages = [turn(image, "What colour is the circle?")]
        reply = llm.chat(messages, max_new_tokens=10)
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[image], return_tensors="pt")
        assert reply.prompt_tokens == inputs["input_ids"].numel()
        assert_greedy_tokens(reply.tokens, model, **inputs, max_new_tokens=10)
        assert colour in reply.lower()


def test_a_tower_is_split_between_devices_as_its_model_is(saved):
    folder, model = saved("qwen3-vl")
    with plancha.LLM(folder, device="cpu,cpu", dtype="float32") as llm:
        assert_same_reply(llm, "qwen3-vl", model, conversation(CASES["qwen3-vl"].sizes))


def test_qwen2_5_vl_as_it_was_published(saved, tmp_path):
    """With no text_config, and transformers 4's keys for its positions."""
    folder, model = saved("qwen2.5-vl")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    text |= {"model_type": "qwen2_5_vl", "rope_theta": rope["rope_theta"]}
    text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    with plancha.LLM(edited(folder, tmp_path, text, ["text_config"]), device="cpu", dtype="float32") as llm:
        assert_same_reply(llm, "qwen2.5-vl", model, conversation(CASES["qwen2.5-vl"].sizes))


def test_a_tower_that_cannot_be_read_leaves_the_text_model(saved, tmp_path):
    folder, _ = saved("smolvlm")
    missing = "model.vision_model.post_layernorm.bias"
    damaged = edited(folder, tmp_path, weights=lambda all: {k: v for k, v in all.items() if k != missing})
    with plancha.LLM(damaged, device="cpu") as llm:
        assert ask(llm, [turn("Hello")]).tokens
        with pytest.raises(NotImplementedError, match=r"post_layernorm\.bias is missing"):
            ask(llm, [turn(noise(16, 16))])


def write_old_mmproj(path, model, width=60):
    """SmolVLM's, as the published files are: each MLP's two matrices have each other's names."""
    file, config = gguf.GGUFWriter(path, "clip"), model.config.vision_config
    file.add_string("clip.projector_type", "idefics3")
    sizes = {
        "projection_dim": width,
        "image_size": config.image_size,
        "preproc_image_size": 2 * config.image_size,
        "patch_size": config.patch_size,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "projector.scale_factor": model.config.scale_factor,
    }
    for key, size in sizes.items():
        file.add_uint32(f"clip.vision.{key}", size)
    file.add_float32("clip.vision.attention.layer_norm_epsilon", config.layer_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        if "vision_model" in name or "connector" in name:
            swapped = name.replace("fc1", "fc2") if "fc1" in name else name.replace("fc2", "fc1")
            file.add_tensor(names.get_name(swapped, (".weight", ".bias")), np.asarray(tensor))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def test_an_mmproj_file_is_found_beside_its_model_or_named(run, saved, tmp_path):
    folder, model = saved("smolvlm")
    path, messages = tmp_path / "smol-256m-F32.gguf", conversation(CASES["smolvlm"].sizes)
    run("export", folder, path, "--dtype", "float32")
    write_old_mmproj(tmp_path / "mmproj-smol-500m-f16.gguf", model)
    write_old_mmproj(tmp_path / "mmproj-wide.gguf", model, width=64)
    load = lambda **options: plancha.LLM(path, device="cpu", dtype="float32", **options)  # noqa: E731
    with pytest.raises(NotImplementedError, match="no mmproj file was found"):
        ask(load(), messages)
    with pytest.raises(ValueError, match="the tower of another model"):
        load(mmproj=str(tmp_path / "mmproj-wide.gguf"))
    with pytest.raises(ValueError, match="goes with a GGUF model"):
        plancha.LLM(folder, device="cpu", mmproj=str(tmp_path / "mmproj-wide.gguf"))
    assert_same_reply(load(mmproj=str(tmp_path / "mmproj-smol-500m-f16.gguf")), "smolvlm", model, messages)

    shutil.copy(tmp_path / "mmproj-smol-500m-f16.gguf", tmp_path / "mmproj-Smol-256M-f32.gguf")
    assert_same_reply(load(), "smolvlm", model, messages)
    with pytest.raises(NotImplementedError, match="for text alone"):
        ask(load(mmproj="none"), messages)
