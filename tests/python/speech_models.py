"""A seeded random Whisper with a window of a second and a half, and sounds to give it."""

import functools
import io
import shutil
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tiny_models import TinyModel, randomise

RATE = 16000
ROWS = 75
WINDOW = ROWS * 320
LANGUAGES = ("en", "es", "ja")
SPECIAL = ("endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe", "startoflm")
SPECIAL += ("startofprev", "nospeech", "notimestamps")


def make(folder, multilingual=True, **config):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *(f"Ġ{first}{second}" for first in "abcdefghijklmnop" for second in "abcdefghijklmno")]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in SPECIAL])
    ids = {name: len(words) + index for index, name in enumerate(SPECIAL)}
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids["endoftext"])
    ends["decoder_start_token_id"] = ids["startoftranscript"]
    shape = {
        "d_model": 54,
        "encoder_layers": 3,
        "decoder_layers": 2,
        "encoder_attention_heads": 3,
        "decoder_attention_heads": 3,
        "encoder_ffn_dim": 77,
        "decoder_ffn_dim": 61,
        "num_mel_bins": 80,
        "max_source_positions": ROWS,
        "max_target_positions": 48,
        "vocab_size": ids["notimestamps"] + ROWS + 2,
        "begin_suppress_tokens": None,
        "tie_word_embeddings": False,
    }
    model = randomise(
        transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**(shape | ends | config)))
    )
    # So that it says several segments and comes to an end. The state's first element is 1, and gives a bias.
    decoder, head = model.model.decoder, model.proj_out.weight.data
    decoder.embed_positions.weight.data *= 6
    decoder.layer_norm.weight[0], decoder.layer_norm.bias[0] = 0, 1
    head[: len(words) + 1] *= 1.7
    head[-ROWS - 1 :] *= 0.3
    head[-ROWS - 1 :, 0] = torch.linspace(1.6, 0, ROWS + 1)
    head[ids["endoftext"], 0] = 2
    model.generation_config = transformers.GenerationConfig(
        **ends,
        max_length=48,
        is_multilingual=multilingual,
        no_timestamps_token_id=ids["notimestamps"],
        prev_sot_token_id=ids["startofprev"],
        max_initial_timestamp_index=5,
        suppress_tokens=[3, 40, *range(ids["startoftranscript"], ids["notimestamps"])],
        alignment_heads=[[1, 2], [0, 1], [1, 0]],
    )
    if multilingual:
        model.generation_config.lang_to_id = {f"<|{code}|>": ids[code] for code in LANGUAGES}
        model.generation_config.task_to_id = {task: ids[task] for task in ("translate", "transcribe")}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return TinyModel(Path(folder), model, tokenizer)


def features(samples, bands=80, length=WINDOW):
    extractor = transformers.WhisperFeatureExtractor(feature_size=bands)
    return extractor(samples, sampling_rate=RATE, max_length=length, return_tensors="pt").input_features


def chirps(seconds=1.5, seed=0, rate=RATE):
    """The same sound at any rate."""
    time = np.arange(round(seconds * rate)) / rate
    tones = np.random.default_rng(seed).uniform((100, -300, 1), (3000, 300, 9), (12, 3))
    waves = [np.sin(2 * np.pi * time * (f + d * np.sin(time) / 9)) * np.sin(m * time) for f, d, m in tones]
    return np.mean(waves, 0).astype(np.float32)


def wav(samples, rate=RATE, width=2):
    """`samples` is [count] or [count, channels]."""
    levels = np.round(np.asarray(samples, np.float64) * (2 ** (8 * width - 1) - 1)).astype("<i4", order="C")
    with io.BytesIO() as file:
        with wave.open(file, "wb") as sound:
            sound.setparams((levels.shape[1] if levels.ndim == 2 else 1, width, rate, 0, "NONE", ""))
            sound.writeframes(levels.reshape(-1, 1).view(np.uint8)[:, :width].tobytes())
        return file.getvalue()


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def convert(data, path, *options):
    """A file's bytes, as ffmpeg writes them to a path with such options."""
    subprocess.run([program("ffmpeg"), "-v", "error", "-i", "-", *options, path], input=data, check=True)
    return path


@functools.cache
def _voice():
    piper = pytest.importorskip("piper", reason="piper-tts synthesises the speech")
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    *_, path = (hf_hub_download("rhasspy/piper-voices", name + ending) for ending in (".json", ""))
    return piper.PiperVoice.load(path), piper.SynthesisConfig(noise_scale=0, noise_w_scale=0)


@functools.cache
def spoken(text, language="en"):
    """English by a neural voice, and other languages by espeak-ng."""
    from scipy.signal import resample_poly

    if language == "en":
        voice, settings = _voice()
        samples = np.concatenate([it.audio_float_array for it in voice.synthesize(text, settings)])
    else:
        words = [program("espeak-ng"), "--stdout", "-v", language, "-s", "140", text]
        samples = (
            np.frombuffer(subprocess.run(words, capture_output=True, check=True).stdout[44:], "<i2") / 32768
        )
    return resample_poly(samples, 320, 441).astype(np.float32) * 0.8


@torch.no_grad()
def first_window(model, samples, **options):
    """transformers' (start, end, text tokens) of each segment that has text, and its whole result."""
    result = model.generate(
        features(samples, model.config.num_mel_bins),
        attention_mask=torch.ones(1, 2 * ROWS, dtype=torch.long),
        return_timestamps=True,
        return_segments=True,
        force_unique_generate_call=True,
        **options,
    )
    end = model.generation_config.eos_token_id
    segments = [
        (float(it["start"]), float(it["end"]), [token for token in it["tokens"].tolist() if token < end])
        for it in result["segments"][0]
    ]
    return segments, result
