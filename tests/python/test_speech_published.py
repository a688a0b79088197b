"""Published Whisper models on synthesised speech."""

import difflib
import functools
import json
import os
import re
import subprocess

import numpy as np
import pytest
import torch
import transformers

import plancha
from speech_models import RATE, convert, spoken, wav

pytestmark = pytest.mark.slow
TINY, SMALL = "openai/whisper-tiny", "openai/whisper-small"
DEVICE = os.environ.get("PLANCHA_TEST_DEVICE", "cpu").split(",")[0]
SHORT = "The weather is very nice today. We are going to the park with the children."
PLACES = re.findall(
    r"\w+",
    "kitchen garden office station market library hospital school river forest mountain village airport "
    "museum theater restaurant university church factory hotel castle island desert",
)


@functools.cache
def load(name):
    return plancha.Transcriber(name, device=DEVICE)


def words(text):
    return re.findall(r"\w+", text.lower())


@torch.no_grad()
def their_text(name, samples):
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
    inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
    tokens = model.generate(**inputs, task="transcribe", return_timestamps=True)
    return processor.batch_decode(tokens, skip_special_tokens=True)[0]


def every_13_seconds():
    sound = np.zeros(300 * RATE, np.float32)
    for index, place in enumerate(PLACES):
        sentence = spoken(f"Yesterday my brother walked to the {place} with his friends.")
        sound[13 * RATE * index :][: len(sentence)] = sentence
    return sound


@pytest.mark.parametrize("name", [TINY, SMALL])
def test_short_speech(name):
    ours = load(name).transcribe(spoken(SHORT), word_timestamps=True)
    assert words(ours.text) == words(their_text(name, spoken(SHORT)))
    assert words(ours.text)[-13:] == words(SHORT)[-13:]
    timed = [word for segment in ours.segments for word in segment["words"]]
    assert [it["word"] for it in timed] == ours.text.split()
    first_sentence = len(spoken(SHORT.split(".")[0] + ".")) / RATE
    assert timed[-9]["start"] == pytest.approx(first_sentence, abs=0.5)


@pytest.mark.parametrize("name", [TINY, SMALL])
def test_five_minutes(name):
    sound = every_13_seconds()
    ours = load(name).transcribe(sound)
    theirs = words(their_text(name, sound))
    assert words(ours.text) in (theirs, theirs[:-1])  # transformers may invent a word for the last silence
    ends = [it["end"] for it in ours.segments if "friends" in it["text"]]
    assert len(ends) == len(PLACES)
    for index, end in enumerate(ends):
        assert 13 * index + 2 < end < 13 * index + 17


def test_counting_with_no_pause():
    def said(number):
        loud = np.flatnonzero(np.abs(samples := spoken(f"{number},")) > 0.02)
        return samples[loud[0] : loud[-1]]

    sound = np.concatenate([said(number) for number in range(21, 81)])
    assert len(sound) > 45 * RATE
    assert re.findall(r"\d+", load(SMALL).transcribe(sound).text) == list(map(str, range(21, 81)))


def test_speech_after_a_long_hum():
    time = np.arange(70 * RATE) / RATE
    hum = 0.05 * (np.sin(2 * np.pi * 60 * time) + 0.5 * np.sin(2 * np.pi * 120 * time))
    last = "Thank you for calling the library, and have a good evening."
    ours = load(TINY).transcribe(np.concatenate([spoken(SHORT), hum, spoken(last)]))
    assert "park with the children" in ours.text
    assert words(ours.text)[-4:] == words(last)[-4:]
    assert len(words(ours.text)) < len(words(SHORT + last)) + 10


def test_faint_noise_is_silent():
    assert load(TINY).transcribe(np.random.default_rng(0).normal(0, 1e-3, 7 * RATE)).text == ""


def test_spanish_is_detected_and_not_translated():
    sound = spoken("Buenos días. Mañana vamos a la playa con toda la familia.", "es")
    ours = load(TINY).transcribe(sound)
    assert ours.language == "es"
    assert words(ours.text) == words(their_text(TINY, sound))
    assert "familia" in ours.text
    assert "family" in load(TINY).transcribe(sound, translate=True).text


def test_files_of_any_rate_and_width_give_the_same_words(tmp_path):
    kinds = ["-ar 8000", "-ar 22050 -c:a pcm_s24le", "-ar 48000 -c:a pcm_f32le", "-af pan=stereo|c1=c0"]
    files = [convert(wav(spoken(SHORT)), tmp_path / f"{i}.wav", *it.split()) for i, it in enumerate(kinds)]
    assert [words(it.text) for it in load(TINY).transcribe_batch(files)] == [words(SHORT)] * len(kinds)


def test_quantised():
    ours = plancha.Transcriber(TINY, device=DEVICE, quantize="q4_k_m").transcribe(spoken(SHORT))
    assert difflib.SequenceMatcher(None, words(ours.text), words(SHORT)).ratio() > 0.9


def test_an_hour_needs_the_memory_of_five_minutes(command, tmp_path):
    """Speech fills the cache in both, and the rest is silent so that the test is quick."""

    def peak_bytes(minutes):
        sound = np.zeros(minutes * 60 * 22050, np.int16)
        for start in range(0, 300, 25):
            sound[start * 22050 :][: len(speech)] = speech
        header = wav(np.zeros(1), 22050)[:40] + sound.nbytes.to_bytes(4, "little")
        (path := tmp_path / "long.wav").write_bytes(header + sound.tobytes())
        del sound
        script = '"$@" >&2 & while grep VmHWM /proc/$!/status; do sleep 0.05; done'
        arguments = [command, "transcribe", TINY, path, "--json", "--no-fallback", "--device", DEVICE]
        result = subprocess.run(["sh", "-c", script, "sh", *arguments], capture_output=True, text=True)
        assert json.loads(result.stderr.splitlines()[-1])["duration"] == minutes * 60
        return int(result.stdout.split()[-2]) * 1024

    speech = (spoken("Good morning.") * 32767).astype(np.int16)
    assert peak_bytes(60) < peak_bytes(5) + (24 << 20)
