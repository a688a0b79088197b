"""Published models against transformers and sentence-transformers, in both modes."""

import functools

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import gates
import plancha
from oracle import assert_equal_outputs, assert_greedy_tokens, assert_same_generation, load

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = "Marie Curie moved from Warsaw to Paris, where she studied physics and lived happily."
TEXTS = [TEXT, "schön Größe café", "Hi"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@functools.lru_cache(1)
def published(name, head):
    oracle = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name, dtype=torch.float32)
    return oracle.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        (SMOLLM2, "CausalLM"),
        slow("openai-community/gpt2", "CausalLM"),
        slow("ibm-granite/granite-4.0-350m", "CausalLM"),
        slow(GRANITE_MOE, "CausalLM"),
        slow("google-bert/bert-base-uncased", "MaskedLM"),
        slow("FacebookAI/roberta-base", "MaskedLM"),
        slow("answerdotai/ModernBERT-base", "MaskedLM"),
        slow("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "SequenceClassification"),
        slow("dslim/bert-base-NER", "TokenClassification"),
        slow("distilbert/distilbert-base-cased-distilled-squad", "QuestionAnswering"),
        slow("google-t5/t5-small", "Seq2SeqLM"),
        slow("google/flan-t5-small", "Seq2SeqLM"),
    ],
)
@pytest.mark.slow_on_vulkan
def test_logits(device, name, head):
    oracle, tokenizer = published(name, head)
    texts = ("Where did she move to?", TEXT) if head == "QuestionAnswering" else (TEXT,)
    inputs = dict(tokenizer(*texts, return_tensors="pt"))
    assert plancha.Tokenizer(name).encode(*texts) == inputs["input_ids"][0].tolist()
    if head == "Seq2SeqLM":
        inputs["decoder_input_ids"] = oracle.prepare_decoder_input_ids_from_labels(inputs["input_ids"])
    assert_equal_outputs(load(name, oracle, device=device, dtype="float32"), oracle, **inputs)
    gates.assert_same_distribution(
        load(name, oracle, device=device, dtype="auto")(**inputs)[0], oracle(**inputs)[0]
    )


@pytest.mark.parametrize(
    ("name", "head", "prompt"),
    [
        slow(SMOLLM2, "CausalLM", "Rivers flow"),
        slow("openai-community/gpt2", "CausalLM", "Rivers flow"),
        slow(GRANITE_MOE, "CausalLM", "Rivers flow"),
        slow("google-t5/t5-small", "Seq2SeqLM", "translate English to German: The house is small."),
        slow("google/flan-t5-small", "Seq2SeqLM", "Translate to French: The house is small."),
    ],
)
def test_greedy_and_beam_tokens(device, name, head, prompt):
    oracle, tokenizer = published(name, head)
    model, inputs = load(name, oracle, device=device, dtype="float32"), tokenizer(prompt, return_tensors="pt")
    for beams in 1, 3:
        assert_same_generation(model, oracle, **inputs, num_beams=beams, max_new_tokens=10)


@pytest.mark.slow_on_vulkan
def test_smollm2_chats(device):
    oracle, tokenizer = published(SMOLLM2, "CausalLM")
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    reply = plancha.LLM(SMOLLM2, device=device, dtype="float32").chat(messages, max_new_tokens=6)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    assert_greedy_tokens(reply.tokens, oracle, **inputs, max_new_tokens=6)
    assert (reply, reply.prompt_tokens) == (tokenizer.decode(reply.tokens), inputs.input_ids.numel())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_t5_as_transformers_5_saves_it(tmp_path, name):
    oracle, tokenizer = published(name, "Seq2SeqLM")
    oracle.save_pretrained(tmp_path)
    inputs = tokenizer(TEXT, return_tensors="pt")
    assert_equal_outputs(load(tmp_path, oracle, device="cpu"), oracle, **inputs, labels=inputs.input_ids)


@pytest.mark.slow
def test_roberta_takes_512_tokens_and_no_more():
    name = "FacebookAI/roberta-base"
    oracle, _ = published(name, "MaskedLM")
    model, ids = load(name, oracle, device="cpu"), torch.arange(1000, 1513)[None]
    assert_equal_outputs(model, oracle, input_ids=ids[:, :512])
    with pytest.raises(ValueError, match=r"513.*512"):
        model(ids)


@pytest.mark.parametrize(
    "name",
    [
        MINILM,
        slow("intfloat/e5-small-v2"),
        slow("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
    ],
)
@pytest.mark.slow_on_vulkan
def test_embeddings(device, name):
    # MiniLM's tokenizer.json cuts at 128 tokens, but its max_seq_length of 256 wins.
    texts = TEXTS + ([" ".join(map(str, range(count))) for count in (200, 300)] if device == "cpu" else [])
    theirs = SentenceTransformer(name, device="cpu").encode(texts)
    gates.assert_float32(plancha.Embedder(name, device=device, dtype="float32").encode(texts), theirs)
    gates.assert_same_direction(plancha.Embedder(name, device=device).encode(texts), theirs)


@pytest.mark.slow
def test_reranker(device):
    name, pairs = "cross-encoder/ms-marco-MiniLM-L6-v2", [("Where did Curie study?", text) for text in TEXTS]
    theirs = CrossEncoder(name, device="cpu").predict(pairs)
    gates.assert_float32(plancha.Reranker(name, device=device, dtype="float32").predict(pairs), theirs)
    gates.assert_same_distribution(plancha.Reranker(name, device=device).predict(pairs), theirs)
