"""Speech to text."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from ctypes import POINTER, c_float
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import numpy as np

from . import _arguments, _native
from .loading import Loaded

if TYPE_CHECKING:
    from typing_extensions import Unpack

_FORMATS = ("txt", "srt", "vtt")


class TranscribeOptions(TypedDict, total=False):
    language: str | None  # such as "es" or "spanish"; by default detected
    translate: bool | None  # into English
    prompt: str | None
    word_timestamps: bool
    temperature: float
    fallback: bool
    compression_ratio_threshold: float
    logprob_threshold: float
    no_speech_threshold: float
    seed: int | None


class Transcript(dict[str, Any]):
    """`text`, `language`, `duration` and `segments`, as keys and as attributes."""

    text: str
    language: str
    duration: float
    segments: list[dict[str, Any]]  # start, end, text, tokens, words, and their window's scores

    def __init__(self, fields: Mapping[str, Any], files: Mapping[str, str]) -> None:
        super().__init__(fields)
        vars(self).update(fields)
        self._files = files

    def __str__(self) -> str:
        return self.text

    def format(self, kind: Literal["txt", "srt", "vtt"]) -> str:
        """The text of such a file."""
        if kind not in _FORMATS:
            raise ValueError(f"the format must be txt, srt or vtt, not {kind!r}")
        return self._files[kind]


def _audio(audio: Any, sampling_rate: int) -> _native.Audio:
    if isinstance(audio, str | os.PathLike):
        return _native.Audio(path=_arguments.path(audio))
    if hasattr(audio, "read"):
        audio = audio.read()
    if isinstance(audio, bytes | bytearray | memoryview):
        data = bytes(audio)
        return _native.Audio(bytes=data, count=len(data))
    if isinstance(audio, Mapping):  # as datasets and transformers' pipeline have it
        audio, sampling_rate = audio["array" if "array" in audio else "raw"], audio["sampling_rate"]
    samples = _arguments.to_numpy(audio)
    if samples.dtype == np.int16:
        samples = samples / np.float32(32768)
    if samples.dtype.kind != "f":
        raise TypeError(f"samples must be floats or int16, not {samples.dtype}")
    if samples.ndim != 1:
        raise ValueError(f"samples must be of one channel, but their shape is {samples.shape}")
    if not 0 < sampling_rate < 2**31:
        raise ValueError(f"a sampling rate cannot be {sampling_rate}")
    pointer = np.ascontiguousarray(samples, np.float32).ctypes.data_as(POINTER(c_float))
    described = _native.Audio(samples=pointer, count=len(samples), sampling_rate=sampling_rate)
    described.owner = pointer
    return described


class Transcriber(Loaded):
    """Whisper. A recording is a path, a file's bytes, an open file, or one channel's samples."""

    _kind = _native.TRANSCRIBER

    def transcribe(
        self, audio: Any, *, sampling_rate: int = 16000, **options: Unpack[TranscribeOptions]
    ) -> Transcript:
        return self.transcribe_batch([audio], sampling_rate=sampling_rate, **options)[0]

    def transcribe_batch(
        self, audios: Iterable[Any], *, sampling_rate: int = 16000, **options: Unpack[TranscribeOptions]
    ) -> list[Transcript]:
        """Their windows run together."""
        described = [_audio(audio, sampling_rate) for audio in _arguments.listed(audios, "audios")]
        table = (_native.Audio * len(described))(*described)
        result = _native.Result(
            "transcribe", self._handle, table, len(table), _arguments.to_json(options), _native.Listener()
        )
        return [
            Transcript(fields, {kind: result.text(3 * index + i) for i, kind in enumerate(_FORMATS)})
            for index, fields in enumerate(result.json())
        ]

    def features(self, audio: Any, *, sampling_rate: int = 16000) -> _native.Floats:
        """The log-mel features of the first window, [bands, frames], as transformers' processor has them."""
        return _native.Result("audio_features", self._handle, _audio(audio, sampling_rate)).matrix().T
