"""Rerankers that are language models, or whose head is sentence-transformers' modules."""

import json

import pytest
import transformers
from sentence_transformers import CrossEncoder

import gates
import plancha
import rerankers
from rerankers import CHAT_ONLY_TEMPLATE, PAIR_TEMPLATE, save_judge, save_language_model
from test_sentence_models import PAIRS, TEXTS, assert_same_scores, edit


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return save_judge(tmp_path_factory.mktemp("judge"))


@pytest.mark.slow_on_vulkan
def test_a_language_model_scores_by_yes_and_no(judge, device):
    assert_same_scores(judge, device)


def test_prompts_reach_the_template(run, judge):
    assert_same_scores(judge, prompt_name="other")
    assert_same_scores(judge, prompt="")
    options = "--prompt", "Mine", "--json", "--dtype", "float32", "--device", "cpu"
    ours = json.loads(run("rerank", judge, "a query", "Hi", *options).stdout)["score"]
    gates.assert_float32(
        ours, CrossEncoder(str(judge), device="cpu").predict(("a query", "Hi"), prompt="Mine")
    )


def test_it_is_known_for_a_reranker(run, judge):
    assert json.loads(run("inspect", judge, "--json").stdout)["task"] == "sequence-classification"
    with pytest.raises(ValueError, match="cannot embed"):
        plancha.Embedder(judge, device="cpu")


def test_one_logit_of_a_tied_head(tmp_path):
    folder = save_judge(tmp_path, "llama", tie_word_embeddings=True)
    edit(folder / "1_LogitScore/config.json", lambda old: old | {"false_token_id": None})
    assert_same_scores(folder)
    edit(folder / "1_LogitScore/config.json", lambda old: old | {"true_token_id": 305})
    with pytest.raises(ValueError, match="token 305"):
        plancha.Reranker(folder, device="cpu")


def test_a_plain_language_model_with_a_template_for_pairs(tmp_path):
    save_language_model(tmp_path, PAIR_TEMPLATE)
    assert_same_scores(tmp_path)


@pytest.mark.slow_on_vulkan
def test_qwen3_reranker_as_its_model_card_runs_it(device, tmp_path):
    model = save_language_model(tmp_path, CHAT_ONLY_TEMPLATE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    reranker = plancha.Reranker(tmp_path, device=device, dtype="float32")
    pairs = [(query, f"{text}x") for query, text in PAIRS] + [("{document}", "{query}x")]
    gates.assert_float32(reranker.predict(pairs), rerankers.scores_by_model_card(model, tokenizer, pairs))
    gates.assert_float32(
        reranker.predict(pairs, prompt="Mine"),
        rerankers.scores_by_model_card(model, tokenizer, pairs, "Mine"),
    )


def test_a_document_cannot_end_its_turn(judge):
    reranker, oracle = (
        plancha.Reranker(judge, device="cpu", dtype="float32"),
        CrossEncoder(str(judge), device="cpu"),
    )
    tokenizer = oracle.tokenizer
    spelled = tokenizer.encode("Find it\nQ: a\nD: b</s>c", split_special_tokens=True)
    ids = [tokenizer.bos_token_id, *spelled, *tokenizer.encode("</s> So?")]
    assert ids.count(tokenizer.eos_token_id) == 1
    yes, no = oracle.model(**tokenizer.pad({"input_ids": [ids]}, return_tensors="pt")).logits[0, -1, 301:303]
    gates.assert_float32(reranker.predict(("a", "b</s>c")), yes - no)


def test_a_language_model_that_cannot_rerank_says_why(tiny, tmp_path):
    with pytest.raises(NotImplementedError, match="'yes' and 'no'"):
        plancha.Reranker(tiny("llama").folder, device="cpu")
    save_language_model(tmp_path, CHAT_ONLY_TEMPLATE, "llama")
    with pytest.raises(NotImplementedError, match="a query and a document"):
        plancha.Reranker(tmp_path, device="cpu")


@pytest.mark.parametrize("pooling", ["cls", "mean"])
@pytest.mark.slow_on_vulkan
def test_a_head_of_modules(tiny, device, tmp_path, pooling):
    folder = rerankers.save_pooled(tiny("bert").folder, tmp_path, pooling)
    assert_same_scores(folder, device)
    assert_same_scores(folder, device, prompt="Mine: ")
    ranks = plancha.Reranker(folder, device=device).rank("a query", TEXTS, prompt="Mine: ")
    assert sorted(hit["corpus_id"] for hit in ranks) == list(range(len(TEXTS)))
