"""Programs written for sentence-transformers, with only the import changed."""

import pickle

import numpy as np
import pytest
import sentence_transformers
import torch

import gates
import plancha
from test_sentence_models import PAIRS, TEXTS, save_embedder

PROMPTS = {"query": "Find this: ", "document": "A text: ", "other": "Other: "}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    settings = {"prompts": PROMPTS, "similarity_fn_name": "euclidean"}
    return str(save_embedder(tiny("bert").folder, tmp_path_factory.mktemp("embedder"), **settings))


def both(name, folder, **arguments):
    return [
        getattr(it, name)(str(folder), device="cpu", **arguments) for it in (plancha, sentence_transformers)
    ]


def assert_same(models, call):
    ours, theirs = map(call, models)
    assert type(ours) is type(theirs)
    for one, other in zip(ours, theirs, strict=True) if isinstance(theirs, list) else [(ours, theirs)]:
        assert (type(one), one.shape) == (type(other), other.shape)
        if 0 not in other.shape:
            assert one.dtype == other.dtype
            gates.assert_float32(one, other)


@pytest.fixture(scope="module")
def embedders(folder):
    return both("SentenceTransformer", folder)


@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_size": 2, "show_progress_bar": False, "convert_to_numpy": True, "device": "cpu"},
        {"convert_to_tensor": True, "normalize_embeddings": True, "truncate_dim": 20},
        {"convert_to_numpy": False},
        {"output_value": "token_embeddings", "prompt_name": "other"},
        {"precision": "binary"},
        {"precision": "ubinary", "truncate_dim": 16},
    ],
    ids=str,
)
def test_encode(embedders, arguments):
    for texts in TEXTS, np.array(TEXTS), TEXTS[0], []:
        assert_same(embedders, lambda it, texts=texts: it.encode(inputs=texts, **arguments))


@pytest.mark.parametrize("precision", ["int8", "uint8"])
def test_levels(embedders, precision):
    """Rounding down parts on the smallest difference, so both start from our floats."""
    model = embedders[0]
    expected = sentence_transformers.util.quantize_embeddings(model.encode(TEXTS), precision)
    np.testing.assert_array_equal(model.encode(TEXTS, precision=precision), expected, strict=True)


def test_queries_and_documents(embedders):
    assert_same(embedders, lambda it: it.encode_query(TEXTS))
    assert_same(embedders, lambda it: it.encode_document(TEXTS, normalize_embeddings=True))
    assert_same(embedders, lambda it: it.encode_query(TEXTS, prompt="Mine: "))


@pytest.mark.parametrize("name", [None, "cosine", "dot", "manhattan"])
def test_similarity(folder, name):
    models = both("SentenceTransformer", folder, similarity_fn_name=name)
    assert models[0].similarity_fn_name == models[1].similarity_fn_name
    first, second = np.random.default_rng(0).normal(size=(2, 70, 37)).astype(np.float32)
    first[3] = 0
    assert_same(models, lambda it: it.similarity(first[:9], second))
    assert_same(models, lambda it: it.similarity(torch.tensor(first[0]), second[:2].tolist()))
    assert_same(models, lambda it: it.similarity_pairwise(first, second))
    with pytest.raises(ValueError, match="37"):
        models[0].similarity(first, second[:, :5])
    with pytest.raises(ValueError, match="pairs"):
        models[0].similarity_pairwise(first, second[:5])


def test_settings_can_be_given_and_changed(folder):
    arguments = {"truncate_dim": 30, "prompts": {"mine": "Mine: "}, "default_prompt_name": "mine"}
    models = both("SentenceTransformer", folder, model_kwargs={"dtype": torch.float32}, **arguments)
    for name in "max_seq_length", "prompts", "default_prompt_name", "truncate_dim", "device", "dtype":
        assert getattr(models[0], name) == getattr(models[1], name)
    for length in 9, 100:
        for model in models:
            model.to("cpu").eval().max_seq_length = length
            model.prompts["mine"] += "and "
        assert_same(models, lambda it: it.encode(TEXTS))
    assert_same([pickle.loads(pickle.dumps(models[0])), models[1]], lambda it: it.encode(TEXTS))
    with models[0].truncate_embeddings(None):
        assert models[0].encode("Hi").shape == (54,)
    assert models[0].get_sentence_embedding_dimension() == 30


@pytest.mark.parametrize("labels", [1, 3])
def test_cross_encoder(tiny, labels):
    models = both(
        "CrossEncoder", tiny("bert", "SequenceClassification", num_labels=labels).folder, max_length=30
    )
    assert [(it.num_labels, it.max_seq_length) for it in models] == [(labels, 30)] * 2
    for arguments in (
        {"apply_softmax": True, "batch_size": 2},
        {"activation_fn": torch.nn.Tanh(), "apply_softmax": True, "convert_to_tensor": True},
        {"convert_to_numpy": False},
    ):
        for pairs in PAIRS, PAIRS[0], []:
            assert_same(models, lambda it, pairs=pairs, given=arguments: it.predict(pairs, **given))
    if labels == 1:
        ours, theirs = (it.rank("a query", TEXTS, 3, return_documents=True, batch_size=2) for it in models)
        assert ours == [
            each | {"score": pytest.approx(each["score"], gates.FLOAT32_ERROR)} for each in theirs
        ]
