"""transformers' generate() over plancha_generate_tokens."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plancha import _arguments, _native

from ._outputs import ModelOutput
from ._padding import Padded, is_torch, to_torch

_DEFAULT_NEW_TOKENS = 50
_SAME_NAME = {"seed"} | {
    it["name"] for it in _native.Result("options").json()["generate"] if it["transformers"]
}
_RENAMED = {"num_return_sequences": "n", "eos_token_id": "eos_token_ids"}
_WITHOUT_EFFECT = ("bos_token_id", "use_cache", "transformers_version", "_from_model_config")


@dataclass
class _Hooks:
    """The caller's objects, which see whole padded sequences as in transformers."""

    prefix: NDArray[np.int64]  # a row a prompt
    torch: bool
    logits_processor: Sequence[Callable[..., Any]]
    stopping_criteria: Sequence[Callable[..., Any]]
    streamer: Any

    def events(self) -> int:
        return (
            _native.LOGITS * bool(self.logits_processor)
            + _native.STOPPING * bool(self.stopping_criteria)
            + _native.STEP * (self.streamer is not None)
        )

    def _copies(self, taker: object, *arrays: NDArray[Any]) -> Any:
        """transformers' own classes need torch's tensors, whatever came in."""
        theirs = any(base.__module__.startswith("transformers.") for base in type(taker).__mro__)
        copies = tuple(array.copy() for array in arrays)
        return to_torch(copies) if self.torch or (theirs and "torch" in sys.modules) else copies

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
        sequences = np.hstack([self.prefix.repeat(event.rows // len(self.prefix), 0), new])
        scores = _native.view(event.scores, event.rows, event.vocabulary)
        if event.kind == _native.LOGITS:
            for processor in self.logits_processor:
                changed = _arguments.to_numpy(processor(*self._copies(processor, sequences, scores)))
                if changed.shape != scores.shape:
                    raise ValueError(f"a logits processor gave shape {changed.shape}, not {scores.shape}")
                scores[:] = changed
        else:
            stop = _native.view(event.stop, event.rows)
            for criterion in self.stopping_criteria:
                stop |= _arguments.to_numpy(criterion(*self._copies(criterion, sequences, scores))).astype(
                    bool
                )


def _native_options(settings: dict[str, Any], prefix_length: int) -> dict[str, Any]:
    for whole, new in ("max_length", "max_new_tokens"), ("min_length", "min_new_tokens"):
        if whole in settings:
            length = settings.pop(whole)
            if whole == "max_length" and new not in settings and length <= prefix_length:
                raise ValueError(f"max_length is {length}, but the input already has {prefix_length} tokens")
            settings.setdefault(new, max(length - prefix_length, 0))
    # Drawn from numpy, so that np.random.seed and transformers.set_seed make a program repeatable.
    options = {"max_new_tokens": _DEFAULT_NEW_TOKENS, "seed": np.random.randint(2**62)}
    for name, value in settings.items():
        if name in _SAME_NAME or name in _RENAMED:
            options[_RENAMED.get(name, name)] = value
        elif name not in _WITHOUT_EFFECT and value is not False:
            raise ValueError(f"generate() cannot honour {name}")
    return options


def generate(
    model: _native.Handle,
    defaults: Mapping[str, Any],
    start_token: int | None,
    input_ids: Any,
    *,
    attention_mask: Any = None,
    generation_config: Any = None,
    logits_processor: Sequence[Callable[..., Any]] | None = None,
    stopping_criteria: Sequence[Callable[..., Any]] | None = None,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    """`defaults` are the model's own settings; `start_token` is that of an encoder-decoder."""
    if hasattr(generation_config, "to_diff_dict"):
        generation_config = generation_config.to_diff_dict()
    given = [*(generation_config or {}).items(), *arguments.items()]
    settings = {name: value for name, value in given if value is not None}
    as_dict = settings.pop("return_dict_in_generate", False)
    if settings.get("decoder_start_token_id", start_token) == start_token:
        settings.pop("decoder_start_token_id", None)

    known = {**defaults, **settings}
    pad = known.get("pad_token_id")
    ends = np.ravel(known.get("eos_token_id", [])).tolist()
    prompts = Padded(input_ids, attention_mask)
    if attention_mask is None and pad is not None and pad not in ends:
        prompts = Padded(input_ids, prompts.ids != pad)
    prefix = (
        prompts.ids.astype(np.int64) if start_token is None else np.full((len(prompts.ids), 1), start_token)
    )
    options = _native_options(settings, prefix.shape[1])

    hooks = _Hooks(prefix, is_torch(input_ids), logits_processor or (), stopping_criteria or (), streamer)
    try:
        hooks.stream(prefix.repeat(options.get("n", 1), 0))
        batch = _arguments.sequences(prompts.rows(), "input_ids")
        completions = _native.Result(
            "generate_tokens",
            model,
            *batch,
            _arguments.to_json(options),
            hooks.events(),
            _native.Listener(hooks),
        ).json()
    finally:
        if streamer is not None:
            streamer.end()

    beams = known.get("num_beams", 1) > 1
    if pad is None or (beams and pad == 0):  # transformers' beam search takes 0 for no pad token
        pad = ends[0] if ends else 0
    longest = max(len(completion["tokens"]) for completion in completions)
    new = np.full((len(completions), longest), pad, np.int64)
    for row, completion in zip(new, completions, strict=True):
        row[: len(completion["tokens"])] = completion["tokens"]
    output = {"sequences": np.hstack([prefix.repeat(len(new) // len(prefix), 0), new])}
    if beams:
        output["sequences_scores"] = np.array([completion["score"] for completion in completions], np.float32)
    if hooks.torch:
        output = {name: to_torch(array) for name, array in output.items()}
    return ModelOutput(output) if as_dict else output["sequences"]
