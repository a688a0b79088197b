"""generate() of tiny random models against transformers'."""

import json

import numpy as np
import pytest
import torch
import transformers

import gates
import plancha
from oracle import assert_same_generation, edited, load
from tiny_models import DECODERS, random_ids

# Tied random tables make a model repeat its last token for ever.
UNTIED = {"tie_word_embeddings": False}
MANY_ENDS = list(range(2, 30))  # so that sequences end at different lengths


@pytest.fixture(scope="module")
def pair(tiny):
    """pair(family, device="cpu"): our model, the oracle and the tokenizer."""

    def make(family, device="cpu"):
        folder, oracle, tokenizer = tiny(family, **UNTIED)
        return load(folder, oracle, device=device), oracle, tokenizer

    return make


@pytest.mark.parametrize("family", [*DECODERS, "t5"])
@pytest.mark.slow_on_vulkan(["llama"])
def test_greedy_and_beams_on_a_padded_batch(pair, device, family):
    model, oracle, tokenizer = pair(family, device)
    side = "right" if family == "t5" else "left"
    texts = ["Hi", "A much longer prompt, which crosses from one page of the cache into the next one."]
    batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
    assert_same_generation(model, oracle, **batch)
    assert_same_generation(model, oracle, **batch, num_beams=3, max_new_tokens=12)
    assert model.info()["metrics"]["pages_in_use"] == 0


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": MANY_ENDS},
        {"eos_token_id": MANY_ENDS, "pad_token_id": 0, "min_new_tokens": 9},
        {"eos_token_id": MANY_ENDS, "min_length": 15},
        {"max_new_tokens": None, "max_length": 19},
        {"max_new_tokens": 1},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.5},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 0.3},
        {"no_repeat_ngram_size": 3, "repetition_penalty": 0.3},
        {"num_beams": 4, "num_return_sequences": 3},
        {"num_beams": 3, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"num_beams": 2, "eos_token_id": MANY_ENDS, "min_new_tokens": 6},
        *(
            {"num_beams": 4, "num_return_sequences": 4, "eos_token_id": MANY_ENDS} | ending
            for ending in (
                {},
                {"early_stopping": True},
                {"early_stopping": "never"},
                {"length_penalty": 0.0},
                {"length_penalty": -1.0},
                {"length_penalty": 2.0, "early_stopping": "never"},
            )
        ),
    ],
    ids=lambda options: str(options).replace(str(MANY_ENDS), "many"),
)
def test_options(pair, family, options):
    model, oracle, _ = pair(family)
    assert_same_generation(model, oracle, random_ids(3, 11), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.3, "top_k": 0},
        {"temperature": 1.0, "top_k": 5},
        {"temperature": 0.4, "top_k": 0, "top_p": 0.5},
        {"temperature": 0.8, "top_k": 30, "top_p": 0.7, "min_p": 0.4, "repetition_penalty": 0.6},
        {"temperature": 2.0},  # transformers' default top_k is 50
    ],
    ids=str,
)
@pytest.mark.slow_on_vulkan
def test_samples_follow_transformers_distribution(pair, device, options):
    model, oracle, _ = pair("llama", device)
    ids, draws = random_ids(1, 7), 1000
    theirs = oracle.generate(
        ids, max_new_tokens=1, do_sample=True, output_scores=True, return_dict_in_generate=True, **options
    )
    expected = theirs.scores[0][0].softmax(0).numpy() * draws
    sampled = model.generate(ids.numpy(), max_new_tokens=1, num_return_sequences=draws, seed=1, **options)
    counts = np.bincount(sampled[:, -1], minlength=len(expected))
    assert not counts[expected == 0].any()
    common = expected > 10
    chi_squared = ((counts - expected)[common] ** 2 / expected[common]).sum()
    assert chi_squared < common.sum() + 5 * np.sqrt(2 * common.sum())


def test_seeds(pair):
    model, ids = pair("llama")[0], random_ids(1, 7).numpy()

    def sample(**options):
        return model.generate(ids, 20, 1.0, 0, min_new_tokens=20, **options).tolist()

    assert sample(seed=3) == sample(seed=3) != sample(seed=4)
    np.random.seed(0)
    first, second = sample(), sample()
    np.random.seed(0)
    assert first == sample() != second


def test_defaults(tiny, tmp_path):
    folder, oracle, _ = tiny("llama", **UNTIED)
    folder, ids = edited(folder, tmp_path), random_ids(1, 7)
    settings = {
        "repetition_penalty": 0.5,
        "no_repeat_ngram_size": 2,
        "eos_token_id": [2],
        "min_new_tokens": 50,
    }
    (folder / "generation_config.json").write_text(json.dumps(settings))
    model, oracle = load(folder, oracle, device="cpu"), type(oracle).from_pretrained(folder)
    assert model.generate(ids).shape == (1, 7 + 50)
    assert_same_generation(model, oracle, ids, max_new_tokens=50)
    config = transformers.GenerationConfig(max_new_tokens=9, min_new_tokens=0, repetition_penalty=2.0)
    assert (
        model.generate(ids, generation_config=config).tolist()
        == oracle.generate(ids, generation_config=config).tolist()
    )


def test_padding_is_inferred_without_a_mask(pair):
    model, oracle, tokenizer = pair("gpt2")
    ids = tokenizer(
        ["Hi", "A longer prompt"], padding=True, padding_side="left", return_tensors="pt"
    ).input_ids
    assert_same_generation(model, oracle, ids)


class AddsByHistory(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.scatter_add(1, input_ids.sum(1, keepdim=True) % 300, torch.full_like(scores, 2.5))


class StopsAtMultiplesOfSeven(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return input_ids[:, -1] % 7 == 0


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("beams", [1, 3])
def test_logits_processor_and_stopping_criteria(pair, family, beams):
    model, oracle, _ = pair(family)
    processors = transformers.LogitsProcessorList([AddsByHistory()])
    criteria = transformers.StoppingCriteriaList([StopsAtMultiplesOfSeven()])
    assert_same_generation(model, oracle, random_ids(2, 7), num_beams=beams, logits_processor=processors)
    assert_same_generation(model, oracle, random_ids(2, 7), num_beams=beams, stopping_criteria=criteria)


def assert_same_steps(ours, theirs):
    ours, theirs = torch.stack(ours), torch.stack(theirs)
    assert torch.equal(ours.isfinite(), theirs.isfinite())
    gates.assert_float32(ours[ours.isfinite()], theirs[theirs.isfinite()])


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5, "min_new_tokens": 2},
        {"num_beams": 3, "num_return_sequences": 2, "no_repeat_ngram_size": 1},
        {"num_beams": 2, "early_stopping": True},
    ],
    ids=str,
)
def test_scores_and_logits_of_each_step(pair, family, options):
    model, oracle, _ = pair(family)
    options = options | {"max_new_tokens": 14, "eos_token_id": MANY_ENDS, "return_dict_in_generate": True}
    ours, theirs = (
        it.generate(random_ids(3, 6), output_scores=True, output_logits=True, **options)
        for it in (model, oracle)
    )
    assert (type(ours), ours.sequences.tolist()) == (type(theirs), theirs.sequences.tolist())
    assert_same_steps(ours.scores, theirs.scores)
    assert_same_steps(ours.logits, theirs.logits)
    if "num_beams" in options:
        assert ours.beam_indices.tolist() == theirs.beam_indices.tolist()
    gates.assert_float32(
        model.compute_transition_scores(ours.sequences, ours.logits, ours.get("beam_indices"), True),
        oracle.compute_transition_scores(theirs.sequences, theirs.logits, theirs.get("beam_indices"), True),
    )


def test_scores_have_been_through_the_filters_and_change_no_sample(pair):
    model, oracle, _ = pair("llama")
    options = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "max_new_tokens": 6}
    kept = {"return_dict_in_generate": True, "output_scores": True}
    ours = model.generate(random_ids(2, 6), seed=1, **options, **kept)
    assert_same_steps(ours.scores[:1], oracle.generate(random_ids(2, 6), **options, **kept).scores[:1])
    assert ours.sequences.tolist() == model.generate(random_ids(2, 6), seed=1, **options).tolist()


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("beams", [1, 3])
def test_bad_words(pair, family, beams):
    model, oracle, _ = pair(family)
    ids = random_ids(2, 7)
    first, second = oracle.generate(ids, max_new_tokens=8, num_beams=beams).tolist()
    words = [first[-9:-7], second[-6:-3], [first[-1]], [2]]  # the first starts in the prompt
    assert_same_generation(model, oracle, ids, num_beams=beams, bad_words_ids=words)
    assert model.generate(ids, max_new_tokens=8, num_beams=beams, bad_words_ids=words)[0, -8] != first[-8]


def test_bad_words_reach_text_generation_and_pass_no_guess(tiny):
    folder, _, tokenizer = tiny("llama", tie_word_embeddings=True)
    llm, z = plancha.LLM(folder, device="cpu"), tokenizer.encode("z")
    options = {"max_new_tokens": 40, "logit_bias": {z[0]: 100}}
    assert llm.generate("Hi", **options) == "z" * 40
    reply = llm.generate("Hi", bad_words_ids=[z * 12], **options)
    assert "z" * 11 in reply
    assert "z" * 12 not in reply


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"output_logits": True}], ids=str)
def test_stop_strings(pair, options):
    model, oracle, tokenizer = pair("llama")
    batch = tokenizer(["Hi", "The rain"], padding=True, padding_side="left", return_tensors="pt")
    letters = [id for id in range(len(tokenizer)) if tokenizer.decode(id).strip().isalpha()]
    options = options | {"suppress_tokens": sorted(set(range(301)) - set(letters)), "max_new_tokens": 12}
    first, second = map(tokenizer.decode, oracle.generate(**batch, **options)[:, -12:])
    for stops in [first[5:8], second[2:4]], "i" + first[0]:  # the last starts in the prompt
        assert_same_generation(model, oracle, **batch, **options, stop_strings=stops, tokenizer=tokenizer)
    options["stop_strings"] = stops
    assert torch.equal(
        model.generate(**batch, **options), model.generate(**batch, **options, tokenizer=tokenizer)
    )


def test_allowed_tokens_and_a_decoders_own_start(pair):
    def allowed(row, ids):
        return list(range(10 * row + len(ids), 60))

    model, oracle, _ = pair("t5")
    for beams in 1, 2:
        options = {"num_beams": beams, "prefix_allowed_tokens_fn": allowed}
        assert_same_generation(model, oracle, random_ids(2, 7), decoder_input_ids=random_ids(2, 3), **options)


def test_plain_functions_get_numpy_and_their_exceptions_come_back(pair):
    model, ids = pair("llama")[0], random_ids(1, 3).numpy()

    def only_nine(sequences, scores):
        assert isinstance(sequences, np.ndarray)
        if sequences.shape[1] == 6:
            raise KeyError("mine")
        return np.where(np.arange(scores.shape[1]) == 9, scores, -np.inf)

    with pytest.raises(KeyError, match="mine"):
        model.generate(ids, logits_processor=[only_nine])
    assert model.generate(ids, max_new_tokens=3, logits_processor=[only_nine])[0, 3:].tolist() == [9, 9, 9]


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_streamer(pair, family):
    class Recorder(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    model, oracle, _ = pair(family)
    ours, theirs = Recorder(), Recorder()
    model.generate(random_ids(2, 5), max_new_tokens=20, eos_token_id=MANY_ENDS, streamer=ours)
    oracle.generate(random_ids(2, 5), max_new_tokens=20, eos_token_id=MANY_ENDS, streamer=theirs)
    assert ours == theirs


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"typical_p": 0.5}, "typical_p"),
        ({"output_attentions": True}, "output_attentions"),
        ({"bad_words_ids": [[5, 999]]}, "999"),
        ({"bad_words_ids": [[]]}, "empty"),
        ({"stop_strings": [""]}, "empty"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"max_new_tokens": 2.5}, "max_new_tokens"),
        ({"max_length": 2}, "max_length"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"num_beams": 0}, "num_beams"),
        ({"num_beams": 2, "num_return_sequences": 3}, "3 sequences.*2 beams"),
        ({"input_ids": [[5] * 400]}, "400.*256"),
        ({"input_ids": [[999]]}, "999"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_options_are_named_and_the_model_stays_usable(pair, options, cause):
    model, oracle, _ = pair("llama")
    with pytest.raises(ValueError, match=cause):
        model.generate(**{"input_ids": [[5, 6, 7]]} | options)
    assert_same_generation(model, oracle, random_ids(1, 3), max_new_tokens=2)
