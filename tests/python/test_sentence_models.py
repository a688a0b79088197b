"""Embedder, Reranker and Classifier on tiny random models, against sentence-transformers and transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers import processors

import gates
import plancha

TEXTS = ["Hi", "  A text with Capitals, and spaces around it. ", "schön Größe café", "long " * 100, "x"]
PAIRS = [("a query", text) for text in TEXTS] + [("long " * 100, "longer " * 100)]
PROMPTS = {"query": "Represent this: ", "document": ""}


def save_embedder(source, folder, pooling="mean", after=(), include_prompt=True, length=40, **settings):
    reader = Transformer(str(source))
    reader.max_seq_length = length
    width = reader.model.config.hidden_size
    modules = [reader, Pooling(width, pooling, include_prompt), *after]
    SentenceTransformer(modules=modules, device="cpu", **settings).save(str(folder), create_model_card=False)
    return folder


def assert_same_embeddings(folder, device="cpu", copy=None, **options):
    """`copy` is the same model in other files."""
    ours = plancha.Embedder(copy or folder, device=device, dtype="float32").encode(TEXTS, **options)
    assert ours.dtype == np.float32
    gates.assert_float32(ours, SentenceTransformer(str(folder), device="cpu").encode(TEXTS, **options))


def assert_same_scores(folder, device="cpu", copy=None, **options):
    ours = plancha.Reranker(copy or folder, device=device, dtype="float32").predict(PAIRS, **options)
    gates.assert_float32(ours, CrossEncoder(str(folder), device="cpu").predict(PAIRS, **options))


def without_template(source, folder):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("chat_template.jinja"))


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize("pooling", ["mean", "cls", "max"])
@pytest.mark.slow_on_vulkan(["mean"])
def test_pooling(tiny, device, tmp_path, pooling):
    assert_same_embeddings(save_embedder(tiny("bert").folder, tmp_path, pooling), device)


@pytest.mark.parametrize("pooling", ["weightedmean", ("cls", "mean")], ids=str)
def test_rarer_pooling_is_refused(tiny, tmp_path, pooling):
    with pytest.raises(NotImplementedError, match="pooling_mode"):
        plancha.Embedder(save_embedder(tiny("bert").folder, tmp_path, pooling), device="cpu")


@pytest.mark.parametrize("family", ["distilbert", "t5"])
def test_dense_and_normalize(tiny, tmp_path, family):
    torch.manual_seed(0)
    source = tiny(family)
    after = [
        Dense(source.model.config.hidden_size, 21),
        Dense(21, 9, False, torch.nn.Identity()),
        Normalize(),
    ]
    folder = without_template(source.folder, tmp_path / "source")
    assert_same_embeddings(save_embedder(folder, tmp_path / "model", after=after))


STRUCTURED = "{% for m in messages %}<s>{{ m.role }}: {{ m.content[0].text }}</s>{% endfor %}{{ mood }} so"


@pytest.mark.parametrize("template", [None, STRUCTURED], ids=["flat", "structured"])
@pytest.mark.parametrize(
    "arguments", [{}, {"add_generation_prompt": True, "mood": "calm"}, {"restore_suffix": False}], ids=str
)
def test_an_embedder_reads_through_its_chat_template(tiny, tmp_path, template, arguments):
    source = shutil.copytree(tiny("qwen3", "").folder, tmp_path / "source")
    if template:
        (source / "chat_template.jinja").write_text(template)
    folder = save_embedder(source, tmp_path / "model", include_prompt=False, length=70, prompts=PROMPTS)
    edit(
        folder / "sentence_bert_config.json",
        lambda old: old | {"processing_kwargs": {"chat_template": arguments}},
    )
    assert "message" in (folder / "sentence_bert_config.json").read_text()
    assert_same_embeddings(folder)
    assert_same_embeddings(folder, prompt_name="query")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
        ({"config_args": {"num_hidden_layers": 1}}, "num_hidden_layers"),
        (
            {"modality_config": {"text": {"method": "forward", "method_output_name": "pooler_output"}}},
            "pooler",
        ),
        ({"transformer_task": "fill-mask"}, "fill-mask"),
    ],
    ids=str,
)
def test_other_ways_to_run_the_model_are_refused(tiny, tmp_path, settings, cause):
    folder = save_embedder(tiny("bert").folder, tmp_path)
    edit(folder / "sentence_bert_config.json", lambda old: old | settings)
    with pytest.raises(NotImplementedError, match=cause):
        plancha.Embedder(folder, device="cpu")


@pytest.mark.slow_on_vulkan
def test_bge_style_files_as_older_versions_write_them(tiny, device, tmp_path):
    folder = shutil.copytree(tiny("bert").folder, tmp_path / "bge")
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules)
        ],
        "sentence_bert_config.json": {"max_seq_length": 23, "do_lower_case": True},
        "1_Pooling/config.json": {
            "word_embedding_dimension": 54,
            "pooling_mode_cls_token": True,
            "pooling_mode_mean_tokens": False,
            "pooling_mode_max_tokens": False,
        },
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    assert_same_embeddings(folder, device)


@pytest.mark.slow_on_vulkan
def test_qwen3_embedder_whose_closing_token_is_its_pad_token(tiny, device, tmp_path):
    source = without_template(tiny("qwen3", "").folder, tmp_path / "source")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="left")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A <pad>", special_tokens=[("<pad>", 1)]
    )
    tokenizer.save_pretrained(source)
    folder = save_embedder(source, tmp_path / "model", "lasttoken", [Normalize()], prompts=PROMPTS)
    assert plancha.Tokenizer(folder).encode("Hi")[-1] == tokenizer.pad_token_id
    assert_same_embeddings(folder, device, prompt_name="query")


@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts_and_options(tiny, tmp_path, include_prompt):
    settings = {"include_prompt": include_prompt, "prompts": PROMPTS, "default_prompt_name": "query"}
    folder = save_embedder(tiny("bert").folder, tmp_path, **settings)
    assert_same_embeddings(folder)
    assert_same_embeddings(folder, prompt_name="document", normalize_embeddings=True)
    assert_same_embeddings(folder, prompt="Mine: ", truncate_dim=7, normalize_embeddings=True)


def test_a_plain_model_is_mean_pooled(tiny):
    assert_same_embeddings(tiny("xlm-roberta").folder)


def test_texts_and_ids_in_any_number(tiny):
    folder, _, tokenizer = tiny("bert")
    embedder, texts = (
        plancha.Embedder(folder, device="cpu", dtype="float32"),
        [f"text {i} " * (i % 9) for i in range(700)],
    )
    vectors = embedder.encode(texts)
    gates.assert_float32(vectors, SentenceTransformer(str(folder), device="cpu").encode(texts))
    gates.assert_float32(embedder.encode(texts[5]), vectors[5])
    gates.assert_float32(embedder.encode_ids(tokenizer(texts).input_ids), vectors)


def test_an_unknown_module_is_refused(tiny, tmp_path):
    folder = save_embedder(tiny("bert").folder, tmp_path)
    edit(folder / "modules.json", lambda modules: [*modules, {"path": "2_LSTM", "type": "mine.LSTM"}])
    with pytest.raises(NotImplementedError, match="LSTM"):
        plancha.Embedder(folder, device="cpu")


@pytest.mark.parametrize(
    ("arguments", "exception", "cause"),
    [
        ({"texts": ["a"], "precision": "int4"}, ValueError, "int4"),
        ({"texts": ["a", None]}, TypeError, "NoneType"),
        ({"texts": ["\ud800"]}, ValueError, "surrogate"),
        ({"texts": ["a"], "prompt_name": "riddle"}, ValueError, "riddle"),
    ],
)
def test_bad_input_is_named_and_the_embedder_stays_usable(tiny, arguments, exception, cause):
    embedder = plancha.Embedder(tiny("bert").folder, device="cpu")
    with pytest.raises(exception, match=cause):
        embedder.encode(**arguments)
    assert embedder.encode("Hi").shape == (54,)


@pytest.mark.parametrize(("family", "labels"), [("bert", 1), ("xlm-roberta", 3)])
@pytest.mark.slow_on_vulkan
def test_reranker(tiny, device, family, labels):
    folder = tiny(family, "SequenceClassification", num_labels=labels).folder
    reranker, oracle = (
        plancha.Reranker(folder, device=device, dtype="float32"),
        CrossEncoder(str(folder), device="cpu"),
    )
    gates.assert_float32(reranker.predict(PAIRS), oracle.predict(PAIRS))
    gates.assert_float32(reranker.predict(PAIRS[1]), oracle.predict(PAIRS[1]))


def test_reranker_takes_its_activation_and_length_from_its_files(tiny, tmp_path):
    source = tiny("bert", "SequenceClassification", num_labels=1).folder
    CrossEncoder(str(source), max_length=30, activation_fn=torch.nn.Identity()).save(
        str(tmp_path), create_model_card=False
    )
    reranker, oracle = (
        plancha.Reranker(tmp_path, device="cpu", dtype="float32"),
        CrossEncoder(str(tmp_path), device="cpu"),
    )
    gates.assert_float32(reranker.predict(PAIRS), oracle.predict(PAIRS))
    ours, theirs = (model.rank("a query", TEXTS, top_k=3) for model in (reranker, oracle))
    assert [hit["corpus_id"] for hit in ours] == [hit["corpus_id"] for hit in theirs]
    with pytest.raises(ValueError, match="two texts"):
        reranker.predict([("a", "b", "c")])


@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
def test_classifier(tiny, problem):
    folder, oracle, tokenizer = tiny(
        "distilbert", "SequenceClassification", num_labels=3, problem_type=problem
    )
    classifier = plancha.Classifier(folder, device="cpu", dtype="float32")
    pipeline = transformers.pipeline("text-classification", oracle, tokenizer=tokenizer, device="cpu")
    rows = [
        {each["label"]: each["score"] for each in row} for row in pipeline(TEXTS, top_k=None, truncation=True)
    ]
    gates.assert_float32(
        classifier.classify(TEXTS), [[row[label] for label in classifier.labels] for row in rows]
    )
