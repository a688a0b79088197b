"""transformers' generate() over plancha_generate_from."""

import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plancha import Tokenizer, _arguments, _native, _torch

from ._outputs import Past
from ._padding import Padded, input_arguments
from ._transformers import model_output

_DEFAULT_NEW_TOKENS = 50
_OPTIONS = {it["name"] for it in _native.Result("options").json()["generate"] if it["transformers"]}
_HONOURED = _OPTIONS | {
    *("max_length", "min_length", "num_return_sequences", "seed", "stop_strings", "suppress_tokens"),
    *("bos_token_id", "eos_token_id", "decoder_start_token_id"),
    *("return_dict_in_generate", "output_scores", "output_logits"),
}
_WITHOUT_EFFECT = {
    *(
        "use_cache",
        "cache_implementation",
        "disable_compile",
        "prefill_chunk_size",
        "prompt_lookup_num_tokens",
    ),
    "synced_gpus",
}
_tokenizers: weakref.WeakKeyDictionary[Any, tuple[int, Tokenizer]] = weakref.WeakKeyDictionary()


@dataclass
class _Hooks:
    """The caller's objects, which see whole padded sequences as in transformers."""

    prefix: NDArray[np.int64]  # a row a prompt
    like: Any  # a tensor that came in, if one did
    logits_processor: Sequence[Callable[..., Any]]
    stopping_criteria: Sequence[Callable[..., Any]]
    streamer: Any
    allowed_tokens: Callable[..., Any] | None

    def events(self) -> int:
        return (
            _native.LOGITS * bool(self.logits_processor or self.allowed_tokens)
            + _native.STOPPING * bool(self.stopping_criteria)
            + _native.STEP * (self.streamer is not None)
        )

    def _copies(self, taker: object, *arrays: NDArray[Any]) -> Any:
        """transformers' own classes need torch's tensors, whatever came in."""
        theirs = any(base.__module__.startswith("transformers.") for base in type(taker).__mro__)
        copies = tuple(array.copy() for array in arrays)
        return (_torch.to_tensors if theirs else _torch.matching)(copies, self.like)

    def stream(self, tokens: NDArray[np.int64]) -> None:
        if self.streamer is not None:
            self.streamer.put(*self._copies(self.streamer, tokens))

    def __call__(self, event: _native.Event) -> None:
        if event.kind == _native.PROGRESS:
            return
        new = _native.view(event.tokens, event.rows, event.length).astype(np.int64)
        if event.kind == _native.STEP:
            self.stream(new[:, 0])
            return
        each = event.rows // len(self.prefix)
        sequences = np.hstack([self.prefix.repeat(each, 0), new])
        scores = _native.view(event.scores, event.rows, event.vocabulary)
        if event.kind == _native.STOPPING:
            stop = _native.view(event.stop, event.rows)
            for criterion in self.stopping_criteria:
                answers = criterion(*self._copies(criterion, sequences, scores))
                stop |= _arguments.to_numpy(answers).astype(bool)
            return
        for row in range(event.rows) if self.allowed_tokens else ():
            allowed = self.allowed_tokens(row // each, *self._copies(None, sequences[row]))  # type: ignore[misc]
            scores[
                row, np.isin(np.arange(event.vocabulary), _arguments.to_numpy(allowed), invert=True)
            ] = -np.inf
        for processor in self.logits_processor:
            changed = _arguments.to_numpy(processor(*self._copies(processor, sequences, scores)))
            if changed.shape != scores.shape:
                raise ValueError(f"a logits processor gave shape {changed.shape}, not {scores.shape}")
            scores[:] = changed


def native_tokenizer(tokenizer: Any) -> Tokenizer:
    """Of a transformers tokenizer, with any tokens that the program has added to it."""
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    if _tokenizers.get(tokenizer, (None,))[0] != len(tokenizer):
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            _tokenizers[tokenizer] = len(tokenizer), Tokenizer(folder)
    return _tokenizers[tokenizer][1]


def _stated(config: Any) -> dict[str, Any]:
    settings = config.to_diff_dict() if hasattr(config, "to_diff_dict") else config or {}
    return {name: value for name, value in settings.items() if value is not None}


def _native_options(settings: dict[str, Any], given: Mapping[str, Any], length: int) -> dict[str, Any]:
    """`length` is that of the padded prompts, which is what max_length and min_length count."""
    options = {name: value for name, value in given.items() if name in _OPTIONS}
    longest, shortest = settings.pop("max_length", None), settings.pop("min_length", None)
    if "max_new_tokens" not in settings:
        if longest is not None and longest <= length:
            raise ValueError(f"max_length is {longest}, but the input already has {length} tokens")
        options["max_new_tokens"] = _DEFAULT_NEW_TOKENS if longest is None else longest - length
    if "min_new_tokens" not in settings and shortest is not None:
        options["min_new_tokens"] = max(shortest - length, 0)
    as_dict = settings.get("return_dict_in_generate", False)
    for name in "output_attentions", "output_hidden_states":
        if as_dict and settings.get(name):
            raise ValueError(f"generate() cannot honour {name}")
    return options | {
        "eos_token_ids": given.get("eos_token_id"),
        # Drawn from numpy, so that np.random.seed and transformers.set_seed make a program repeatable.
        "seed": settings.get("seed", np.random.randint(2**62)),
        "n": settings.get("num_return_sequences", 1),
        "scores": as_dict and settings.get("output_scores"),
        "logits": as_dict and settings.get("output_logits"),
        "generation_config": settings,
    }


def _decoder_start(settings: Mapping[str, Any], rows: int, ids: Any) -> NDArray[np.int64]:
    start = np.full((rows, 1), settings.get("decoder_start_token_id", settings.get("pad_token_id", 0)))
    if ids is None:
        return start
    own = Padded(ids, None, "decoder_").ids.astype(np.int64)
    if len(own) != rows:
        raise ValueError(f"input_ids has {rows} rows, but the decoder's have {len(own)}")
    return np.hstack([start, own]) if (own[:, :1] != start).all() else own


def _stacked(rows: Sequence[Sequence[int]], pad: int, dtype: type) -> NDArray[Any]:
    array: NDArray[Any] = np.full((len(rows), max(map(len, rows))), pad, dtype)
    for place, row in zip(array, rows, strict=True):
        place[: len(row)] = row
    return array


def generate(
    model: _native.Handle,
    defaults: Any,
    two_stacks: bool,
    own_tokenizer: Callable[[], Tokenizer],
    input_ids: Any,
    *,
    inputs_embeds: Any = None,
    attention_mask: Any = None,
    decoder_input_ids: Any = None,
    generation_config: Any = None,
    logits_processor: Sequence[Callable[..., Any]] | None = None,
    stopping_criteria: Sequence[Callable[..., Any]] | None = None,
    prefix_allowed_tokens_fn: Callable[..., Any] | None = None,
    streamer: Any = None,
    tokenizer: Any = None,
    **arguments: Any,
) -> Any:
    """`defaults` is the model's generation config. An argument that is None undoes what that says."""
    for name, value in arguments.items():
        # The engine finds a past by the tokens themselves.
        idle = (
            value is None
            or value is False
            or (name in ("cache", "past_key_values") and isinstance(value, Past))
        )
        if name not in _HONOURED and name not in _WITHOUT_EFFECT and not idle:
            raise ValueError(f"generate() cannot honour {name}")
    arguments = {name: value for name, value in arguments.items() if name in _HONOURED or value is None}
    chosen = _stated(generation_config)
    settings = _stated(_stated(defaults) | chosen | arguments)
    given = _stated({"do_sample": chosen.get("do_sample")} | arguments)

    like = _torch.first_tensor(input_ids, inputs_embeds)
    pad, ends = settings.get("pad_token_id"), np.ravel(settings.get("eos_token_id", [])).tolist()
    if input_ids is None and inputs_embeds is None and "bos_token_id" in settings:
        input_ids = _torch.to_tensors(np.array([[settings["bos_token_id"]]]))
        like = _torch.first_tensor(input_ids)
    prompts = Padded(input_ids, attention_mask, embeddings=inputs_embeds)
    if attention_mask is None and inputs_embeds is None and pad is not None and pad not in ends:
        prompts = Padded(input_ids, prompts.ids != pad)
    inputs = prompts.inputs()
    if two_stacks:
        prefix = _decoder_start(settings, len(inputs), decoder_input_ids)
        inputs = [each | {"decoder_tokens": row} for each, row in zip(inputs, prefix, strict=True)]
    elif decoder_input_ids is not None:
        raise ValueError("this model takes no decoder_input_ids")
    else:
        prefix = prompts.ids[:, : 0 if input_ids is None else None].astype(np.int64)
    options = _native_options(settings, given, (prefix if two_stacks else prompts.ids).shape[1])
    reader = None
    if settings.get("stop_strings"):
        reader = (own_tokenizer() if tokenizer is None else native_tokenizer(tokenizer))._handle

    hooks = _Hooks(
        prefix, like, logits_processor or (), stopping_criteria or (), streamer, prefix_allowed_tokens_fn
    )
    try:
        hooks.stream(prefix.repeat(options["n"], 0))
        steering = _arguments.to_json(options), reader, hooks.events(), _native.Listener(hooks)
        result = _native.Result("generate_from", model, *input_arguments(inputs), *steering)
    finally:
        if streamer is not None:
            streamer.end()

    found, beams = result.json(), settings.get("num_beams", 1) > 1
    if pad is None or (beams and pad == 0):  # transformers' beam search takes 0 for no pad token
        pad = ends[0] if ends else 0
    new = _stacked([completion["tokens"] for completion in found["completions"]], pad, np.int64)
    output: dict[str, Any] = {"sequences": np.hstack([prefix.repeat(len(new) // len(prefix), 0), new])}
    if not settings.get("return_dict_in_generate"):
        return _torch.matching(output["sequences"], like)
    if beams:
        output["sequences_scores"] = np.array([it["score"] for it in found["completions"]], np.float32)
    output |= {name: tuple(map(result.matrix, found[name])) for name in ("scores", "logits") if name in found}
    if beams:
        output["beam_indices"] = _stacked(found["beam_indices"], -1, np.int32)
    kind = f"Generate{'Beam' * beams}{'EncoderDecoder' if two_stacks else 'DecoderOnly'}Output"
    return model_output(
        {name: _torch.matching(it, like) for name, it in output.items()}, [kind], "generation.utils"
    )


def transition_scores(sequences: Any, scores: Sequence[Any], beam_indices: Any, normalize: bool) -> Any:
    steps = np.stack([_arguments.to_numpy(step) for step in scores])  # [steps, rows, vocabulary]
    rows = np.indices(steps.shape[1::-1])[0] if beam_indices is None else _arguments.to_numpy(beam_indices)
    rows = rows[:, : (rows >= 0).sum(1).max()]
    places = np.arange(rows.shape[1]), rows
    chosen = steps[(*places, _arguments.to_numpy(sequences)[:, -rows.shape[1] :])]
    if normalize:
        chosen -= np.logaddexp.reduce(steps, 2, np.float64)[places]
    return _torch.matching(np.where(rows < 0, 0, chosen), _torch.first_tensor(sequences))
