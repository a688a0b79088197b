from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from . import _arguments, _native
from .loading import download_listener, reference

Messages = Sequence[Mapping[str, Any]]


class Tokenizer:
    """Text to ids and back, as transformers' AutoTokenizer does. It loads no weights."""

    def __init__(self, model_path: _arguments.Name, *, _handle: _native.Handle | None = None) -> None:
        self.model_path = reference(model_path)
        self._handle = _handle or _native.Handle(
            "tokenizer", "tokenizer_load", _arguments.path(model_path), download_listener()
        )

    def _tokenize(
        self, text: str, text_pair: str | None, special: bool, max_length: int | None
    ) -> _native.Result:
        texts = _arguments.texts([text] if text_pair is None else [text, text_pair])
        return _native.Result("tokenize", self._handle, *texts, special, min(max_length or 0, 2**31 - 1))

    def encode(
        self,
        text: str,
        text_pair: str | None = None,
        add_special_tokens: bool = True,
        max_length: int | None = None,
    ) -> list[int]:
        """With `max_length`, the longer text loses tokens until the result fits."""
        return self._tokenize(text, text_pair, add_special_tokens, max_length).tokens()

    def __call__(
        self,
        text: str,
        text_pair: str | None = None,
        add_special_tokens: bool = True,
        max_length: int | None = None,
    ) -> dict[str, list[int]]:
        """As encode, but with token types."""
        result = self._tokenize(text, text_pair, add_special_tokens, max_length)
        return {"input_ids": result.tokens(0), "token_type_ids": result.tokens(1)}

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        tokens = _arguments.ids(ids, "ids")
        return _native.Result(
            "detokenize", self._handle, tokens.ctypes, len(tokens), skip_special_tokens
        ).text()

    def decode_stream(self, ids: Iterable[int], skip_special_tokens: bool = True) -> Iterator[str]:
        """A piece for each id, then what was held back. They join to decode(ids)."""
        decoder = _native.Handle("decoder", "decoder_new", self._handle, skip_special_tokens)
        for token in ids:
            yield _native.Result("decoder_push", decoder, int(_arguments.ids([token], "ids")[0])).text()
        yield _native.Result("decoder_finish", decoder).text()

    def apply_chat_template(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        """The text that transformers gives with tokenize=False."""
        for name in "tokenize", "chat_template", "return_dict", "return_tensors", "truncation", "padding":
            if variables.pop(name, None):
                raise ValueError(f"apply_chat_template cannot honour {name}")
        options = {"tools": tools, "variables": variables, "continue_final_message": continue_final_message}
        texts = map(_arguments.to_json, (messages, options))
        return _native.Result("apply_chat_template", self._handle, *texts, add_generation_prompt).text()

    def __len__(self) -> int:
        return int(_native.function("tokenizer_size")(self._handle))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model_path,)
