"""The models, each the equal of a transformers AutoModel class."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from plancha import Tokenizer, _arguments, _native, _torch
from plancha._native import Floats
from plancha._pretrained import Pretrained, loading_state
from plancha.loading import load_json

from . import _generation
from ._generation_config import SETTINGS, GenerationConfig
from ._outputs import IGNORED_LABEL, Past, loss
from ._padding import Padded, input_arguments
from ._transformers import model_output
from .configuration import GrillyConfig
from .export import save_folder

if TYPE_CHECKING:
    from typing_extensions import Self


class InputEmbeddings:
    """The table of tokens, to make inputs_embeds with."""

    def __init__(self, model: GrillyModel) -> None:
        self._model = model
        self.num_embeddings: int = model.info()["vocab_size"]
        self.embedding_dim: int = self._rows([0]).shape[1]

    def _rows(self, ids: Any, stored: bool = False) -> Floats:
        tokens = _arguments.ids(ids, "input_ids", ranks=(0, 1, 3, 2))
        rows = _native.Result(
            "input_embeddings", self._model._handle, tokens.ctypes, tokens.size, stored
        ).matrix()
        return rows.reshape(*np.shape(ids), rows.shape[1])

    def __call__(self, input_ids: Any) -> Any:
        return _torch.matching(self._rows(input_ids), _torch.first_tensor(input_ids))

    @cached_property
    def weight(self) -> Any:
        """A copy in float32: a tensor if the program has imported torch."""
        return _torch.to_tensors(self._rows(np.arange(self.num_embeddings), stored=True))


class GrillyModel(Pretrained):
    """A model with no head. Each row of a padded batch gives what it would alone, and 0 at padding."""

    main_input_name = "input_ids"
    base_model_prefix = "model"
    input_modalities = output_modalities = "text"

    _kind = _native.BARE
    _task: ClassVar[str] = "feature-extraction"
    _outputs: ClassVar[tuple[str, ...]] = (
        *("BaseModelOutput", "BaseModelOutputWithPooling", "BaseModelOutputWithPast", "Seq2SeqModelOutput"),
    )
    _weights: Mapping[str, Any] | None = None

    def __init__(self, config: GrillyConfig, weights: Mapping[str, Any], **options: Any) -> None:
        """`weights` are numpy or torch arrays under Hugging Face's names."""
        state = self._state(config.model_type, options) | {"model_path": config.model_type}
        self._start(state | {"config": config, "_weights": weights})

    @classmethod
    def from_pretrained(
        cls,
        model_path: _arguments.Name | None = None,
        *,
        pretrained_model_name_or_path: _arguments.Name | None = None,
        **options: Any,
    ) -> Self:
        """Takes the loading options and transformers' usual arguments. `dtype` is "float32" by default for a
        float32 checkpoint, and "auto" for the rest."""
        name = pretrained_model_name_or_path if model_path is None else model_path
        if name is None:
            raise TypeError("from_pretrained() needs a model's name or path")
        model = cls.__new__(cls)
        model._start(cls._state(name, options))
        return model

    @classmethod
    def _state(cls, name: _arguments.Name, options: Mapping[str, Any]) -> dict[str, Any]:
        state = loading_state(name, options, "stored")
        state["_options"]["task"] = cls._task
        return state

    def _load(self) -> _native.Handle:
        if self._weights is None:
            return super()._load()
        config, weights = _arguments.to_json(self.config.to_hf_config()), _arguments.arrays(self._weights)
        return _native.Handle(
            "model", "load_arrays", config, *weights, load_json(self._options), _native.Listener()
        )

    def _loaded_config(self) -> GrillyConfig:
        info = self.info()
        config = GrillyConfig.from_hf_config(json.loads(info["config"]))
        if info["labels"] and config.num_labels != len(info["labels"]):
            config.num_labels = len(info["labels"])
        vars(config).update(name_or_path=self.model_path, _name_or_path=self.model_path)
        return config

    config = cached_property(_loaded_config)

    @property
    def name_or_path(self) -> str:
        return self.model_path

    def can_generate(self) -> bool:
        return isinstance(self, _Generating)

    def num_parameters(self) -> int:
        return int(self.info()["parameters"])

    def get_memory_footprint(self) -> int:
        return int(self.info()["weight_bytes"])

    def get_input_embeddings(self) -> InputEmbeddings:
        return InputEmbeddings(self)

    def _source(self) -> str:
        """A name by which its files are found again, with no loading option."""
        elsewhere = self._options.keys() & {"cache_dir", "token", "local_files_only", "subfolder"}
        return str(self.info()["path"]) if elsewhere else self.model_path

    def save_pretrained(
        self,
        save_directory: _arguments.Name,
        overwrite: bool = False,
        *,
        safe_serialization: bool = True,
        max_shard_size: int | str | None = None,
    ) -> None:
        """Always as one safetensors file. Replacing another model takes `overwrite`."""
        if self._weights is not None:
            config = self.config.to_hf_config() | dict(self._options.get("config_overrides") or {})
            save_folder(save_directory, weights=self._weights, config=config, overwrite=overwrite)
            return
        loaded = self._loaded_config().extra
        changes = {name: value for name, value in self.config.extra.items() if loaded.get(name) != value}
        changed = changes or "config_overrides" in self._options
        keys = json.loads(self.info()["config"]) | changes if changed else None
        save_folder(save_directory, source=self._source(), config=keys, overwrite=overwrite)

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        token_type_ids: Any = None,
        position_ids: Any = None,
        *,
        inputs_embeds: Any = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        decoder_inputs_embeds: Any = None,
        past_key_values: Past | None = None,
        cache: Past | None = None,
        labels: Any = None,
        logits_to_keep: Any = 0,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        """Takes lists, numpy or torch. Gives a ModelOutput, of torch tensors only if those came in."""
        settings = self.config.extra
        if output_attentions or (output_attentions is None and settings.get("output_attentions")):
            raise NotImplementedError(
                "output_attentions is not supported: attention's weights are never formed"
            )
        if cache is not None and past_key_values is not None:
            raise ValueError("cache is another name for past_key_values: give one")
        past_key_values = past_key_values if cache is None else cache
        if past_key_values is not None and not isinstance(past_key_values, Past):
            raise TypeError("past_key_values must come from this model's forward()")
        for ids, rows in (input_ids, inputs_embeds), (decoder_input_ids, decoder_inputs_embeds):
            if ids is not None and rows is not None:
                raise ValueError("give either input_ids or inputs_embeds, not both")
        like = _torch.first_tensor(input_ids, inputs_embeds, decoder_input_ids, decoder_inputs_embeds)
        past = past_key_values.length if past_key_values else 0
        if decoder_input_ids is None and decoder_inputs_embeds is None:
            decoder_input_ids = self._decoder_ids(labels)

        if decoder_input_ids is None and decoder_inputs_embeds is None:
            source = target = Padded(input_ids, attention_mask, "", past, inputs_embeds)
        else:
            source = target = Padded(
                decoder_input_ids, decoder_attention_mask, "decoder_", past, decoder_inputs_embeds
            )
            if input_ids is not None or inputs_embeds is not None or not past:
                source = Padded(input_ids, attention_mask, embeddings=inputs_embeds)
            if len(source.ids) != len(target.ids):
                raise ValueError(
                    f"input_ids has {len(source.ids)} rows, but the decoder's have {len(target.ids)}"
                )
        inputs = target.inputs()
        if source is not target:
            inputs = [each | other for each, other in zip(inputs, source.inputs(), strict=True)]
        for key, name, values in (
            ("token_types", "token_type_ids", token_type_ids),
            ("positions", "position_ids", position_ids),
        ):
            if values is not None:
                for each, row in zip(inputs, source.rows(source.like_ids(values, name)), strict=True):
                    each[key] = row
        if past_key_values:
            inputs = past_key_values.extend(
                inputs, target.prefix, lambda ids: self.get_input_embeddings()(ids)
            )

        layers = (
            settings.get("output_hidden_states") if output_hidden_states is None else output_hidden_states
        )
        arrays = self._run(inputs, bool(layers), source, target)
        output = {} if labels is None else {"loss": self._loss(arrays.get("logits"), labels, target)}
        output |= self._finish(arrays, target)
        if self._task == "causal-lm":
            kept = (
                slice(-logits_to_keep, None)
                if isinstance(logits_to_keep, int)
                else _arguments.to_numpy(logits_to_keep)
            )
            output["logits"] = output["logits"][:, kept]
        if use_cache or (use_cache is None and self.can_generate()):
            output["past_key_values"] = Past(inputs, past + target.ids.shape[1])
        # transformers' order: the main results, the cache, then the states of each layer.
        names = sorted(output, key=lambda name: (name.startswith("encoder_"), name.endswith("hidden_states")))
        result = model_output({name: _torch.matching(output[name], like) for name in names}, self._outputs)
        as_dict = settings.get("return_dict") if return_dict is None else return_dict
        return result.to_tuple() if as_dict is False else result

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.forward(*arguments, **keywords)

    def _run(
        self, inputs: list[dict[str, Any]], layers: bool, source: Padded, target: Padded
    ) -> dict[str, Any]:
        result = _native.Result(
            "forward_with", self._handle, *input_arguments(inputs), layers, _native.Listener()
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
    _outputs = ("MaskedLMOutput",)


class GrillyModelForTokenClassification(GrillyModel):
    """logits [batch, length, labels]."""

    _task = "token-classification"
    _outputs = ("TokenClassifierOutput",)


class GrillyModelForSequenceClassification(GrillyModel):
    """logits [batch, labels]."""

    _task = "sequence-classification"
    _outputs = ("SequenceClassifierOutput", "SequenceClassifierOutputWithPast")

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
    _outputs = ("QuestionAnsweringModelOutput",)

    def _finish(self, arrays: dict[str, Any], batch: Padded) -> dict[str, Any]:
        start, end = np.where(batch.kept, np.moveaxis(arrays.pop("logits"), 2, 0), np.finfo(np.float32).min)
        return {"start_logits": start, "end_logits": end, **arrays}

    def _loss(self, logits: Any, labels: Any, batch: Padded) -> Any:
        raise ValueError(f"{type(self).__name__} takes no labels")


class _Generating(GrillyModel):
    def _loaded_generation_config(self) -> Any:
        """generation_config.json or, in older checkpoints, such keys of config.json."""
        stated = json.loads(self.info()["generation_config"] or "{}")
        if stated.get("max_length") == 20:  # they list even this default, which means no limit of theirs
            del stated["max_length"]
        if "model_type" in stated:
            stated = {name: value for name, value in stated.items() if name in SETTINGS}
        tokens = {name: self.config.extra.get(name) for name in ("pad_token_id", "decoder_start_token_id")}
        return GenerationConfig(**tokens | {name: it for name, it in stated.items() if it is not None})

    generation_config = cached_property(_loaded_generation_config)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        if self._weights is not None:
            raise ValueError("stop_strings need a tokenizer: give generate() one")
        return Tokenizer(self._source())

    def save_pretrained(
        self, save_directory: _arguments.Name, overwrite: bool = False, **keywords: Any
    ) -> None:
        super().save_pretrained(save_directory, overwrite, **keywords)
        if self.generation_config != self._loaded_generation_config():
            self.generation_config.save_pretrained(save_directory)

    def generate(
        self,
        input_ids: Any = None,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        *,
        inputs: Any = None,
        **arguments: Any,
    ) -> Any:
        """int64 ids: the prompt, or a decoder's start token, then the new ones, which are 50 if nothing says.

        The arguments are transformers', and a `seed`; one that cannot be honoured is an error. temperature,
        top_k or top_p without do_sample means sampling.
        """
        named: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k}
        return _generation.generate(
            self._handle,
            self.generation_config,
            self._task == "seq2seq-lm",
            lambda: self._tokenizer,
            inputs if input_ids is None else input_ids,
            **arguments | {name: value for name, value in named.items() if value is not None},
        )

    def compute_transition_scores(
        self, sequences: Any, scores: Any, beam_indices: Any = None, normalize_logits: bool = False
    ) -> Any:
        """The score of each token that generate() chose, from its `scores` or `logits`."""
        return _generation.transition_scores(sequences, scores, beam_indices, normalize_logits)

    def _prepare_generation_config(
        self, generation_config: Any, **arguments: Any
    ) -> tuple[Any, dict[str, Any]]:
        """For the pipelines of transformers 5.17: the settings in force, and the arguments that are none."""
        config = copy.deepcopy(generation_config)
        config.update(**self.generation_config.to_dict(), defaults_only=True, allow_custom_entries=True)
        return config, config.update(**arguments)


class GrillyModelForCausalLM(_Generating):
    """logits [batch, length, vocabulary], and generate()."""

    _task = "causal-lm"
    _outputs = ("CausalLMOutputWithPast",)

    def _loss(self, logits: Any, labels: Any, batch: Padded) -> Any:
        counted = batch.kept[:, :-1] & batch.kept[:, 1:]
        following = np.where(counted, batch.like_ids(labels, "labels")[:, 1:], IGNORED_LABEL)
        return loss("cross-entropy", logits[:, :-1], following)


class GrillyModelForSeq2SeqLM(_Generating):
    """The decoder's logits [batch, length, vocabulary], encoder_last_hidden_state, and generate()."""

    _task = "seq2seq-lm"
    _outputs = ("Seq2SeqLMOutput",)

    def _decoder_ids(self, labels: Any) -> Any:
        if labels is None:
            raise ValueError("an encoder-decoder needs decoder_input_ids or labels")
        ids = np.roll(np.atleast_2d(_arguments.ids(labels, "labels", ranks=(1, 2))), 1, axis=1)
        ids[:, :1] = self.generation_config.decoder_start_token_id
        return np.where(ids == IGNORED_LABEL, self.generation_config.pad_token_id or 0, ids)
