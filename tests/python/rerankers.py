"""Tiny rerankers that are not one transformers classifier."""

import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Pooling, Transformer

import tiny_models

INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
PAIR_TEMPLATE = (
    "{% macro of(role) %}{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | first }}"
    "{% endmacro %}<s>{{ of('system') }}\nQ: {{ of('query') }}\nD: {{ of('document') }}</s> So?"
)
CHAT_ONLY_TEMPLATE = "{% for m in messages if m.role in ['system', 'user'] %}{{ m.content }}{% endfor %}"


def save_language_model(folder, template, family="qwen3", **config):
    """One with tokens for yes and no."""
    model = tiny_models.build(family, **({"vocab_size": 305, "max_position_embeddings": 600} | config))
    tokenizer = tiny_models.byte_tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = template
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def save_judge(folder, family="qwen3", **config):
    """As sentence-transformers saves Qwen3-Reranker."""
    save_language_model(folder / "source", PAIR_TEMPLATE, family, **config)
    settings = {"prompts": {"web": "Find it", "other": "Or not"}, "default_prompt_name": "web"}
    CrossEncoder(
        str(folder / "source"), max_length=90, activation_fn=torch.nn.Identity(), device="cpu", **settings
    ).save(str(folder / "model"), create_model_card=False)
    return folder / "model"


def save_pooled(source, folder, pooling):
    """Its head is sentence-transformers' modules, as the Ettin rerankers' is."""
    reader = Transformer(str(source))
    width = reader.model.config.hidden_size
    head = [
        Dense(width, 21, False, torch.nn.GELU()),
        LayerNorm(21),
        Dense(21, 1, True, torch.nn.Identity(), module_output_name="scores"),
    ]
    modules = [reader, Pooling(width, pooling), *map(tiny_models.randomise, head)]
    CrossEncoder(modules=modules, device="cpu").save(str(folder), create_model_card=False)
    return folder


def scores_by_model_card(model, tokenizer, pairs, instruction=INSTRUCTION):
    """Qwen3-Reranker's recipe: the probability of yes against no, after a fixed opening and closing."""
    opening, closing = (tokenizer.encode(text, add_special_tokens=False) for text in (OPENING, CLOSING))
    room = model.config.max_position_embeddings - len(opening) - len(closing)
    scores = []
    for query, document in pairs:
        middle = tokenizer.encode(f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}")[
            :room
        ]
        logits = model(torch.tensor([opening + middle + closing])).logits[0, -1]
        scores.append(logits[tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0])
    return torch.stack(scores)
