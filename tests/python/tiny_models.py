"""Seeded random transformers models, saved with a tokenizer, in shapes that are multiples of nothing."""

import string
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.pytorch_utils import Conv1D

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VOCABULARY = 301
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)

_LLAMA = {
    "hidden_size": 60,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "intermediate_size": 77,
    "max_position_embeddings": 256,
}
_BERT = {
    "hidden_size": 54,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "intermediate_size": 77,
    "max_position_embeddings": 130,
}
SHAPES = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 8},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 14},
    "gpt2": {"n_embd": 54, "n_layer": 2, "n_head": 3, "n_positions": 256},
    "bert": _BERT,
    "roberta": _BERT | {"type_vocab_size": 1},
    "xlm-roberta": _BERT | {"type_vocab_size": 1},
    "distilbert": {"dim": 54, "n_layers": 2, "n_heads": 3, "hidden_dim": 77, "max_position_embeddings": 130},
    "electra": _BERT | {"embedding_size": 22},
    "mpnet": _BERT | {"max_position_embeddings": 210},
    "nomic_bert": _BERT | {"head_dim": 14},
    "modernbert": _BERT
    | {"num_hidden_layers": 4, "local_attention": 11, "cls_token_id": 0, "sep_token_id": 2},
    "t5": {
        "d_model": 50,
        "d_kv": 14,
        "d_ff": 77,
        "num_layers": 2,
        "num_heads": 3,
        "decoder_start_token_id": 1,
    },
}
DECODERS = ("llama", "mistral", "qwen2", "qwen3", "gpt2")
ENCODERS = ("bert", "distilbert", "roberta", "xlm-roberta", "electra", "mpnet", "nomic_bert", "modernbert")
WITH_TOKEN_TYPES = ("bert", "electra", "nomic_bert")


class TinyModel(NamedTuple):
    folder: Path
    model: transformers.PreTrainedModel  # the oracle, in float32
    tokenizer: transformers.PreTrainedTokenizerFast


def randomise(model, seed=0):
    """transformers' initial weights are too small for positions, biases and masks to matter."""
    generator = torch.Generator(next(model.parameters()).device).manual_seed(seed)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if name == "bias":
                mean, deviation = 0, 0.2
            elif weight.ndim == 1:
                mean, deviation = 1, 0.2
            elif isinstance(module, torch.nn.Embedding):
                mean, deviation = 0, 0.5
            else:
                mean, deviation = 0, weight.shape[0 if isinstance(module, Conv1D) else 1] ** -0.5
            weight.data.normal_(mean, deviation, generator=generator)
    return model.eval().requires_grad_(False)


def byte_tokenizer():
    """Byte-level BPE with a chat template: <s> is 0, <pad> 1 and </s> 2."""
    merges = [(first, second) for first in "Ġtaeios" for second in "thenar"]
    tokens = ["<s>", "<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def wordpiece_tokenizer(segments):
    """WordPiece over single letters: [CLS] is 0, [PAD] 1 and [SEP] 2."""
    letters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *letters, *("##" + letter for letter in letters)]
    tokenizer = Tokenizer(models.WordPiece({token: id for id, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        cls_token="[CLS]",
        pad_token="[PAD]",
        sep_token="[SEP]",
        unk_token="[UNK]",
        model_max_length=128,
        model_input_names=["input_ids", "attention_mask", *(["token_type_ids"] if segments else [])],
    )


def build(family, head=None, **config):
    """`head` ends an AutoModelFor... name, or is "" for none. By default, what the family is known for."""
    if head is None:
        head = "" if family in ENCODERS else "CausalLM" if family in DECODERS else "Seq2SeqLM"
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    settings = transformers.AutoConfig.for_model(family, **(tokens | SHAPES[family] | config))
    auto_class = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    return randomise(auto_class.from_config(settings))


def make(folder, family, head=None, **config):
    model = build(family, head, **config)
    tokenizer = wordpiece_tokenizer(family in WITH_TOKEN_TYPES) if family in ENCODERS else byte_tokenizer()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return TinyModel(Path(folder), model, tokenizer)


def random_ids(*shape, seed=0, vocabulary=VOCABULARY):
    """No special token is among them."""
    return torch.randint(4, vocabulary, shape, generator=torch.Generator().manual_seed(seed))
