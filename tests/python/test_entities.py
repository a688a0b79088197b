"""Models that tag tokens, against transformers' token-classification pipeline."""

import json

import pytest
import transformers

import plancha

EXACT = {"device": "cpu", "dtype": "float32"}
LABELS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
TEXTS = [
    "Clara O'Neil flew from São  Paulo to İstanbul, in 1999.",
    "  Zoë met x☃y and ☃,☃ in 北京\tbefore Müller's ﬁnal ß",
    "Ελένη and Дмитрий saw 🙂 in Ｔｏｋｙｏ",
    "word " * 200,
    "",
]


def assert_same_entities(text, ours, theirs):
    assert [it["entity_group"] for it in ours] == [it["entity_group"] for it in theirs]
    for entity, expected in zip(ours, theirs, strict=True):
        assert entity["score"] == pytest.approx(expected["score"], rel=1e-4)
        # Tokenizers differ in whether a token's place includes the space before it.
        covered = text[expected["start"] : expected["end"]]
        assert text[entity["start"] : entity["end"]] == covered.strip()
        if covered == covered.strip() and covered:
            assert entity["start"] == expected["start"]
        assert entity["word"] in (expected["word"], covered.strip())


@pytest.mark.parametrize("family", ["bert", "qwen2"])
def test_random_taggers(run, tiny, family):
    folder, model, tokenizer = tiny(
        family, "TokenClassification", id2label=LABELS, max_position_embeddings=1024
    )
    pipeline = transformers.pipeline("ner", model, tokenizer=tokenizer, aggregation_strategy="simple")
    texts = TEXTS if family == "bert" else TEXTS[:-1]  # with no special tokens, the empty text has none
    classifier = plancha.Classifier(folder, **EXACT)
    found = classifier.classify(texts)
    for text, entities in zip(texts, found, strict=True):
        assert_same_entities(text, entities, pipeline(text))
    assert found[0]
    printed = json.loads(run("classify", folder, texts[0], "--device", "cpu", "--dtype", "float32").stdout)
    assert_same_entities(texts[0], printed["entities"], classifier.classify(texts[0]))


@pytest.mark.slow
def test_a_published_tagger():
    name = "dslim/bert-base-NER"
    pipeline = transformers.pipeline("ner", name, aggregation_strategy="simple")
    for text, entities in zip(TEXTS, plancha.Classifier(name, **EXACT).classify(TEXTS), strict=True):
        assert_same_entities(text, entities, pipeline(text))


def test_a_tagger_does_not_rerank(tiny):
    with pytest.raises(ValueError, match="tags tokens"):
        plancha.Reranker(tiny("bert", "TokenClassification").folder, **EXACT)


def test_a_text_or_a_dict_is_not_taken_for_a_list(tiny):
    reranker = plancha.Reranker(tiny("bert", "SequenceClassification", num_labels=1).folder, **EXACT)
    embedder = plancha.Embedder(tiny("bert").folder, **EXACT)
    for call in (
        lambda: reranker.rank("q", "abc"),
        lambda: reranker.rank("q", {"a": "text"}),
        lambda: reranker.predict([{"query": "q", "text": "a"}]),
        lambda: embedder.encode({"text": "a"}),
    ):
        with pytest.raises(TypeError, match="must be a list"):
            call()
