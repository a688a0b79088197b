"""Tiny encoders and rerankers as llama.cpp's own converter writes them."""

import shutil
import subprocess
import sys

import pytest
import transformers

import encoder_models
import gates
import plancha
import rerankers
import test_converted_decoders
from test_encoders import TWO_BASES, assert_same_encoder
from test_sentence_models import PAIRS, TEXTS, assert_same_embeddings, edit

pytestmark = pytest.mark.slow
source = test_converted_decoders.source

# The converter knows a pre-tokenizer only by its hash, and wants a SentencePiece file for Gemma and Llama.
CONVERT = """
import sys
import convert_hf_to_gguf, conversion

conversion.load_all_models()
pre = sys.argv.pop(1)
conversion.TextModel.get_vocab_base_pre = lambda model, tokenizer: pre
for kind in conversion.gemma.Gemma3Model, conversion.llama.LlamaModel:
    kind.set_vocab = conversion.TextModel._set_vocab_gpt2
conversion.bert.ModernBertModel.set_vocab = conversion.TextModel._set_vocab_none
convert_hf_to_gguf.main()
"""


@pytest.fixture
def convert(source, tmp_path):
    def converted(folder, pre="gpt-2"):
        path = tmp_path / "theirs.gguf"
        options = "--outfile", path, "--outtype", "f32", "--sentence-transformers-dense-modules"
        result = subprocess.run(
            [sys.executable, "-c", CONVERT, pre, folder, *options], cwd=source, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return path

    return converted


@pytest.mark.parametrize(
    ("head", "config"),
    [
        ("", {"rope_parameters": TWO_BASES}),
        ("SequenceClassification", {"num_labels": 1, "classifier_pooling": "mean"}),
    ],
    ids=str,
)
def test_modernbert(tiny, convert, head, config):
    folder, oracle, _ = tiny("modernbert", head, **config)
    assert_same_encoder(convert(folder), oracle)


def test_nomic_bert(convert, tmp_path):
    oracle = encoder_models.save_published_nomic(tmp_path / "model")
    # The converter reads transformers' keys too, whose defaults are the published sizes.
    edit(tmp_path / "model/config.json", lambda published: oracle.config.to_dict() | published)
    assert_same_encoder(convert(tmp_path / "model"), oracle)


@pytest.mark.parametrize("family", encoder_models.BIDIRECTIONAL)
def test_a_bidirectional_decoder(convert, tmp_path, family):
    folder = encoder_models.save_bidirectional(tmp_path, family)
    published = shutil.copytree(folder, tmp_path / "published")
    if family == "llama":
        encoder_models.as_nvidia_saves_it(published)
    path = convert(published, "qwen2" if family == "qwen2" else "gpt-2")
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, truncation=True).input_ids
    # The converter records no pooling for Llama, so nothing says to normalise.
    ours = plancha.Embedder(path, device="cpu", dtype="float32").encode_ids(ids)
    if family == "llama":
        ours /= (ours**2).sum(1, keepdims=True) ** 0.5
    gates.assert_float32(ours, plancha.Embedder(folder, device="cpu", dtype="float32").encode_ids(ids))
    assert_same_embeddings(folder)


@pytest.mark.parametrize("tied", [False, True])
def test_qwen3_reranker(run, convert, tmp_path, tied):
    folder = tmp_path / "Qwen3-Reranker"
    model = rerankers.save_language_model(folder, rerankers.CHAT_ONLY_TEMPLATE, tie_word_embeddings=tied)
    tokenizer, pairs = (
        transformers.AutoTokenizer.from_pretrained(folder),
        [(query, f"{text}x") for query, text in PAIRS],
    )
    path = convert(folder)
    run("export", path, tmp_path / "again.gguf")
    for copy in path, tmp_path / "again.gguf":
        reranker = plancha.Reranker(copy, device="cpu", dtype="float32")
        gates.assert_float32(reranker.predict(pairs), rerankers.scores_by_model_card(model, tokenizer, pairs))
    gates.assert_float32(
        reranker.predict(pairs, prompt="Mine"),
        rerankers.scores_by_model_card(model, tokenizer, pairs, "Mine"),
    )
