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
    def _run(self, function: str, *arguments: Any, show_progress_bar: bool | None) -> Floats:
        listener = _native.Listener(progress_bar if show_progress_bar else None)
        result = _native.Result(function, self._handle, *arguments, listener)
        return result.matrix()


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
    ) -> Floats:
        """A vector for one text, or a row a text. `batch_size` changes nothing: batching is automatic."""
        options = {
            "prompt_name": prompt_name,
            "prompt": prompt,
            "normalize": normalize_embeddings,
            "dimensions": truncate_dim,
        }
        batch = _arguments.texts([texts] if isinstance(texts, str) else texts)
        vectors = self._run("embed", *batch, _arguments.to_json(options), show_progress_bar=show_progress_bar)
        return vectors[0] if isinstance(texts, str) else vectors

    def encode_ids(
        self, sequences: Sequence[Sequence[int] | NDArray[np.integer[Any]]], show_progress_bar: bool = False
    ) -> Floats:
        """A row for each sequence of ids, taken as it is: nothing is added or cut."""
        batch = _arguments.sequences(sequences, "sequences")
        return self._run("embed_tokens", *batch, None, show_progress_bar=show_progress_bar)


class Reranker(_Encoder):
    """Equals sentence-transformers' CrossEncoder."""

    _kind = _native.RERANKER

    def predict(
        self,
        pairs: Sequence[str] | Sequence[Sequence[str]],
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
    ) -> Floats:
        """A score for a (query, text) pair or for each of a list; a row if there are several labels."""
        single = len(pairs) > 0 and isinstance(pairs[0], str)
        batch: Sequence[Any] = [pairs] if single else pairs
        if any(isinstance(pair, str) or len(pair) != 2 for pair in batch):
            raise ValueError("each pair must be two texts")
        texts = _arguments.texts(text for pair in batch for text in pair)
        scores = self._run("rerank", *texts, show_progress_bar=show_progress_bar)
        scores = scores[:, 0] if scores.shape[1] == 1 else scores
        return scores[0] if single else scores

    def rank(self, query: str, documents: Sequence[str], top_k: int | None = None) -> list[dict[str, Any]]:
        """Each document's `corpus_id` and `score`, best first."""
        scores = self.predict([(query, document) for document in documents])
        if scores.ndim > 1:
            raise ValueError(f"ranking needs a model with one label, not {scores.shape[1]}")
        order = (-scores).argsort(kind="stable")[:top_k]
        return [{"corpus_id": int(index), "score": float(scores[index])} for index in order]


class Classifier(_Encoder):
    """Equals transformers' text-classification pipeline."""

    _kind = _native.CLASSIFIER

    @property
    def labels(self) -> list[str]:
        return list(self.info()["labels"])

    def classify(self, texts: str | Iterable[str], show_progress_bar: bool = False) -> Floats:
        """A probability for each label, for one text or in a row a text."""
        batch = _arguments.texts([texts] if isinstance(texts, str) else texts)
        scores = self._run("classify", *batch, show_progress_bar=show_progress_bar)
        return scores[0] if isinstance(texts, str) else scores
