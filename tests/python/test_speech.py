"""Whisper on seeded random models, audio files, and the fronts. test_speech_published.py has real speech."""

import json
import pickle
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gates
import plancha
import speech_models
from plancha import _arguments, _native
from speech_models import RATE, WINDOW, chirps, convert, features, first_window, wav

# A random model is never sure of anything.
PLAIN = {"fallback": False, "no_speech_threshold": 1}
PLAIN_FLAGS = ("--no-fallback", "--no-speech-threshold", 1, "--device", "cpu")


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return speech_models.make(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def transcriber(whisper):
    return plancha.Transcriber(whisper.folder, device="cpu", dtype="float32")


def opening(transcript):
    return [it for it in transcript.segments if it["window_start"] == 0]


def assert_same_segments(transcript, theirs, tokenizer):
    ours = opening(transcript)
    if len(theirs) == 1:  # transformers then drops the first timestamp, or ends at it
        theirs = [(ours[0]["start"], ours[0]["end"], theirs[0][2])]
    theirs = [it for it in theirs if tokenizer.decode(it[2]).strip()]
    assert [it["tokens"] for it in ours] == [tokens for *_, tokens in theirs]
    np.testing.assert_allclose([(it["start"], it["end"]) for it in ours], [it[:2] for it in theirs])


def logits(transcriber, frames, tokens):
    inputs = _arguments.to_json([{"embeddings": "frames", "decoder_tokens": tokens}])
    arrays = _arguments.arrays({"frames": frames[0].T})
    result = _native.Result("forward_with", transcriber._handle, inputs, *arrays, 0, _native.Listener())
    return result.matrix(result.json()[0]["logits"])


@pytest.mark.slow_on_vulkan
@pytest.mark.parametrize("bands", [80, 128])
def test_gates_at_either_size(tmp_path, device, bands):
    shape = {"d_model": 64, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    _, model, _ = speech_models.make(tmp_path, num_mel_bins=bands, **(shape if bands == 128 else {}))
    frames, tokens = features(chirps(), bands), list(range(5, 45))
    oracle = model(frames, decoder_input_ids=torch.tensor([tokens])).logits[0]
    rounded = model.bfloat16()(frames.bfloat16(), decoder_input_ids=torch.tensor([tokens])).logits[0]

    def ours(**options):
        return logits(plancha.Transcriber(tmp_path, device=device, **options), frames, tokens)

    gates.assert_float32(ours(dtype="float32"), oracle)
    gates.assert_like_bfloat16(ours(), oracle, rounded)
    if bands == 128:
        gates.assert_like_bfloat16(ours(quantize="q8_0"), oracle, rounded, quantised=True)


@pytest.mark.slow_on_vulkan(("vulkan",))
def test_a_batch_follows_the_timestamp_rules(whisper, device):
    """On a GPU, steps are queued ahead, and some turn out to have expected the wrong kind of token."""
    transcriber = plancha.Transcriber(whisper.folder, device=device, dtype="float32")
    sounds = [chirps(seed=seed) for seed in range(3)]
    segments = 0
    for sound, ours in zip(sounds, transcriber.transcribe_batch(sounds, **PLAIN), strict=True):
        theirs, _ = first_window(whisper.model, sound, task="transcribe")
        assert_same_segments(ours, theirs, whisper.tokenizer)
        segments += len(theirs)
    assert segments > len(sounds)


def test_language_task_prompt_and_scores(whisper, transcriber):
    model, sound = whisper.model, chirps(seed=4)
    detected = whisper.tokenizer.decode(model.detect_language(features(sound))[0])
    for prompt in ("", "Zoë <|translate|>"):
        assert f"<|{transcriber.transcribe(sound, prompt=prompt, **PLAIN).language}|>" == detected

    prompt = [model.generation_config.prev_sot_token_id, *whisper.tokenizer.encode(" Zoë")]
    steps = []
    theirs, _ = first_window(
        model,
        sound,
        language="es",
        task="translate",
        prompt_ids=torch.tensor(prompt),
        logits_processor=[lambda _, scores: steps.append(scores) or scores],
    )
    ours = transcriber.transcribe(sound, language="Spanish", translate=True, prompt="Zoë", **PLAIN)
    assert_same_segments(ours, theirs, whisper.tokenizer)
    gates.assert_float32(
        [opening(ours)[0]["avg_logprob"]], [torch.cat(steps).log_softmax(-1).max(-1).values.mean()]
    )


def test_an_english_only_model(tmp_path):
    _, model, tokenizer = speech_models.make(tmp_path, multilingual=False)
    transcriber = plancha.Transcriber(tmp_path, device="cpu", dtype="float32")
    ours = transcriber.transcribe(chirps(), **PLAIN)
    assert_same_segments(ours, first_window(model, chirps())[0], tokenizer)
    assert ours.language == "en"
    with pytest.raises(ValueError, match="cannot translate"):
        transcriber.transcribe(chirps(), translate=True)
    with pytest.raises(ValueError, match="'es' is not one of this model's"):
        transcriber.transcribe(chirps(), language="es")


def test_word_times_are_those_of_transformers(whisper, transcriber):
    for sound in (chirps(seed=seed) for seed in range(20)):
        _, result = first_window(whisper.model, sound, task="transcribe", return_token_timestamps=True)
        if 20 < len(result["segments"][0][0]["result"]["sequences"]) < 48:  # it came to an end
            break
    theirs = []
    for segment in result["segments"][0]:
        times = segment["token_timestamps"].tolist()
        for index, token in enumerate(whisper.tokenizer.convert_ids_to_tokens(segment["tokens"][1:-1])):
            if token and token.startswith("Ġ") and len(token) > 1:
                theirs.append((token[1:], round(times[index], 2)))
    ours = transcriber.transcribe(sound, word_timestamps=True, **PLAIN)
    starts = [(it["word"][:2], round(it["start"], 2)) for each in opening(ours) for it in each["words"]]
    assert len(theirs) > 2
    assert set(theirs) <= set(starts)


@pytest.mark.parametrize("seconds", [0.003, 0.7, 1.5])
def test_mel_features(transcriber, seconds):
    sound = chirps(seconds) + np.random.default_rng(0).normal(0, 1e-3, round(seconds * RATE)).astype("f")
    np.testing.assert_allclose(transcriber.features(sound), features(sound)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("rate", "width"), [(8000, 2), (22050, 3), (48000, 4)])
def test_rates_widths_and_a_silent_channel(transcriber, rate, width):
    sound = chirps(1.4, rate=rate) * np.hanning(round(1.4 * rate))
    stereo = wav(np.stack([np.zeros_like(sound), sound], 1), rate, width)
    theirs = features((chirps(1.4) / 2 * np.hanning(round(1.4 * RATE))).astype("f"))[0]
    assert np.abs(transcriber.features(stereo) - theirs.numpy()).mean() < 1e-3
    assert transcriber.transcribe(stereo, **PLAIN).duration == pytest.approx(1.4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "a.flac",
        "a.ogg",
        "a.opus",
        "a.mp3",
        "a.m4a",
        "a.webm",
        "a.wav -c:a pcm_f32le",
        "a.mp3 -q:a 2 -write_xing 0",
    ],
)
def test_containers_as_files_and_as_bytes(transcriber, tmp_path, name):
    name, *options = name.split()
    sound = np.concatenate([chirps(12), np.zeros(8 * RATE)])
    path = convert(wav(sound), tmp_path / f"-x:{name}", *options)
    ours = transcriber.transcribe(path, **PLAIN)
    assert ours.duration == pytest.approx(20, abs=0.15)
    assert ours == transcriber.transcribe(path.read_bytes(), **PLAIN)
    assert np.corrcoef(transcriber.features(path).mean(1), features(chirps())[0].mean(1))[0, 1] > 0.8


@pytest.mark.slow
def test_mp3_files_that_are_joined_are_read_to_the_end(transcriber, tmp_path):
    part = convert(
        wav(chirps(2)), tmp_path / "a.mp3", "-write_id3v1", "1", "-metadata", "title=A"
    ).read_bytes()
    assert transcriber.transcribe(part * 3, **PLAIN).duration == pytest.approx(6, abs=0.3)


def test_a_playlist_opens_nothing(transcriber, tmp_path, monkeypatch):
    convert(wav(chirps()), tmp_path / "private.aac")
    monkeypatch.chdir(tmp_path)
    assert transcriber.transcribe("private.aac", **PLAIN).duration > 1
    for playlist in (
        "ffconcat version 1.0\nfile private.aac\n",
        f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nfile:{tmp_path}/private.aac\n#EXT-X-ENDLIST\n",
    ):
        (tmp_path / "list.m3u8").write_text(playlist)
        for audio in (playlist.encode(), "list.m3u8"):
            with pytest.raises(ValueError, match="is not audio"):
                transcriber.transcribe(audio)


def test_silence_is_empty_and_costs_no_step(transcriber):
    steps = transcriber.info()["metrics"]["steps"]
    for audio, seconds in ((np.zeros(7 * RATE), 7), (wav(np.zeros(0)), 0), (np.zeros(0), 0)):
        assert transcriber.transcribe(audio) == {
            "text": "",
            "language": "",
            "duration": seconds,
            "segments": [],
        }
    assert transcriber.info()["metrics"]["steps"] == steps


def test_bad_audio_and_options_are_named(transcriber, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    slow = bytearray(wav(chirps()))
    slow[24:28] = struct.pack("<I", 1)
    endless = b"fLaC\x80\0\0\x22" + struct.pack(
        ">HH6xQ16x", 4096, 4096, RATE << 44 | 15 << 36 | 13 * 3600 * RATE
    )
    for audio, options, cause in (
        (b"", {}, "is empty"),
        (b"not a sound", {}, "without an ffmpeg on PATH"),
        (wav(chirps())[:30], {}, "cannot be read"),
        (bytes(slow), {}, "1 samples a second"),
        (endless, {}, "limit of 12 hours"),
        (np.array([0, np.nan]), {}, "not finite"),
        (np.zeros((2, 9)), {}, "one channel"),
        (chirps(), {"language": "klingon"}, "'klingon' is not one of this model's: en, es, ja"),
        (chirps(), {"temperature": -1}, "temperature"),
        (chirps(), {"beams": 5}, "unknown option beams"),
    ):
        with pytest.raises(ValueError, match=cause):
            transcriber.transcribe(audio, **options)
    with pytest.raises(FileNotFoundError, match=r"gone\.wav"):
        transcriber.transcribe_batch([chirps(), tmp_path / "gone.wav"])


def test_a_window_that_loops_is_retried(transcriber):
    """By a threshold that only some of a random model's attempts meet."""
    lenient = {"logprob_threshold": -99, "no_speech_threshold": 1}
    greedy = opening(transcriber.transcribe(chirps(), **PLAIN))[0]
    threshold = greedy["compression_ratio"] - 0.01
    retried = transcriber.transcribe(chirps(), compression_ratio_threshold=threshold, **lenient)
    assert opening(retried)[0]["temperature"] > 0
    assert opening(retried)[0]["compression_ratio"] <= threshold
    assert retried == transcriber.transcribe(chirps(), compression_ratio_threshold=threshold, **lenient)


def test_calls_share_steps_and_times_rise(transcriber):
    sounds = [np.concatenate([np.zeros(WINDOW, "f"), chirps(3, seed)]) for seed in range(4)]
    alone = [pickle.loads(pickle.dumps(transcriber.transcribe(sound, **PLAIN))) for sound in sounds]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda sound: transcriber.transcribe(sound, **PLAIN), sounds))
    assert [it.text for it in together] == [it.text for it in alone]
    times = [time for it in alone[0].segments for time in (it["start"], it["end"])]
    assert times == sorted(times)
    assert 1.5 <= times[0] < times[-1] <= 4.5


def test_the_command(whisper, transcriber, run, refusal, tmp_path):
    files = [tmp_path / name for name in ("a.wav", "bad.wav", "b.wav")]
    for seed, file in enumerate(files):
        file.write_bytes(b"" if "bad" in file.name else wav(chirps(2, seed)))
    first, last = transcriber.transcribe_batch(files[::2], **PLAIN)
    command = ("transcribe", whisper.folder, "--dtype", "float32", *PLAIN_FLAGS)
    assert run(*command, files[0]).stdout == first.format("txt").replace("\r", "\n")
    result = run(*command, *files, "--json", check=False)
    assert [json.loads(line)["text"] for line in result.stdout.split("\n")[:-1]] == [first.text, last.text]
    assert result.returncode == 1
    assert "bad.wav is empty" in result.stderr
    run(*command, *files[::2], "--format", "srt", "-o", tmp_path / "out")
    assert (tmp_path / "out/b.srt").read_bytes().decode() == last.format("srt")

    cues = first.format("vtt").split("\n\n")[1:-1]
    assert len(cues) == len(first.segments)
    assert cues[0].startswith(f"00:00:{first.segments[0]['start']:06.3f} --> ")
    assert first.format("srt").startswith("1\n00:00:00,")
    assert not any(set(cue.split("\n")[1]) & set("<>") for cue in cues)
    assert "need --output-dir" in refusal(*command, *files, "--format", "vtt")
    assert "Try 'plancha transcribe" in refusal("generate", whisper.folder, "Hello")


def test_openai_endpoints(whisper, transcriber, command):
    import openai

    from serving import serve

    sound = wav(chirps(2))
    ours = transcriber.transcribe(sound, word_timestamps=True, language="es", prompt="Zoë", **PLAIN)
    arguments = (whisper.folder, "--name", "whisper-1", "--dtype", "float32", "--max-body", "1MB")
    with serve(command, *arguments, device="cpu") as server:
        audio = server.client.audio
        request = {"model": "whisper-1", "file": ("a.wav", sound), "prompt": "Zoë", "extra_body": PLAIN}

        def create(**fields):
            return audio.transcriptions.create(**(request | {"language": "es"} | fields))

        assert create().text == ours.text
        assert create(response_format="vtt") == ours.format("vtt")
        verbose = create(response_format="verbose_json", timestamp_granularities=["word", "segment"])
        assert (verbose.language, verbose.duration) == ("spanish", 2)
        assert [it.end for it in verbose.segments] == pytest.approx([it["end"] for it in ours.segments])
        assert [it.word for it in verbose.words] == [
            it["word"] for each in ours.segments for it in each["words"]
        ]
        *deltas, done = create(stream=True)
        assert "".join(it.delta for it in deltas).strip() == done.text == ours.text
        translated = transcriber.transcribe(sound, translate=True, prompt="Zoë", **PLAIN)
        assert audio.translations.create(**request).text == translated.text

        for fields, cause in (
            ({"file": b"RIFF and no more"}, "the file"),
            ({"language": "xx"}, "'xx' is not one"),
            ({"temperature": 9}, "temperature"),
            ({"include": ["logprobs"]}, "'include' is not supported"),
            ({"response_format": "diarized_json"}, "response_format"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                create(**fields)
        headers = {"Content-Type": "multipart/form-data; boundary=x", "Content-Length": str(2 << 20)}
        assert server.request("/v1/audio/transcriptions", b"--x", headers).status == 413
        assert "must be a form" in server.request("/v1/audio/transcriptions", {"file": "a"}).text
        assert create().text == ours.text
