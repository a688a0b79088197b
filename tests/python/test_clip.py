"""CLIP's and SigLIP's embeddings of images and texts against transformers, through every front."""

import copy
import functools
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import gates
import plancha
from pictures import data_url, encoded, photo, png_that_claims
from serving import serve
from tiny_models import randomise, wordpiece_tokenizer

TEXTS = ["a cat", "two dogs run in the deep snow of a long winter night", "x"]
IMAGES = [photo(42, 42), photo(90, 55), photo(31, 64)]
TOWER = {"hidden_size": 72, "intermediate_size": 101, "num_attention_heads": 3, "num_hidden_layers": 2}


def oracle(model, processor, tokenizer, images, texts):
    """SigLIP was trained on padded texts, with no mask."""
    pads = model.config.model_type == "siglip"
    length = model.config.text_config.max_position_embeddings
    ids = tokenizer(
        texts, padding="max_length" if pads else False, truncation=True, max_length=length
    ).input_ids
    pixels = processor(images, return_tensors="pt").pixel_values.to(model.dtype)
    with torch.no_grad():
        of_texts = [model.get_text_features(torch.tensor([row])).pooler_output for row in ids]
        return model.get_image_features(pixels).pooler_output, torch.cat(of_texts)


@pytest.fixture(scope="module")
def dual(tmp_path_factory):
    @functools.cache
    def make(family, end=3):
        text = TOWER | {"hidden_size": 60, "vocab_size": 150, "max_position_embeddings": 19}
        text |= {"bos_token_id": 0, "eos_token_id": end, "projection_size": 72}
        vision = TOWER | {"image_size": 42, "patch_size": 7}
        config = transformers.AutoConfig.for_model(
            family, text_config=text, vision_config=vision, projection_dim=33
        )
        model = transformers.AutoModel.from_config(config)
        scalars = [weight for weight in model.parameters() if weight.ndim == 0]
        for weight in scalars:
            weight.data = weight.data[None]
        randomise(model).vision_model.embeddings.patch_embedding.weight /= 7
        if family == "clip":
            processor = transformers.CLIPImageProcessorPil(size=45, crop_size=42)
        else:
            processor = transformers.SiglipImageProcessorPil(size={"height": 42, "width": 42})
        tokenizer = wordpiece_tokenizer(False)
        ending = type(tokenizer.backend_tokenizer.post_processor)
        tokenizer.backend_tokenizer.post_processor = ending(("[UNK]", 3), ("[CLS]", 0))
        folder = tmp_path_factory.mktemp(family)
        for part in model, processor, tokenizer:
            part.save_pretrained(folder)
        images, texts = oracle(model, processor, tokenizer, IMAGES, TEXTS)
        return SimpleNamespace(folder=folder, parts=(model, processor, tokenizer), images=images, texts=texts)

    return make


@pytest.mark.slow_on_vulkan
@pytest.mark.parametrize(("family", "end"), [("clip", 3), ("clip", 2), ("siglip", 3)])
def test_vectors_are_transformers(dual, device, family, end):
    tiny = dual(family, end)
    embedder = plancha.Embedder(tiny.folder, device=device, dtype="float32")
    assert embedder.get_embedding_dimension() == tiny.images.shape[1]
    gates.assert_float32(embedder.encode(IMAGES), tiny.images)
    gates.assert_float32(embedder.encode(TEXTS), tiny.texts)
    gates.assert_float32(embedder.encode(TEXTS[0]), tiny.texts[0])  # padded alone as in a batch

    narrow = oracle(copy.deepcopy(tiny.parts[0]).bfloat16(), *tiny.parts[1:], IMAGES, TEXTS)
    embedder = plancha.Embedder(tiny.folder, device=device)
    gates.assert_like_bfloat16(embedder.encode(IMAGES), tiny.images, narrow[0])
    gates.assert_like_bfloat16(embedder.encode(TEXTS), tiny.texts, narrow[1])


def test_python_takes_every_form_of_image_among_texts(dual, tiny, tmp_path):
    clip = dual("clip")
    embedder = plancha.Embedder(clip.folder, device="cpu", dtype="float32")
    IMAGES[1].save(path := tmp_path / "a.png")
    mixed = [path, TEXTS[0], encoded(IMAGES[2]), np.asarray(IMAGES[0]), TEXTS[2], IMAGES[1].convert("RGBA")]
    expected = [clip.images[1], clip.texts[0], clip.images[2], clip.images[0], clip.texts[2], clip.images[1]]
    gates.assert_float32(embedder.encode(mixed), torch.stack(expected))
    cut = embedder.encode(path, truncate_dim=8, normalize_embeddings=True)
    gates.assert_float32(cut, torch.nn.functional.normalize(clip.images[1, :8], dim=0))
    gates.assert_float32(embedder.encode(IMAGES * 100), clip.images.repeat(100, 1))

    with pytest.raises(ValueError, match="image 1: the image is 60000 by 60000"):
        embedder.encode([path, png_that_claims(60_000, 60_000)])
    with pytest.raises(ValueError, match="image 200: the PNG file cannot be read"):
        embedder.encode([path] * 200 + [encoded(IMAGES[0])[:999]])
    with pytest.raises(NotImplementedError, match="embeds only texts"):
        plancha.Embedder(tiny("bert").folder, device="cpu").encode(path)


def test_the_command_embeds_texts_and_then_images(dual, run, refusal, tmp_path):
    siglip, paths = dual("siglip"), [tmp_path / f"{index}.png" for index in range(2)]
    for image, path in zip(IMAGES, paths, strict=False):
        image.save(path)
    words = "embed", siglip.folder, "--device", "cpu", "--dtype", "float32"
    printed = run(*words, "--image", paths[0], TEXTS[0], "--image", paths[1]).stdout
    results = [*map(json.loads, printed.splitlines())]
    assert [it.get("image") for it in results] == [None, *map(str, paths)]
    gates.assert_float32(
        [it["embedding"] for it in results], torch.cat([siglip.texts[:1], siglip.images[:2]])
    )
    run(*words, "--image", paths[1], "--output", tmp_path / "all.npy")
    gates.assert_float32(np.load(tmp_path / "all.npy"), siglip.images[1:2])
    assert "config.json: the file is not JPEG" in refusal(*words, "--image", siglip.folder / "config.json")
    assert "would replace an image" in refusal(*words, "--image", paths[0], "--output", paths[0])


def test_the_server_takes_data_urls_among_texts(dual, command):
    siglip, urls = dual("siglip"), [data_url(encoded(image)) for image in IMAGES]
    inputs = [urls[0], TEXTS[0], {"image": urls[1]}, {"text": TEXTS[1]}]
    inputs.append({"type": "image_url", "image_url": {"url": urls[2]}})
    expected = [siglip.images[0], siglip.texts[0], siglip.images[1], siglip.texts[1], siglip.images[2]]
    with serve(command, siglip.folder, "--dtype", "float32", device="cpu") as server:
        answer = json.loads(server.request("/v1/embeddings", {"input": inputs}).text)
        gates.assert_float32([it["embedding"] for it in answer["data"]], torch.stack(expected))
        answer = json.loads(server.request("/embed", {"inputs": urls[0], "normalize": False}).text)
        gates.assert_float32(answer, siglip.images[:1])
        for fields, cause in [
            ({"input": [{"image": f"{server.url}/health"}]}, "nothing is fetched"),
            ({"input": [f"{server.url}/health"], "modality": "image"}, "must be a data URL"),
            ({"input": [data_url(b"no image")]}, "not JPEG, PNG or WebP"),
        ]:
            response = server.request("/v1/embeddings", fields)
            assert (response.status, cause in response.text) == (400, True), response.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"])
def test_published_models(run, name):
    folder = Path(run("pull", name).stdout.strip())
    texts = ["A photo of 2 Cats, asleep!", "a diagram", "l'été  à Paris - 1990"]
    images = [photo(640, 480), Image.open(Path(__file__).parents[2] / "docs/chat-page.png").convert("RGB")]
    classes = transformers.AutoModel, transformers.SiglipImageProcessorPil, transformers.AutoTokenizer
    expected = oracle(*(it.from_pretrained(folder) for it in classes), images, texts)
    for dtype, gate in ("float32", gates.assert_float32), ("auto", gates.assert_same_direction):
        gate(plancha.Embedder(name, device="cpu", dtype=dtype).encode(images + texts), torch.cat(expected))
