from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from . import _arguments, _images, _native
from .loading import Loaded
from .options import GenerateOptions
from .tokenizer import Messages, Tokenizer

if TYPE_CHECKING:
    from typing_extensions import Unpack

_WAIT_MILLISECONDS = 100  # Python sees Ctrl-C between waits


class ChatOptions(GenerateOptions, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str  # "auto", "none", "required", or a tool's name
    parallel_tool_calls: bool
    allowed_tools: Sequence[str] | None  # the names of those to offer
    continue_final_message: bool
    variables: Mapping[str, Any] | None  # for the template, such as {"enable_thinking": False}


class Completion(str):
    """The text of a reply, or of a streamed piece, with what else is known of it."""

    tokens: list[int]
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    reasoning: str
    tool_calls: list[dict[str, Any]]  # index, id, name, and arguments as JSON text
    logprobs: list[dict[str, Any]]  # a token each: `chosen` and `alternatives`
    prompt_tokens: int
    cached_tokens: int
    score: float  # of a beam


Pieces = Generator[Completion, None, None]


def _completions(result: _native.Result) -> list[Completion]:
    completions = []
    for fields in result.json():
        del fields["index"]  # str.index stays a method
        completions.append(Completion(fields.pop("content")))
        vars(completions[-1]).update(fields)
    return completions


def _collect(stream: _native.Handle) -> list[Completion]:
    return _completions(_native.Result("stream_collect", stream, _native.Listener()))


def _pieces(stream: _native.Handle) -> Pieces:
    while not _native.EXIT.call(_native.function("stream_done"), stream):
        if piece := _native.Result("stream_next", stream, _WAIT_MILLISECONDS):
            yield from _completions(piece)


class LLM(Loaded):
    """A decoder or an encoder-decoder. Closing or dropping a stream cancels its work."""

    _kind = _native.LLM

    @property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(
            self.model_path, _handle=_native.Handle("tokenizer", "model_tokenizer", self._handle)
        )

    def _start(self, function: str, *inputs: Any, options: Mapping[str, Any]) -> _native.Handle:
        if "n" in options:
            raise TypeError("for several completions, repeat the prompt in a list instead of giving n")
        if isinstance(schema := options.get("json_schema"), type):
            from ._schemas import schema_of  # needs pydantic

            options = {**options, "json_schema": schema_of(schema)}
        return _native.Handle("stream", function, self._handle, *inputs, _arguments.to_json(options))

    @overload
    def generate(
        self, prompt: str, *, stream: Literal[True], **options: Unpack[GenerateOptions]
    ) -> Pieces: ...
    @overload
    def generate(
        self, prompt: str, *, stream: Literal[False] = False, **options: Unpack[GenerateOptions]
    ) -> Completion: ...
    @overload
    def generate(self, prompt: list[str], **options: Unpack[GenerateOptions]) -> list[Completion]: ...
    def generate(self, prompt: str | list[str], *, stream: bool = False, **options: Any) -> Any:
        """Continues a text, or each of a list, as it stands. The result leaves the prompt out."""
        single = isinstance(prompt, str)
        if stream and not single:
            raise ValueError("stream=True takes one prompt")
        prompts = _arguments.texts([prompt] if isinstance(prompt, str) else prompt)
        if stream:
            return _pieces(self._start("generate", *prompts, options=options))
        completions = _collect(self._start("generate", *prompts, options=options))
        return completions[0] if single else completions

    @overload
    def chat(
        self, messages: str | Messages, *, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> Pieces: ...
    @overload
    def chat(
        self, messages: str | Messages, *, stream: Literal[False] = False, **options: Unpack[ChatOptions]
    ) -> Completion: ...
    @overload
    def chat(self, messages: list[Messages], **options: Unpack[ChatOptions]) -> list[Completion]: ...
    def chat(self, messages: Any, *, stream: bool = False, **options: Any) -> Any:
        """Replies to a user's text, to messages in OpenAI's shape, or to each of a list of conversations.

        A part {"type": "image", "image": ...} holds a path, a file's bytes, a PIL image or an RGB array.
        """
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if isinstance(messages, Mapping):
            raise TypeError("give a list of messages, not one")
        single = not (messages and isinstance(messages[0], list | tuple))
        if stream and not single:
            raise ValueError("stream=True takes one conversation")
        conversations = [messages] if single else messages
        streams = [
            self._start("chat_with", _arguments.to_json(each), *_images.table(images), options=options)
            for each, images in map(_images.taken_from, conversations)
        ]
        if stream:
            return _pieces(streams.pop())
        replies = [_collect(each)[0] for each in streams]
        return replies[0] if single else replies
