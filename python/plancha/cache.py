"""The models in the Hugging Face cache, which other programs share."""

from __future__ import annotations

from typing import Any

from . import _arguments, _native


def cached_models() -> list[dict[str, Any]]:
    """Those that Plancha can run, newest first: name, path, bytes, modified, model_type, task, parameters."""
    return list(_native.Result("cached_models").json())


def remove_model(model: str, *, dry_run: bool = False) -> dict[str, Any]:
    """Deletes one without asking, and returns its folder, the files that went and the bytes freed. With
    `dry_run` it only says what would go."""
    return dict(_native.Result("remove_model", _arguments.path(model), dry_run).json())
