"""Models that read a text once. Texts are cut as the model's files say, packed and batched in the library."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from . import _arguments, _images, _native, _torch
from ._native import Floats
from ._pretrained import Pretrained, device_for, loading_state
from .loading import Loaded, progress_bar

_PRECISIONS = {"int8": np.int8, "uint8": np.uint8, "binary": np.int8, "ubinary": np.uint8}


class _Encoder(Loaded):
    def _run(self, function: str, *arguments: Any, show_progress_bar: bool | None) -> _native.Result:
        listener = _native.Listener(progress_bar if show_progress_bar else None)
        return _native.Result(function, self._handle, *arguments, listener)


def _only(name: str, *spellings: Any) -> Any:
    """An argument that sentence-transformers has had several names for."""
    given = [value for value in spellings if value is not None]
    if len(given) != 1:
        raise TypeError(f"give {name} once")
    return given[0]


def _converted(rows: NDArray[Any], single: bool, to_numpy: bool, to_tensor: bool) -> Any:
    if to_tensor:
        importlib.import_module("torch")
    result = rows if to_numpy and not to_tensor else _torch.to_tensors(rows)
    return result[0] if single else result if to_numpy or to_tensor else list(result)


class _SentenceModel(_Encoder, Pretrained):
    """`prompts`, `default_prompt_name` and `max_seq_length` start as the files say, and may be changed."""

    _default_dtype: ClassVar[str] = "auto"

    def __init__(
        self,
        model_path: _arguments.Name,
        *,
        prompts: Mapping[str, str] | None = None,
        default_prompt_name: str | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        config_kwargs: Mapping[str, Any] | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        tokenizer_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """Takes the loading options, and sentence-transformers' arguments."""
        cutting = {**(tokenizer_kwargs or {}), **(processor_kwargs or {})}
        if unknown := cutting.keys() - {"model_max_length", "padding_side", "use_fast"}:
            raise ValueError(f"the tokenizer cannot honour {unknown.pop()}")
        arguments = {"config": config_kwargs, **(model_kwargs or {}), **options}
        self._start(loading_state(model_path, arguments, self._default_dtype))
        settings = self.info()["sentence"]
        self.prompts: dict[str, str] = settings["prompts"] | dict(prompts or {})
        self.default_prompt_name: str | None = default_prompt_name or settings["default_prompt_name"] or None
        self.max_seq_length: int = cutting.get("model_max_length", settings["max_length"])

    def get_max_seq_length(self) -> int:
        return self.max_seq_length

    def _reading(self, prompt: str | None, prompt_name: str | None, **options: Any) -> bytes:
        name = prompt_name or self.default_prompt_name
        if prompt is None and name and name not in self.prompts:
            raise ValueError(f"this model has no prompt named '{name}', only {', '.join(self.prompts)}")
        if prompt is None:
            prompt = self.prompts[name] if name else ""
        return _arguments.to_json(options | {"prompt": prompt, "max_length": self.max_seq_length})


class Embedder(_SentenceModel):
    """Equals sentence-transformers' SentenceTransformer."""

    _kind = _native.EMBEDDER

    def __init__(
        self,
        model_path: _arguments.Name,
        *,
        similarity_fn_name: Any = None,
        truncate_dim: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model_path, **options)
        settings = self.info()["sentence"]
        self.similarity_fn_name = similarity_fn_name or settings["similarity"]
        self.truncate_dim: int | None = truncate_dim or settings["truncate_dim"] or None
        self._width: int = settings["dimensions"]

    def get_embedding_dimension(self) -> int:
        return min(self.truncate_dim or self._width, self._width)

    get_sentence_embedding_dimension = get_embedding_dimension

    @contextlib.contextmanager
    def truncate_embeddings(self, truncate_dim: int | None) -> Iterator[None]:
        before, self.truncate_dim = self.truncate_dim, truncate_dim
        try:
            yield
        finally:
            self.truncate_dim = before

    def encode(
        self,
        texts: Any = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        *,
        output_value: str = "sentence_embedding",
        precision: str | None = None,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        device: Any = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        truncate: bool = True,
        cache_salt: str | None = None,
        inputs: Any = None,
        sentences: str | Iterable[str] | None = None,
    ) -> Any:
        """A vector for one text, or a row a text. `batch_size` changes nothing: batching is automatic.

        For CLIP and SigLIP an input may be an image: a Path, a file's bytes, a PIL image or an RGB array.
        """
        given = _only("the texts", texts, inputs, sentences)
        if output_value not in ("sentence_embedding", "token_embeddings"):
            raise ValueError(
                f"output_value must be sentence_embedding or token_embeddings, not {output_value}"
            )
        single = isinstance(given, str) or _images.is_image(given)
        items = [given] if single else _arguments.listed(given, "texts")
        pictured = np.array([not isinstance(it, str) and _images.is_image(it) for it in items], bool)
        batch = _arguments.texts(itertools.compress(items, ~pictured) if pictured.any() else items)
        options = self.to(device=device)._reading(
            prompt,
            prompt_name,
            normalize=normalize_embeddings,
            dimensions=truncate_dim or self.get_embedding_dimension(),
            precision=precision,
            truncate=truncate,
            cache_salt=cache_salt,
        )
        count = batch[-1]
        if pictured.any() and (
            output_value != "sentence_embedding" or (count and "int8" in (precision or ""))
        ):
            raise ValueError("images have no token embeddings, and cannot share 8-bit ranges with texts")
        if output_value == "token_embeddings":
            if not count:
                return []
            result = self._run("embed_each_token", *batch, options, show_progress_bar=show_progress_bar)
            states = [_torch.to_tensors(result.matrix(index)) for index in range(count)]
            return states[0] if single else states
        vectors: NDArray[Any] = np.empty(0, np.float32)
        if count:
            vectors = self._run("embed", *batch, options, show_progress_bar=show_progress_bar).matrix()
        if pictured.any():
            images = _images.table(itertools.compress(items, pictured))
            rows = self._run("embed_images", *images, options, show_progress_bar=show_progress_bar).matrix()
            of_texts, vectors = vectors, np.empty((len(items), rows.shape[1]), np.float32)
            vectors[pictured], vectors[~pictured] = rows, of_texts.reshape(count, rows.shape[1])
        vectors = vectors.astype(_PRECISIONS.get(precision or "", np.float32), copy=False)
        return _converted(vectors, single, convert_to_numpy, convert_to_tensor)

    def encode_query(
        self, texts: Any = None, prompt_name: str | None = None, *arguments: Any, **keywords: Any
    ) -> Any:
        """As encode, but with the model's prompt for queries by default."""
        return self.encode(texts, prompt_name or self._named("query"), *arguments, **keywords)

    def encode_document(
        self, texts: Any = None, prompt_name: str | None = None, *arguments: Any, **keywords: Any
    ) -> Any:
        """As encode, but with the model's prompt for documents by default."""
        name = prompt_name or self._named("document", "passage", "corpus")
        return self.encode(texts, name, *arguments, **keywords)

    def _named(self, *names: str) -> str | None:
        return next((name for name in names if name in self.prompts), None)

    def encode_ids(
        self, sequences: Sequence[Sequence[int] | NDArray[np.integer[Any]]], show_progress_bar: bool = False
    ) -> Floats:
        """A row for each sequence of ids, taken as it is: nothing is added or cut."""
        batch = _arguments.sequences(sequences, "sequences")
        options = _arguments.to_json({"dimensions": self.get_embedding_dimension()})
        return self._run("embed_tokens", *batch, options, show_progress_bar=show_progress_bar).matrix()

    def similarity(self, embeddings1: Any, embeddings2: Any) -> Any:
        """Of each vector with each, by `similarity_fn_name`. A tensor if the program has imported torch."""
        return self._compare(embeddings1, embeddings2, pairwise=False)

    def similarity_pairwise(self, embeddings1: Any, embeddings2: Any) -> Any:
        """Of each vector with the one in its place."""
        return self._compare(embeddings1, embeddings2, pairwise=True)[:, 0]

    def _compare(self, first: Any, second: Any, pairwise: bool) -> Any:
        a, b = (
            np.ascontiguousarray(np.atleast_2d(_arguments.to_numpy(it)), np.float32) for it in (first, second)
        )
        if a.ndim != 2 or a.shape[1:] != b.shape[1:]:
            raise ValueError(f"vectors of shapes {a.shape} and {b.shape} cannot be compared")
        name = str(getattr(self.similarity_fn_name, "value", self.similarity_fn_name)).encode()
        result = _native.Result("similarity", name, a.ctypes, len(a), b.ctypes, *b.shape, pairwise)
        return _torch.to_tensors(result.matrix(), _torch.first_tensor(first, second))


class Reranker(_SentenceModel):
    """Equals sentence-transformers' CrossEncoder."""

    _kind = _native.RERANKER

    def __init__(
        self,
        model_path: _arguments.Name,
        *,
        max_length: int | None = None,
        activation_fn: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model_path, **options)
        self.max_seq_length = max_length or self.max_seq_length
        self.activation_fn = activation_fn

    @property
    def max_length(self) -> int:
        return self.max_seq_length

    @max_length.setter
    def max_length(self, length: int) -> None:
        self.max_seq_length = length

    @property
    def num_labels(self) -> int:
        return len(self.info()["labels"])

    def predict(
        self,
        pairs: Sequence[str] | Sequence[Sequence[str]] | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        activation_fn: Callable[[Any], Any] | None = None,
        apply_softmax: bool = False,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        device: Any = None,
        truncate: bool = True,
        cache_salt: str | None = None,
        inputs: Sequence[str] | Sequence[Sequence[str]] | None = None,
        sentences: Sequence[str] | Sequence[Sequence[str]] | None = None,
    ) -> Any:
        """A score for a (query, text) pair or for each of a list; a row if there are several labels.
        `activation_fn` takes the logits, in place of the one that the model's files name."""
        given = _arguments.listed(_only("the pairs", pairs, inputs, sentences), "pairs")
        single = len(given) > 0 and isinstance(given[0], str)
        batch = [given] if single else given
        if any(isinstance(pair, str) or len(pair) != 2 for pair in batch):
            raise ValueError("each pair must be two texts")
        if not batch:
            return _converted(np.empty(0, np.float32), False, convert_to_numpy, convert_to_tensor)
        texts = _arguments.texts(text for pair in batch for text in _arguments.listed(pair, "a pair"))
        own = self.activation_fn if activation_fn is None else activation_fn
        options = self.to(device=device)._reading(
            prompt,
            prompt_name,
            activation=own is None,
            softmax=apply_softmax and own is None,
            truncate=truncate,
            cache_salt=cache_salt,
        )
        scores = self._run("rerank_with", *texts, options, show_progress_bar=show_progress_bar).matrix()
        if own is not None:
            scores = _arguments.to_numpy(own(_torch.to_tensors(scores)))
            if apply_softmax and scores.shape[1] > 1:
                scores = np.exp(scores - np.logaddexp.reduce(scores, 1, keepdims=True))
        return _converted(
            scores[:, 0] if scores.shape[1] == 1 else scores, single, convert_to_numpy, convert_to_tensor
        )

    def rank(
        self,
        query: str,
        documents: Sequence[str],
        top_k: int | None = None,
        return_documents: bool = False,
        **keywords: Any,
    ) -> list[dict[str, Any]]:
        """Each document's `corpus_id` and `score`, and its `text` if asked, best first. It takes predict's
        keywords."""
        if top_k is not None and top_k < 0:
            raise ValueError(f"top_k must be at least 0, not {top_k}")
        documents = _arguments.listed(documents, "documents")
        keywords |= {"convert_to_numpy": True, "convert_to_tensor": False}
        scores = self.predict([(query, document) for document in documents], **keywords)
        if scores.ndim > 1:
            raise ValueError(f"ranking needs a model with one label, not {scores.shape[1]}")
        return [
            {"corpus_id": index, "score": float(scores[index])}
            | ({"text": documents[index]} if return_documents else {})
            for index in (-scores).argsort(kind="stable")[:top_k].tolist()
        ]


class _AsInSentenceTransformers(_SentenceModel):
    """Its defaults too: float32 weights run in float32, "cuda" is any GPU, and a name needs no owner."""

    _default_dtype = "stored"
    _owner: ClassVar[str]

    def __init__(self, model_name_or_path: _arguments.Name, *, device: Any = None, **options: Any) -> None:
        name = os.fspath(model_name_or_path)
        if device is not None:
            options["device"] = device_for(device)
        if "/" not in name and not os.path.exists(name):
            with contextlib.suppress(FileNotFoundError):
                return super().__init__(f"{self._owner}/{name}", **options)
        return super().__init__(name, **options)


class SentenceTransformer(_AsInSentenceTransformers, Embedder):
    _owner = "sentence-transformers"


class CrossEncoder(_AsInSentenceTransformers, Reranker):
    _owner = "cross-encoder"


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
