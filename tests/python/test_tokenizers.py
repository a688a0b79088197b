"""Published tokenizers, and those that transformers rebuilds by class, against AutoTokenizer."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, LlamaTokenizer

import plancha
import small_tokenizers as small

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK = [
    "FacebookAI/roberta-base",
    "google-bert/bert-base-uncased",
    "dslim/bert-base-NER",
    "google-t5/t5-small",
]
SLOW = [
    "openai-community/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "FacebookAI/xlm-roberta-base",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilbert/distilbert-base-cased-distilled-squad",
    "google/flan-t5-small",
]


def examples(count):
    return settings(max_examples=count, derandomize=True, database=None, deadline=None)


def assert_like_transformers(name, count=60, *extra):
    ours, oracle = plancha.Tokenizer(name), AutoTokenizer.from_pretrained(name)
    assert len(ours) == len(oracle)
    texts = small.texts(*oracle.all_special_tokens[:8], " ' ", " n't", " .", *extra)

    @examples(count)
    @given(texts, texts.filter(bool), st.integers(6, 30))
    def check(text, second, limit):
        ids = oracle(text)["input_ids"]
        assert ours.encode(text) == ids
        for skip in (True, False):
            whole = oracle.decode(ids, skip_special_tokens=skip)
            assert ours.decode(ids, skip) == "".join(ours.decode_stream(ids, skip)) == whole
        pair = oracle(text, second, truncation=True, max_length=limit, return_token_type_ids=True)
        assert ours(text, second, max_length=limit) == {
            key: pair[key] for key in ("input_ids", "token_type_ids")
        }

    check()


@pytest.mark.parametrize("name", QUICK)
def test_published(name):
    assert_like_transformers(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK + SLOW)
def test_published_at_length(name):
    assert_like_transformers(name, 600)


def test_smollm2_keeps_its_split_at_digits():
    """transformers 5 drops that step of tokenizer.json, so the oracle here is the file itself."""
    ours, oracle = (
        plancha.Tokenizer(SMOL),
        tokenizers.Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json")),
    )

    @examples(100)
    @given(
        small.texts("<|im_start|>", "\n\n1."), st.lists(st.integers(0, 400) | st.integers(0, len(ours) - 1))
    )
    def check(text, ids):
        assert ours.encode(text) == oracle.encode(text).ids
        assert ours.decode(ids) == "".join(ours.decode_stream(ids)) == oracle.decode(ids)

    check()


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("google-bert/bert-base-uncased", "schon große cafe"), ("dslim/bert-base-NER", "schön Größe café")],
)
def test_the_normalisers_flags_decide_on_accents_and_case(name, tokens):
    ours, oracle = plancha.Tokenizer(name), AutoTokenizer.from_pretrained(name)
    assert ours.decode(ours.encode("schön Größe café")) == tokens
    decomposed = "scho\u0308n Gro\u0308ße cafe\u0301"
    assert ours.encode(decomposed) == oracle(decomposed)["input_ids"]


def test_vocabulary_and_merges_as_windows_saves_them(tmp_path):
    name = "FacebookAI/roberta-base"
    shutil.copy(hf_hub_download(name, "config.json"), tmp_path)
    for file in ("vocab.json", "merges.txt"):
        content = Path(hf_hub_download(name, file)).read_text()
        (tmp_path / file).write_text(content + "\n", encoding="utf-8-sig", newline="\r\n")
    text = "".join(small.corpus()[:20]) + "a<mask></s>"
    assert plancha.Tokenizer(tmp_path).encode(text) == plancha.Tokenizer(name).encode(text)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("llama", {}), ("llama", {"legacy": True}), ("llama", {"add_prefix_space": False}), ("mistral", {})],
)
def test_llama_2_and_mistral(model_type, options, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(small.sentence_piece().serialized_model_proto())
    LlamaTokenizer.from_pretrained(tmp_path, add_bos_token=True).save_pretrained(tmp_path)
    # Published files have this normaliser in place of a pre-tokenizer, and only Mistral's is followed.
    published = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    published.normalizer, published.pre_tokenizer = tokenizers.normalizers.Sequence(steps), None
    published.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", **options})
    )
    assert_like_transformers(tmp_path, 40)


def test_qwen2_from_vocabulary_and_merges(tmp_path):
    small.byte_level("qwen2").model.save(str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2"}))
    assert_like_transformers(tmp_path, 40)


def test_qwen3_5_has_its_own_split_though_its_files_name_qwen2s_class(tmp_path):
    oracle = small.byte_level("qwen35")
    oracle.model.save(str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5"}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "Qwen2Tokenizer"}))
    text = "".join(small.corpus())
    assert plancha.Tokenizer(tmp_path).encode(text) == oracle.encode(text).ids
    oracle.save(str(tmp_path / "tokenizer.json"))
    assert_like_transformers(tmp_path, 40)
