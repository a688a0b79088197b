"""Each part of tokenizer.json and of GGUF's vocabularies, against tokenizers and sentencepiece."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

import plancha
import small_tokenizers as small

quick = settings(max_examples=40, derandomize=True, database=None, deadline=None)
BEHAVIORS = ["removed", "isolated", "contiguous", "merged_with_previous", "merged_with_next"]
NORMALIZERS = {
    "nfc": norm.NFC(),
    "nfd": norm.NFD(),
    "nfkc": norm.NFKC(),
    "nfkd-unaccented": norm.Sequence([norm.NFKD(), norm.StripAccents()]),
    "lowercase": norm.Lowercase(),
    "bert-uncased": norm.BertNormalizer(),
    "bert-cased": norm.BertNormalizer(lowercase=False),
    "bert-accented": norm.BertNormalizer(clean_text=False, handle_chinese_chars=False, strip_accents=False),
    "strip-prepend": norm.Sequence([norm.Strip(), norm.Prepend("▁")]),
    "replace": norm.Sequence([norm.Replace(Regex(r"\s{2,}"), " "), norm.Replace("er", "")]),
}
PRE_TOKENIZERS = {
    "bert": pre.BertPreTokenizer(),
    "whitespace": pre.Whitespace(),
    "digits": pre.Digits(),
    "punctuation": pre.Punctuation("contiguous"),
    "gpt2": pre.ByteLevel(add_prefix_space=True),
    "t5": pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace(prepend_scheme="first")]),
    **{f"metaspace-{name}": pre.Metaspace(prepend_scheme=name) for name in ("always", "first", "never")},
    **{name: pre.Sequence(small.splits(name)) for name in small.PATTERNS},
    **{name: pre.Split(Regex(r"[e\s]"), name) for name in BEHAVIORS},
    **{f"{name}-inverted": pre.Split("e", name, invert=True) for name in BEHAVIORS},
}


def load(oracle, folder):
    oracle.save(str(folder / "tokenizer.json"))
    return plancha.Tokenizer(folder)


def revealing(normalizer=None, pre_tokenizer=None):
    """Its ids show every byte, and where each word starts."""
    alphabet = sorted(pre.ByteLevel.alphabet())
    pieces = ["?!", *alphabet, *("##" + character for character in alphabet)]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    oracle = Tokenizer(models.WordPiece(vocabulary, unk_token="?!", max_input_chars_per_word=10**9))
    oracle.normalizer = normalizer
    as_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    oracle.pre_tokenizer = pre.Sequence([pre_tokenizer, as_bytes]) if pre_tokenizer else as_bytes
    return oracle


def with_step(name):
    return revealing(NORMALIZERS.get(name), PRE_TOKENIZERS.get(name))


def assert_alike(ours, oracle, *extra):
    @quick
    @given(small.texts(*extra))
    def check(text):
        ids = oracle.encode(text).ids
        assert ours.encode(text) == ids
        assert ours.decode(ids) == "".join(ours.decode_stream(ids)) == oracle.decode(ids)

    check()


@pytest.mark.parametrize("name", [*NORMALIZERS, *PRE_TOKENIZERS])
def test_step(name, tmp_path):
    oracle = with_step(name)
    oracle.add_special_tokens(["<s>"])
    ours = load(oracle, tmp_path)
    for text in [*small.corpus()[:40], *small.WORDS, *small.SPACES, "e", "ee a<s>e<s> e", "가\u11a7\u11a8"]:
        assert ours.encode(text) == oracle.encode(text).ids, text


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NORMALIZERS, "bert", "whitespace", "digits", "gpt2", *small.PATTERNS])
def test_every_character(name, tmp_path):
    oracle = with_step(name)
    ours = load(oracle, tmp_path)
    # Only some of the ideographs, syllables and private characters, which are all alike.
    codes = [
        *range(0x3400),
        *range(0x3400, 0xF900, 37),
        *range(0xF900, 0x20000),
        *range(0x20000, 0x110000, 997),
    ]
    characters = [*filter(small.is_settled, map(chr, codes)), *"\u1cf2\ua9bd\U000111c9"]
    for first in range(0, len(characters), 4):  # the oracle's time is cubic in a word's length
        text = "".join(f"a{c}{c}\u0323 {c}\u0301A'{c}" for c in characters[first : first + 4])
        assert ours.encode(text) == oracle.encode(text).ids, characters[first]


@pytest.mark.parametrize("name", ["gpt-2", "smollm", *small.PATTERNS])
def test_byte_level_bpe_from_either_file(name, tmp_path):
    oracle = small.byte_level(name)
    assert_alike(load(oracle, tmp_path), oracle, "<s>")
    model = json.loads(oracle.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    keys = {
        "tokenizer_pre": name,
        "token_merges": [" ".join(pair) for pair in model["merges"]],
        "token_types": [3 if token in small.SPECIAL else 1 for token in tokens],
    }
    assert_alike(
        plancha.Tokenizer(small.write_gguf(tmp_path / "a.gguf", "gpt2", tokens, **keys)), oracle, "<s>"
    )


def test_merges_as_strings_or_pairs(tmp_path):
    oracle = small.byte_level("gpt-2")
    content = json.loads(oracle.to_str())
    content["model"]["merges"] = [" ".join(pair) for pair in content["model"]["merges"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    text = small.corpus()[0]
    assert (
        plancha.Tokenizer(tmp_path).encode(text)
        == load(oracle, tmp_path).encode(text)
        == oracle.encode(text).ids
    )


def test_unknown_gguf_pre_tokenizer_is_refused_by_name(tmp_path):
    path = small.write_gguf(tmp_path / "a.gguf", "gpt2", ["a"], tokenizer_pre="novel")
    with pytest.raises(NotImplementedError, match=r"a\.gguf.*novel"):
        plancha.Tokenizer(path)


def test_gguf_scores_give_sentencepieces_ids(tmp_path):
    oracle = small.sentence_piece()
    ids = range(len(oracle))
    types = [
        2 if oracle.is_unknown(i) else 3 if oracle.is_control(i) else 6 if oracle.is_byte(i) else 1
        for i in ids
    ]
    keys = {"token_scores": [oracle.get_score(id) for id in ids], "token_types": types}
    ours = plancha.Tokenizer(
        small.write_gguf(tmp_path / "a.gguf", "llama", oracle.id_to_piece(list(ids)), **keys)
    )

    @settings(quick, max_examples=150)
    @given(small.texts())
    def check(text):
        assert ours.encode(text) == oracle.encode(text, add_bos=True)
        assert "".join(ours.decode_stream(ours.encode(text))) == text.replace("▁", " ")

    check()


@pytest.mark.parametrize("kind", ["bpe", "fused-bpe", "unigram", "wordpiece"])
def test_models_with_unknown_characters(kind, tmp_path):
    common = {"vocab_size": 200, "special_tokens": small.SPECIAL, "show_progress": False}
    if kind == "unigram":
        oracle, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="<unk>", **common)
    elif kind == "wordpiece":
        oracle = Tokenizer(models.WordPiece(unk_token="<unk>", max_input_chars_per_word=9))
        trainer = trainers.WordPieceTrainer(**common)
    else:
        oracle, trainer = (
            Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=kind != "bpe")),
            trainers.BpeTrainer(**common),
        )
    oracle.pre_tokenizer = (
        pre.BertPreTokenizer() if kind == "wordpiece" else pre.Metaspace(split=kind != "bpe")
    )
    oracle.decoder = decoders.WordPiece() if kind == "wordpiece" else decoders.Metaspace()
    oracle.train_from_iterator(small.corpus(), trainer)
    assert_alike(load(oracle, tmp_path), oracle, "<unk>")


def test_added_tokens(tmp_path):
    oracle = revealing(norm.Lowercase())
    added = [
        AddedToken("<a>", lstrip=True, normalized=False),
        AddedToken("<a>>", rstrip=True, normalized=False),
        AddedToken("<B>", lstrip=True, rstrip=True, normalized=True),
        AddedToken("the", single_word=True),
        AddedToken("there", normalized=False),
    ]
    oracle.add_tokens(added)
    ours = load(oracle, tmp_path)

    @settings(quick, max_examples=200)
    @given(
        st.lists(st.sampled_from([*(token.content for token in added), *" \n\u00a0>_é.", "<b>", "THE", "re"]))
    )
    def check(parts):
        assert ours.encode("".join(parts)) == oracle.encode("".join(parts)).ids

    check()


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "processor",
    [
        None,
        processors.BertProcessing(("s", 1), ("c", 2)),
        processors.RobertaProcessing(("s", 1), ("c", 2)),
        processors.TemplateProcessing("c $A", "$B:2 c:1 $A:0", [("c", 2)]),
    ],
)
def test_pairs_and_truncation(processor, side, tmp_path):
    oracle = revealing()
    oracle.post_processor = processor
    oracle.enable_truncation(128, direction=side)
    ours = load(oracle, tmp_path)
    for limit in (7, 8):
        oracle.enable_truncation(limit, direction=side)
        for first in range(10):
            for second in (None, *("0123456789"[:size] for size in range(1, 10))):
                for special in (True, False):
                    expected = oracle.encode("abcdefghij"[:first], second, add_special_tokens=special)
                    got = ours("abcdefghij"[:first], second, special, limit)
                    assert got == {"input_ids": expected.ids, "token_type_ids": expected.type_ids}


@pytest.mark.parametrize("name", ["gpt-2", *small.PATTERNS])
def test_long_runs_meet_no_limit(name, tmp_path):
    ours = load(small.byte_level(name), tmp_path)
    for unit in (" ", "A", "the", "\n", "1", "!", " \n", "\u0301\u0316"):
        text = unit * 100_000 + "x"
        assert sorted(ours.decode(ours.encode(text))) == sorted(text)
