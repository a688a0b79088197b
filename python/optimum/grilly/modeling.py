"""The models, each the equal of a transformers AutoModel class."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from plancha import _arguments, _native
from plancha._native import Floats
from plancha.loading import Loaded, load_json, reference
from plancha.options import LoadOptions

from . import _generation
from ._outputs import IGNORED_LABEL, ModelOutput, Past, loss
from ._padding import Padded, is_torch, to_torch
from .configuration import GrillyConfig
from .export import save_folder

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class GrillyModel(Loaded):
    """A model with no head. Each row of a padded batch gives what it would alone, and 0 at padding."""

    _kind = _native.BARE
    _task: ClassVar[str] = "feature-extraction"
    _weights: Mapping[str, Any] | None = None

    def __init__(
        self, config: GrillyConfig, weights: Mapping[str, Any], **options: Unpack[LoadOptions]
    ) -> None:
        """`weights` are numpy or torch arrays under Hugging Face's names."""
        self.__setstate__(self._state(config.model_type, options) | {"config": config, "_weights": weights})

    @classmethod
    def from_pretrained(cls, model_path: _arguments.Name, **options: Unpack[LoadOptions]) -> Self:
        """`dtype` is "float32" by default for a float32 checkpoint, and "auto" for the rest."""
        model = cls.__new__(cls)
        model.__setstate__(cls._state(reference(model_path), options))
        return model

    @classmethod
    def _state(cls, name: str, options: LoadOptions) -> dict[str, Any]:
        # torch.float32 and np.float32 are as good as the name.
        dtype = options.get("dtype") or "stored"
        dtype = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
        return {"model_path": name, "_options": {**options, "dtype": dtype, "task": cls._task}}

    def _load(self) -> _native.Handle:
        if self._weights is None:
            return super()._load()
        config, weights = _arguments.to_json(self.config.to_hf_config()), _arguments.arrays(self._weights)
        return _native.Handle(
            "model", "load_arrays", config, *weights, load_json(self._options), _native.Listener()
        )

    @cached_property
    def config(self) -> GrillyConfig:
        return GrillyConfig.from_hf_config(json.loads(self.info()["config"]))

    @cached_property
    def _settings(self) -> dict[str, Any]:
        """generation_config.json, over the special tokens of config.json."""
        tokens = {name: value for name, value in self.config.extra.items() if name.endswith("_token_id")}
        given = [*tokens.items(), *json.loads(self.info()["generation_config"] or "{}").items()]
        return {name: value for name, value in given if value is not None}

    def save_pretrained(self, save_directory: _arguments.Name, overwrite: bool = False) -> None:
        """Replacing another model takes `overwrite`."""
        if self._weights is None:
            save_folder(save_directory, source=self.model_path, overwrite=overwrite)
        else:
            save_folder(
                save_directory, weights=self._weights, config=self.config.to_hf_config(), overwrite=overwrite
            )

    def eval(self) -> Self:
        """There is no training mode to leave."""
        return self

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        token_type_ids: Any = None,
        position_ids: Any = None,
        *,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        past_key_values: Past | None = None,
        cache: Past | None = None,
        labels: Any = None,
        output_hidden_states: bool | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        """Takes lists, numpy or torch. Gives a ModelOutput, of torch tensors only if those came in."""
        if cache is not None and past_key_values is not None:
            raise ValueError("cache is another name for past_key_values: give one")
        past_key_values = past_key_values if cache is None else cache
        if past_key_values is not None and not isinstance(past_key_values, Past):
            raise TypeError("past_key_values must come from this model's forward()")
        torch = is_torch(input_ids) or is_torch(decoder_input_ids)
        past = past_key_values.length if past_key_values else 0
        if decoder_input_ids is None:
            decoder_input_ids = self._decoder_ids(labels)

        if decoder_input_ids is None:
            source = target = Padded(input_ids, attention_mask, past=past)
        else:
            target = Padded(decoder_input_ids, decoder_attention_mask, "decoder_", past)
            source = target if input_ids is None and past else Padded(input_ids, attention_mask)
            if len(source.ids) != len(target.ids):
                raise ValueError(
                    f"input_ids has {len(source.ids)} rows, but the decoder's have {len(target.ids)}"
                )
        key = "tokens" if decoder_input_ids is None else "decoder_tokens"
        columns = {key: target.rows()} | ({} if source is target else {"tokens": source.rows()})
        if token_type_ids is not None:
            columns["token_types"] = source.rows(source.like_ids(token_type_ids, "token_type_ids"))
        if position_ids is not None:
            columns["positions"] = source.rows(source.like_ids(position_ids, "position_ids"))
        inputs = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        if past_key_values:
            inputs = past_key_values.extend(inputs, key)

        arrays = self._run(inputs, bool(output_hidden_states), source, target)
        output = {} if labels is None else {"loss": self._loss(arrays.get("logits"), labels, target)}
        output |= self._finish(arrays, target)
        if use_cache or (use_cache is None and isinstance(self, _Generating)):
            output["past_key_values"] = Past(inputs, past + target.ids.shape[1])
        # transformers' order: the main results, the cache, then the states of each layer.
        names = sorted(output, key=lambda name: (name.startswith("encoder_"), name.endswith("hidden_states")))
        result = ModelOutput({name: to_torch(output[name]) if torch else output[name] for name in names})
        return result.to_tuple() if return_dict is False else result

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.forward(*arguments, **keywords)

    def _run(
        self, inputs: list[dict[str, Any]], layers: bool, source: Padded, target: Padded
    ) -> dict[str, Any]:
        result = _native.Result(
            "forward", self._handle, _arguments.to_json(inputs), layers, _native.Listener()
        )
        rows = result.json()

        def join(name: str, indices: Any) -> Floats:
            matrices = [result.matrix(index) for index in indices]
            if name == "pooler_output" or (name == "logits" and self._task == "sequence-classification"):
                return np.concatenate(matrices)
            return (source if name.startswith("encoder_") else target).pad(matrices)

        arrays: dict[str, Any] = {}
        for name in rows[0]:
            indices = [row[name] for row in rows]
            if name.endswith("hidden_states"):
                arrays[name] = tuple(join(name, layer) for layer in zip(*indices, strict=True))
            else:
                arrays[name] = join(name, indices)
        if "decoder_tokens" not in inputs[0]:
            return {name.removeprefix("encoder_"): array for name, array in arrays.items()}
        if layers:
            arrays["decoder_hidden_states"] = arrays.pop("hidden_states")
        return arrays

    def _decoder_ids(self, labels: Any) -> Any:
        return None

    def _finish(self, arrays: dict[str, Any], batch: Padded) -> dict[str, Any]:
        return arrays

    def _loss(self, logits: Any, labels: Any, batch: Padded) -> Any:
        """Of a label a token. Padding has no logits, so it never counts."""
        if logits is None:
            raise ValueError(f"{type(self).__name__} has no head, so it takes no labels")
        return loss(
            "cross-entropy", logits, np.where(batch.kept, batch.like_ids(labels, "labels"), IGNORED_LABEL)
        )


class GrillyModelForFeatureExtraction(GrillyModel):
    """last_hidden_state [batch, length, hidden], and pooler_output if the checkpoint has a pooler."""


class GrillyModelForMaskedLM(GrillyModel):
    """logits [batch, length, vocabulary]."""

    _task = "masked-lm"


class GrillyModelForTokenClassification(GrillyModel):
    """logits [batch, length, labels]."""

    _task = "token-classification"


class GrillyModelForSequenceClassification(GrillyModel):
    """logits [batch, labels]."""

    _task = "sequence-classification"

    def _loss(self, logits: Any, labels: Any, batch: Padded) -> Any:
        targets = _arguments.to_numpy(labels)
        problem = self.config.extra.get("problem_type")
        if problem == "regression" or (problem is None and logits.shape[1] == 1):
            return loss("squared-error", logits, targets)
        if problem == "multi_label_classification" or (problem is None and targets.dtype.kind == "f"):
            return loss("binary-cross-entropy", logits, targets)
        return loss("cross-entropy", logits, targets)


class GrillyModelForQuestionAnswering(GrillyModel):
    """start_logits and end_logits [batch, length]. At padding they are the lowest float, not 0."""

    _task = "question-answering"

    def _finish(self, arrays: dict[str, Any], batch: Padded) -> dict[str, Any]:
        start, end = np.where(batch.kept, np.moveaxis(arrays.pop("logits"), 2, 0), np.finfo(np.float32).min)
        return {"start_logits": start, "end_logits": end, **arrays}

    def _loss(self, logits: Any, labels: Any, batch: Padded) -> Any:
        raise ValueError(f"{type(self).__name__} takes no labels")


class _Generating(GrillyModel):
    def generate(
        self,
        input_ids: Any,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        **arguments: Any,
    ) -> Any:
        """int64 ids: the prompt, or a decoder's start token, then the new ones, which are 50 by default.

        The arguments are transformers', and a `seed`; one that cannot be honoured is an error. temperature,
        top_k or top_p without do_sample means sampling.
        """
        start = self._settings["decoder_start_token_id"] if self._task == "seq2seq-lm" else None
        arguments |= {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k}
        return _generation.generate(self._handle, self._settings, start, input_ids, **arguments)


class GrillyModelForCausalLM(_Generating):
    """logits [batch, length, vocabulary], and generate()."""

    _task = "causal-lm"

    def _loss(self, logits: Any, labels: Any, batch: Padded) -> Any:
        counted = batch.kept[:, :-1] & batch.kept[:, 1:]
        following = np.where(counted, batch.like_ids(labels, "labels")[:, 1:], IGNORED_LABEL)
        return loss("cross-entropy", logits[:, :-1], following)


class GrillyModelForSeq2SeqLM(_Generating):
    """The decoder's logits [batch, length, vocabulary], encoder_last_hidden_state, and generate()."""

    _task = "seq2seq-lm"

    def _decoder_ids(self, labels: Any) -> Any:
        if labels is None:
            raise ValueError("an encoder-decoder needs decoder_input_ids or labels")
        ids = np.roll(np.atleast_2d(_arguments.ids(labels, "labels", ranks=(1, 2))), 1, axis=1)
        ids[:, :1] = self._settings["decoder_start_token_id"]
        return np.where(ids == IGNORED_LABEL, self._settings.get("pad_token_id", 0), ids)
