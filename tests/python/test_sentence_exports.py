"""Embedders, rerankers and classifiers give the same results from GGUF, and from a folder made of that."""

import json

import gguf
import pytest
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize

import gates
import gguf_files
import plancha
import rerankers
from test_sentence_models import PROMPTS, TEXTS, assert_same_embeddings, assert_same_scores, save_embedder
from tiny_models import randomise


@pytest.fixture
def copies(run, tmp_path):
    def export(source):
        chain = source, tmp_path / "first.gguf", tmp_path / "back", tmp_path / "second.gguf"
        for step in range(3):
            run("export", *chain[step : step + 2])
        return chain[1:]

    return export


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_prompts_length_and_dimensions(tiny, copies, tmp_path, pooling):
    settings = {
        "prompts": PROMPTS,
        "default_prompt_name": "query",
        "truncate_dim": 17,
        "include_prompt": False,
    }
    folder = save_embedder(tiny("bert").folder, tmp_path / "model", pooling, **settings)
    for copy in copies(folder):
        assert_same_embeddings(folder, copy=copy)
        assert_same_embeddings(folder, copy=copy, prompt_name="document")


def test_modules_with_weights(tiny, copies, tmp_path):
    after = [
        Dense(54, 21, False, torch.nn.Identity()),
        Dense(21, 13, use_residual=True),
        LayerNorm(13),
        Dense(13, 9, True, torch.nn.Identity()),
        Normalize(),
    ]
    folder = save_embedder(tiny("xlm-roberta").folder, tmp_path / "model", after=map(randomise, after))
    for copy in (folder, *copies(folder)):
        assert_same_embeddings(folder, copy=copy)
    assert "dense_2.weight" in [tensor.name for tensor in gguf.GGUFReader(copy).tensors]


def test_an_embedder_with_a_chat_template(tiny, copies, tmp_path):
    folder = save_embedder(tiny("qwen3", "").folder, tmp_path / "model", "lasttoken", prompts=PROMPTS)
    for copy in copies(folder):
        assert_same_embeddings(folder, copy=copy, prompt_name="query")


@pytest.mark.parametrize(("family", "head"), [("bert", ""), ("qwen2", ""), ("qwen2", "CausalLM")])
def test_a_plain_model_is_pooled_as_before(tiny, copies, family, head):
    folder = tiny(family, head).folder
    ours = [
        plancha.Embedder(it, device="cpu", dtype="float32").encode(TEXTS) for it in (folder, *copies(folder))
    ]
    for vectors in ours[1:]:
        gates.assert_float32(vectors, ours[0])


@pytest.mark.parametrize("kind", ["saved", "config", "default", "judge", "modules"])
def test_a_reranker_keeps_its_scale(tiny, copies, tmp_path, kind):
    identity = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    folder = tiny(
        "bert", "SequenceClassification", num_labels=1, **(identity if kind == "config" else {})
    ).folder
    if kind == "saved":
        model = CrossEncoder(str(folder), max_length=30, activation_fn=torch.nn.Identity())
        model.save(str(folder := tmp_path / "model"), create_model_card=False)
    if kind == "judge":
        folder = rerankers.save_judge(tmp_path)
    if kind == "modules":
        folder = rerankers.save_pooled(tiny("bert").folder, tmp_path / "model", "mean")
    for copy in copies(folder):
        assert_same_scores(folder, copy=copy)


def test_a_classifier_keeps_its_kind_of_problem(tiny, copies):
    folder = tiny(
        "bert", "SequenceClassification", num_labels=3, problem_type="multi_label_classification"
    ).folder
    ours = [
        plancha.Classifier(it, device="cpu", dtype="float32").classify(TEXTS)
        for it in (folder, *copies(folder))
    ]
    for scores in ours[1:]:
        gates.assert_float32(scores, ours[0])


def write_bert(path, oracle, record=None):
    def edit(writer):
        writer.add_pooling_type(gguf.PoolingType.CLS)
        writer.add_tokenizer_model("bert")
        writer.add_token_list(["[CLS]", "[PAD]", "[SEP]", "[UNK]"])
        writer.add_bos_token_id(0)
        writer.add_sep_token_id(2)
        writer.add_unk_token_id(3)
        if record is not None:
            writer.add_string("plancha.sentence_transformers", json.dumps(record))

    return gguf_files.write(path, oracle, edit=edit)


def test_a_file_without_our_keys_is_normalised_as_llama_cpp_does(tiny, tmp_path):
    oracle, ids = tiny("bert").model, [[0, 3, 3, 2]]
    ours = plancha.Embedder(
        write_bert(tmp_path / "model.gguf", oracle), device="cpu", dtype="float32"
    ).encode_ids(ids)
    first = oracle(torch.tensor(ids))[0][:, 0]
    gates.assert_float32(ours, first / first.norm())


@pytest.mark.parametrize(
    "record", [[], {"../config.json": {}}, {"tokenizer.json": {}}, {"./config.json": {}}], ids=str
)
def test_a_record_of_other_files_is_refused(tiny, refusal, tmp_path, record):
    path = write_bert(tmp_path / "model.gguf", tiny("bert").model, record)
    assert "plancha.sentence_transformers" in refusal("export", path, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [path]
