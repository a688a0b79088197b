"""Images as plancha.h takes them. The library decodes files, so only a PIL image needs Pillow."""

import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ._native import Image


def _is_pillow(value: Any) -> bool:
    return hasattr(value, "getexif")


def is_image(value: Any) -> bool:
    """Among texts, where a str is never a path."""
    return isinstance(value, bytes | os.PathLike) or _is_pillow(value) or getattr(value, "ndim", 0) == 3


def _from_pillow(image: Any) -> Any:
    from PIL import ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode != "I;16" and not image.has_transparency_data:
        return np.asarray(image.convert("RGB"))
    file = io.BytesIO()
    (image if image.mode == "I;16" else image.convert("RGBA")).save(file, "PNG", compress_level=0)
    return file.getvalue()


def table(images: Iterable[Any]) -> tuple[Any, int]:
    """Of paths, files' bytes, PIL images, or uint8 arrays [height, width, 3]."""
    arrays = []
    for image in images:
        value = _from_pillow(image) if _is_pillow(image) else image
        if isinstance(value, str | os.PathLike):
            value = Path(value).read_bytes()
        if isinstance(value, bytes):
            arrays.append(np.frombuffer(value, np.uint8))
        elif isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] == (3,):
            arrays.append(np.ascontiguousarray(value))
        else:
            raise TypeError("an image must be a path, bytes, a PIL image or a uint8 array [height, width, 3]")
    described = (Image * len(arrays))()
    for entry, array in zip(described, arrays, strict=True):
        entry.bytes, entry.size = array.ctypes.data, array.size
        if array.ndim == 3:
            entry.height, entry.width = np.size(array, 0), np.size(array, 1)
    described.owners = arrays  # type: ignore[attr-defined]
    return described, len(arrays)


def taken_from(messages: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """The messages, less the images in their parts of the type "image", and those images. URLs stay."""
    images = []

    def emptied(part: Any) -> Any:
        for key in ("image", "path") if isinstance(part, Mapping) and part.get("type") == "image" else ():
            value = part.get(key)
            is_url = isinstance(value, str) and value.startswith(("data:", "http:", "https:", "file:"))
            if value is not None and not is_url:
                images.append(value)
                return {**part, key: None}
        return part

    def without_images(message: Any) -> Any:
        content = message.get("content") if isinstance(message, Mapping) else None
        return (
            {**message, "content": [*map(emptied, content)]} if isinstance(content, list | tuple) else message
        )

    return [*map(without_images, messages)], images
