"""Text in, through a transformers tokenizer and a model's public calls."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def grilly_text_generation_pipeline(
    model: Any,
    tokenizer: Any,
    prompt: str,
    max_new_tokens: int = 50,
    temperature: float = 1.0,
    top_k: int = 50,
) -> str:
    """The prompt and its continuation, without special tokens."""
    ids = tokenizer(prompt, return_tensors="np")["input_ids"]
    sequences = model.generate(ids, max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k)
    return str(tokenizer.decode(sequences[0], skip_special_tokens=True))


def grilly_feature_extraction_pipeline(
    model: Any, tokenizer: Any, text: str, pooling: str = "mean"
) -> NDArray[np.float32]:
    """An unnormalised (1, hidden_size) array; `pooling` is "mean", "cls" or "last"."""
    rows = {"mean": slice(None), "cls": slice(1), "last": slice(-1, None)}.get(pooling)
    if rows is None:
        raise ValueError(f'pooling must be "mean", "cls" or "last", not {pooling!r}')
    inputs = tokenizer(text, return_tensors="np")
    ids = inputs["input_ids"]
    mask = np.asarray(inputs.get("attention_mask", np.ones_like(ids)))
    states = model.forward(ids, mask)["last_hidden_state"]
    return np.stack([tokens[kept == 1][rows].mean(0) for tokens, kept in zip(states, mask, strict=True)])
