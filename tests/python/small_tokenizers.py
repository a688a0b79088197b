"""Small tokenizers trained in the tests, of the kinds whose published models cannot be downloaded."""

import functools
import io
import random
import re
import string
import unicodedata

import gguf
import sentencepiece
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

WORDS = (  # noqa: SIM905
    "the there other I'm it's WE'LL don't river rivers flowing McRiver HTTPServer 1 12 2024 123456 3.14 "
    "schön Größe café cafe\u0301 İstanbul ΟΔΟΣ привет 中文 中文字 한국어 हिन्दी ﬁne ｆｕｌｌ 😀 👩‍👩‍👧 "
    "... !? (a) a/b x=y+1 $5 ## ▁"
).split()
SPACES = [" ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", " \n", "\u00a0", "\u3000", ""]
SPECIAL = ["<unk>", "<s>", "</s>"]

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION, _LEAD = _WORDS.partition("|[")[0], r"[^\r\n\p{L}\p{N}]?"
_LLAMA3 = _WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES


def _by_case(ending, number):
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}|"
    return words + number + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES


PATTERNS = {
    "llama-bpe": [_LLAMA3],
    "smaug-bpe": [_LLAMA3],
    "qwen2": [_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES],
    "qwen35": [rf"{_CONTRACTION}|{_LEAD}" + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES],
    "tekken": [_by_case("", r"\p{N}")],
    "gpt-4o": [_by_case(_CONTRACTION + "?", r"\p{N}{1,3}")],
    "deepseek-coder": ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥\u0800-一가-\ud7ff]+", r"\p{N}"],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[一-龥\u3040-\u309f\u30a0-\u30ff]+",
        f"[{re.escape(string.punctuation)}][A-Za-z]+"
        r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*" + _SPACES,
    ],
}


def splits(name):
    return [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS.get(name, [])]


def is_settled(character):
    """Assigned in every library's Unicode version. 3.2 is the one old version that Python knows."""
    return unicodedata.ucd_3_2_0.category(character) not in ("Cn", "Cs")


def texts(*extra):
    """Words, spaces and `extra` run together with any other characters."""
    characters = st.characters(max_codepoint=0xFFFF, exclude_categories=["Cs", "Cn"]).filter(is_settled)
    parts = [st.sampled_from(WORDS), st.sampled_from(SPACES), st.characters(max_codepoint=0x7F), characters]
    return st.lists(st.one_of(*parts, st.sampled_from(extra or [""])), max_size=16).map("".join)


@functools.cache
def corpus():
    generator = random.Random(0)
    return [
        "".join(generator.choice(WORDS) + generator.choice(SPACES) for _ in range(12)) for _ in range(200)
    ]


def byte_level(pre):
    """As published models have it, by GGUF's name for the pre-tokenizer."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=pre in ("llama-bpe", "tekken")))
    # Trained across word boundaries, so that a wrong split changes the ids.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    settings = {"special_tokens": SPECIAL, "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator(corpus(), trainers.BpeTrainer(vocab_size=700, **settings))
    steps = [pre_tokenizers.Digits(individual_digits=True)] if pre == "smollm" else []
    steps += splits(pre)
    steps += [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pre not in PATTERNS)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.normalizer = normalizers.NFC() if pre in ("qwen2", "qwen35") else None
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@functools.cache
def sentence_piece(**changes):
    """BPE with Llama 2's settings, but for `changes`."""
    settings = {
        "model_type": "bpe",
        "vocab_size": 480,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()),
        model_writer=model,
        num_threads=1,
        minloglevel=2,
        **settings | changes,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def write_gguf(path, model, tokens, **keys):
    """A file with a vocabulary and no tensors. `keys` name GGUFWriter's add_ methods."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in {"tokenizer_model": model, "token_list": tokens, **keys}.items():
        getattr(writer, f"add_{key}")(value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
