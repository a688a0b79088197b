"""Seeded images for tests."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image


def photo(width, height, seed=0):
    """Smooth shapes, with a grain that shows a wrong filter."""
    generator = np.random.default_rng([width, height, seed])
    shapes = Image.fromarray(generator.integers(256, size=(5, 7, 3), dtype=np.uint8)).resize((width, height))
    grain = generator.integers(-30, 31, (height, width, 3))
    return Image.fromarray((np.asarray(shapes) + grain).clip(0, 255).astype(np.uint8))


def board(width, height):
    """Of one-pixel squares."""
    return Image.fromarray((np.indices((height, width)).sum(0) % 2 * 255).astype(np.uint8)).convert("RGB")


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def as_base64(file):
    return base64.b64encode(file).decode()


def data_url(file):
    return "data:image/png;base64," + as_base64(file)


def png_that_claims(width, height):
    """A few dozen bytes, with almost no pixels behind the header."""
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(bytes(1000)), b"IEND"
    framed = (struct.pack(">I", len(it) - 4) + it + struct.pack(">I", zlib.crc32(it)) for it in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiled_chat_model(folder):
    """Saves a tiny SmolVLM, and returns it with its processor. Its template takes content only as parts."""
    import transformers

    from tiny_models import byte_tokenizer, randomise

    template = (
        "<s>{% for message in messages %}{{ message.role }}"
        "{{ ':' if message.content[0].type == 'image' else ': ' }}"
        "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
        "</s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<global-img>", *(f"<row_{y}_col_{x}>" for y in "12" for x in "12")], True)
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    shape = {"hidden_size": 48, "intermediate_size": 77, "num_attention_heads": 3, "num_hidden_layers": 2}
    text = shape | {"model_type": "llama", "vocab_size": len(tokenizer), "max_position_embeddings": 1024}
    config = transformers.Idefics3Config(
        text_config=text | {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2},
        vision_config=shape | {"image_size": 32, "patch_size": 8},
        image_token_id=processor.image_token_id,
        pad_token_id=1,
    )
    model = randomise(transformers.Idefics3ForConditionalGeneration(config))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor
