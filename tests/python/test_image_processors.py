"""Decoding against Pillow, and each family's resizing, patches and tokens against its processor."""

import io
import json
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from PIL import Image, ImageOps

from conftest import BUILD
from pictures import board, encoded, photo, png_that_claims

# A processor that changes nothing.
AS_IT_IS = (
    {"model_type": "qwen3_vl", "vision_config": {"patch_size": 1, "spatial_merge_size": 1}},
    {"min_pixels": 1, "max_pixels": 1 << 26, "do_rescale": False, "do_normalize": False},
)


def process(folder, config, settings, files):
    """For each file, its `pixels` [views, 3, height, width] and `text`, or else an `error`."""
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    paths = [folder / str(index) for index in range(len(files))]
    for path, file in zip(paths, files, strict=True):
        path.write_bytes(file)
    lines = subprocess.check_output([BUILD / "bin" / "print_image", folder, *paths]).splitlines()
    results = [SimpleNamespace(**json.loads(line)) for line in lines]
    for path, result in zip(paths, results, strict=True):
        if hasattr(result, "shape"):
            result.pixels = joined(np.fromfile(f"{path}.patches", np.float32).reshape(result.shape))
    return results


def joined(patches):
    views, rows, columns, _, side, _ = patches.shape
    return patches.transpose(0, 3, 1, 4, 2, 5).reshape(views, 3, rows * side, columns * side)


def assert_decodes(folder, cases):
    results = process(folder, *AS_IT_IS, [file for file, _ in cases])
    for index, (result, (_, expected)) in enumerate(zip(results, cases, strict=True)):
        assert np.array_equal(result.pixels[0].transpose(1, 2, 0), expected), index


def as_pillow_shows(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    return file, np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))[..., :3]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_photos_are_upright_in_each_orientation(tmp_path, kind):
    files = []
    for orientation in range(10):
        exif = Image.Exif()
        exif.endian = "<>"[orientation % 2]
        exif[0x10F], exif[0x112] = "A camera", orientation
        files.append(encoded(photo(83, 37), kind, exif=exif.tobytes()))
    assert_decodes(tmp_path, [*map(as_pillow_shows, files)])


def test_every_kind_of_pixel_becomes_three_channels_over_white(tmp_path):
    image = photo(45, 31)
    clear = image.copy()
    clear.putalpha(photo(45, 31, 1).convert("L").point(lambda level: min(max(3 * level - 256, 0), 255)))
    inks = Image.merge("CMYK", [*image.split(), photo(45, 31, 2).convert("L")])
    files = [encoded(it, "JPEG") for it in (image.convert("L"), inks)]
    files += [encoded(image, "JPEG", progressive=True), encoded(image, "JPEG", subsampling=0)]
    files += [encoded(it) for it in (clear, clear.convert("LA"), *map(image.convert, "L1P"))]
    files += [encoded(image.quantize(9), transparency=3), encoded(image, transparency=image.getpixel((0, 0)))]
    files += [encoded(clear, "WEBP", lossless=True, exact=True), encoded(clear, "WEBP")]
    files += [encoded(image, kind, save_all=True, append_images=[board(45, 31)]) for kind in ("WEBP", "PNG")]
    deep = np.random.default_rng(0).integers(1 << 16, size=(9, 14), dtype=np.uint16)
    sixteen_bits = encoded(Image.fromarray(deep)), np.dstack([deep >> 8] * 3)  # Pillow clips these to white
    assert_decodes(tmp_path, [*map(as_pillow_shows, files), sixteen_bits])


def test_a_photo_that_threads_decode_has_no_seams(tmp_path):
    assert_decodes(tmp_path, [as_pillow_shows(encoded(photo(1501, 1403), "JPEG"))])


def test_damaged_and_oversized_files_are_refused_with_the_cause(tmp_path):
    whole = {kind: encoded(photo(200, 150), kind) for kind in ("JPEG", "PNG", "WEBP")}
    scans = encoded(photo(16, 16), "JPEG", progressive=True)
    cases = {
        b"": "is empty",
        encoded(photo(8, 8), "GIF"): "not JPEG, PNG or WebP",
        png_that_claims(60_000, 60_000): "60000 by 60000 pixels",
        png_that_claims(70_000, 1): "65500 on a side",
        png_that_claims(300, 300): "the PNG file cannot be read",
        encoded(photo(402, 2)): "200 times as long",
        whole["JPEG"][:3000]: "the JPEG file cannot be read",
        whole["JPEG"][:3000] + b"\xff\xd9": "the JPEG file cannot be read",
        scans[:-2]
        + scans[scans.rindex(b"\xff\xda") : -2] * 200
        + b"\xff\xd9": "the JPEG file cannot be read",
        whole["PNG"][:3000]: "cut short",
        whole["WEBP"][:3000]: "cut short",
        b"\x89PNG" + bytes(64 << 20): "at most 67108864",
    }
    for result, cause in zip(process(tmp_path, *AS_IT_IS, [*cases]), cases.values(), strict=True):
        assert cause in result.error


def test_files_with_random_damage_are_read_or_refused(tmp_path):
    exif, generator, files = Image.Exif(), np.random.default_rng(0), []
    exif[0x112] = 6
    for kind in ("JPEG", "PNG", "WEBP") * 100:
        file = np.frombuffer(encoded(photo(9, 17), kind, exif=exif), np.uint8).copy()
        file[generator.integers(len(file), size=2)] ^= np.uint8(1 << generator.integers(4))
        files.append(file.tobytes())
    assert {hasattr(result, "error") for result in process(tmp_path, *AS_IT_IS, files)} == {True, False}


def whole_views(made, _):
    return made["pixel_values"].reshape(-1, *made["pixel_values"].shape[-3:])


def qwen_views(made, side):
    _, rows, columns = made["image_grid_thw"][0]
    cells = made["pixel_values"].reshape(rows // 2, columns // 2, 2, 2, 3, 2, side, side)[:, :, :, :, :, 0]
    return joined(cells.transpose(0, 2, 1, 3, 4, 5, 6).reshape(1, rows, columns, 3, side, side))


def gemma4_views(made, side):
    columns, rows = made["image_position_ids"][0].max(0) + 1
    patches = made["pixel_values"][0, : rows * columns].reshape(1, rows, columns, side, side, 3)
    return joined(patches.transpose(0, 1, 2, 5, 3, 4))


def spelled_by(name, **state):
    """What a processor puts in a prompt for an image."""
    return lambda made, images: getattr(transformers, f"{name}Processor").replace_image_token(
        SimpleNamespace(image_processor=images, **state), made, 0
    )


def mistral_text(made, _):
    """PixtralProcessor needs torchvision."""
    rows, columns = (side // 14 for side in made["image_sizes"][0])
    return "[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]"


def vision(model_type, whole=None, **tower):
    return {"model_type": model_type, "vision_config": tower, **(whole or {})}


SQUARE = {"height": 42, "width": 42}
TILES = {"size": {"longest_edge": 100}, "max_image_size": {"longest_edge": 32}}
TILED = vision("idefics3", patch_size=8, image_size=32)
GEMMA3 = "\n\n<start_of_image>" + "<image_soft_token>" * 9 + "<end_of_image>\n\n"
GEMMA4 = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
IDEFICS = {"fake_image_token": "<fake_token_around_image>", "global_image_tag": "<global-img>"}
IDEFICS |= {"image_token": "<image>", "image_seq_len": 4}
QWEN = {"image_token": "<|image_pad|>"}

# The config; the image processor with its settings and arguments; its views; its text.
FAMILIES = {
    "qwen2.5-vl": (
        vision("qwen2_5_vl"),
        ("Qwen2VL", {"min_pixels": 3136, "max_pixels": 40_000}, {}),
        qwen_views,
        spelled_by("Qwen2_5_VL", **QWEN),
    ),
    "qwen3.5": (
        vision("qwen3_5"),
        ("Qwen2VL", {"size": {"shortest_edge": 4096, "longest_edge": 1 << 24}, "patch_size": 16}, {}),
        qwen_views,
        spelled_by("Qwen3VL", **QWEN),
    ),
    "gemma3": (
        vision("gemma3", {"mm_tokens_per_image": 9}, patch_size=7, image_size=42),
        ("Gemma3", {"size": SQUARE}, {}),
        whole_views,
        spelled_by("Gemma3", full_image_sequence=GEMMA3),
    ),
    "gemma4": (
        vision("gemma4", patch_size=4),
        ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}, {}),
        gemma4_views,
        spelled_by("Gemma4", **GEMMA4),
    ),
    "gemma4-unified": (
        vision("gemma4_unified", patch_size=4),
        ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}, {}),  # its own needs torchvision
        gemma4_views,
        spelled_by("Gemma4", **GEMMA4),
    ),
    "mistral3": (
        vision("mistral3", patch_size=7),
        ("Pixtral", {"size": {"longest_edge": 154}, "patch_size": 7}, {"patch_size": 14}),
        whole_views,
        mistral_text,
    ),
    "smolvlm": (
        TILED,
        ("Idefics3", TILES, {"return_row_col_info": True}),
        whole_views,
        spelled_by("Idefics3", **IDEFICS),
    ),
    "smolvlm-unsplit": (
        TILED,
        ("SmolVLM", TILES | {"do_image_splitting": False}, {"return_row_col_info": True}),
        whole_views,
        spelled_by("Idefics3", **IDEFICS),
    ),
    "clip": (
        vision("clip", patch_size=7, image_size=42),
        ("CLIP", {"size": 45, "crop_size": 42}, {}),
        whole_views,
        None,
    ),
    "siglip": (
        vision("siglip", patch_size=7, image_size=42),
        ("Siglip", {"size": SQUARE}, {}),
        whole_views,
        None,
    ),
}
SIZES = [(1, 1), (42, 42), (70, 14), (48, 80), (333, 500), (641, 213), (11, 1000), (700, 7)]


@pytest.mark.parametrize("family", FAMILIES)
def test_pixels_and_tokens_are_the_processors(tmp_path, family):
    config, (name, settings, arguments), views, spell = FAMILIES[family]
    oracle = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
    images = [board(301, 203), *(photo(*size) for size in SIZES)]
    files = [encoded(image, compress_level=0) for image in images]
    for stated in settings, json.loads(oracle.to_json_string()):
        for image, ours in zip(images, process(tmp_path, config, stated, files), strict=True):
            made = oracle([image], **arguments)
            arrays = {key: np.asarray(value) for key, value in made.items()}
            expected = views(arrays, oracle.to_dict().get("patch_size"))
            assert ours.pixels.shape == expected.shape, image.size
            error = float(np.abs(ours.pixels - expected).max())
            assert error < 1e-5, image.size  # a grey level is 4e-3 or more
            assert not spell or ours.text == spell(made, oracle), image.size


@pytest.mark.parametrize(
    "setting",
    [{"do_pan_and_scan": True}, {"resample": 0}, {"do_resize": False}, {"size": SQUARE | {"width": 7}}],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(tmp_path, setting):
    (result,) = process(tmp_path, FAMILIES["gemma3"][0], setting, [encoded(photo(8, 8))])
    assert f"{next(iter(setting))} is not supported" in result.error
