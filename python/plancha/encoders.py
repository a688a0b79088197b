"""Models that read a text once. Texts are cut as the model's files say, packed and batched in the library."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _arguments, _native
from ._native import Floats
from .loading import Loaded, progress_bar


class _Encoder(Loaded):
    def _run(self, function: str, *arguments: Any, show_progress_bar: bool | None) -> _native.Result:
        listener = _native.Listener(progress_bar if show_progress_bar else None)
        return _native.Result(function, self._handle, *arguments, listener)


class Embedder(_Encoder):
    """Equals sentence-transformers' SentenceTransformer."""

    _kind = _native.EMBEDDER

    def encode(
        self,
        texts: str | Iterable[str],
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        *,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        truncate: bool = True,
        cache_salt: str | None = None,
    ) -> Floats:
        """A vector for one text, or a row a text. `batch_size` changes nothing: batching is automatic."""
        options = {
            "prompt_name": prompt_name,
            "prompt": prompt,
            "normalize": normalize_embeddings,
            "dimensions": truncate_dim,
            "truncate": truncate,
            "cache_salt": cache_salt,
        }
        batch = _arguments.texts([texts] if isinstance(texts, str) else texts)
        vectors = self._run(
            "embed", *batch, _arguments.to_json(options), show_progress_bar=show_progress_bar
        ).matrix()
        return vectors[0] if isinstance(texts, str) else vectors

    def encode_ids(
        self, sequences: Sequence[Sequence[int] | NDArray[np.integer[Any]]], show_progress_bar: bool = False
    ) -> Floats:
        """A row for each sequence of ids, taken as it is: nothing is added or cut."""
        batch = _arguments.sequences(sequences, "sequences")
        return self._run("embed_tokens", *batch, None, show_progress_bar=show_progress_bar).matrix()


class Reranker(_Encoder):
    """Equals sentence-transformers' CrossEncoder."""

    _kind = _native.RERANKER

    def predict(
        self,
        pairs: Sequence[str] | Sequence[Sequence[str]],
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool = True,
        cache_salt: str | None = None,
    ) -> Floats:
        """A score for a (query, text) pair or for each of a list; a row if there are several labels."""
        pairs = _arguments.listed(pairs, "pairs")
        single = len(pairs) > 0 and isinstance(pairs[0], str)
        batch: Sequence[Any] = [pairs] if single else pairs
        if any(isinstance(pair, str) or len(pair) != 2 for pair in batch):
            raise ValueError("each pair must be two texts")
        texts = _arguments.texts(text for pair in batch for text in _arguments.listed(pair, "a pair"))
        options = _arguments.to_json(
            {"prompt_name": prompt_name, "prompt": prompt, "truncate": truncate, "cache_salt": cache_salt}
        )
        scores = self._run("rerank_with", *texts, options, show_progress_bar=show_progress_bar).matrix()
        scores = scores[:, 0] if scores.shape[1] == 1 else scores
        return scores[0] if single else scores

    def rank(
        self,
        query: str,
        documents: Sequence[str],
        top_k: int | None = None,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> list[dict[str, Any]]:
        """Each document's `corpus_id` and `score`, best first."""
        if top_k is not None and top_k < 0:
            raise ValueError(f"top_k must be at least 0, not {top_k}")
        pairs = [(query, document) for document in _arguments.listed(documents, "documents")]
        scores = self.predict(pairs, prompt_name=prompt_name, prompt=prompt)
        if scores.ndim > 1:
            raise ValueError(f"ranking needs a model with one label, not {scores.shape[1]}")
        order = (-scores).argsort(kind="stable")[:top_k]
        return [{"corpus_id": int(index), "score": float(scores[index])} for index in order]


class Classifier(_Encoder):
    """Equals transformers' text-classification pipeline, or its token-classification one with "simple"
    aggregation."""

    _kind = _native.CLASSIFIER

    @property
    def labels(self) -> list[str]:
        return list(self.info()["labels"])

    def classify(self, texts: str | Iterable[str], show_progress_bar: bool = False) -> Any:
        """A probability for each label, for one text or in a row a text. A model that tags tokens gives a
        list of entities instead, each with `entity_group`, `score`, `word`, `start` and `end`."""
        batch = _arguments.texts([texts] if isinstance(texts, str) else texts)
        result = self._run("classify", *batch, show_progress_bar=show_progress_bar)
        rows = result.json().get("entities") or result.matrix()
        return rows[0] if isinstance(texts, str) else rows
