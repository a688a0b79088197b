"""Each family's tokenizer from each of its files, from a converted GGUF file, and from one that we export."""

import base64
import json
import shutil

import gguf
import pytest
import tokenizers
import transformers
from huggingface_hub import hf_hub_download
from hypothesis import given
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

import plancha
import small_tokenizers as small
import tiny_models
from test_tokenizers import assert_like_transformers, examples

GEMMA = {
    "add_dummy_prefix": False,
    "user_defined_symbols": "▁▁,<b>,\n\n",
    "control_symbols": "<mask>,<turn|>",
    "pad_id": 3,
    "bos_piece": "<bos>",
    "eos_piece": "<eos>",
}
NORMALISING = {
    "normalization_rule_name": "nmt_nfkc",
    "remove_extra_whitespaces": True,
    "byte_fallback": False,
}
UNIGRAM = {"model_type": "unigram", "vocab_size": 130, "hard_vocab_limit": False, **NORMALISING}


def write_folder(folder, model_type, **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def assert_same(ours, theirs, *extra):
    texts = small.texts(*extra)

    @examples(60)
    @given(texts, texts)
    def check(text, second):
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        assert ours.decode(ids) == theirs.decode(ids)
        assert ours(text, second, max_length=20) == theirs(text, second, max_length=20)

    check()


@pytest.fixture
def export(run, tmp_path_factory):
    """export(folder): the GGUF file of a tiny model with that folder's tokenizer."""

    def export_tokenizer(folder):
        path = tmp_path_factory.mktemp("export")
        size = len(plancha.Tokenizer(folder))
        tiny_models.build("llama", vocab_size=size + 3).save_pretrained(path)
        shutil.copytree(folder, path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("config.json"))
        run("export", path, path / "model.gguf")
        return path / "model.gguf"

    return export_tokenizer


def field(path, key):
    return gguf.GGUFReader(path).fields[f"tokenizer.ggml.{key}"].contents()


@pytest.mark.parametrize(
    ("model_type", "file", "training", "settings"),
    [
        ("llama", "tokenizer.model", {}, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}),
        ("gemma2", "tokenizer.model", GEMMA, {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True}),
        ("mistral", "tokenizer.model", {"user_defined_symbols": "<b>,iv"}, {"add_eos_token": True}),
        ("phi3", "tokenizer.model", {}, {"legacy": False}),
        ("llama", "tokenizer.model", {**NORMALISING, "vocab_size": 200}, {}),
        ("llama", "tokenizer.model", UNIGRAM, {}),
        ("t5", "spiece.model", UNIGRAM | {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}, {}),
        ("xlm-roberta", "sentencepiece.bpe.model", UNIGRAM, {}),
    ],
)
def test_a_sentencepiece_model_alone(export, tmp_path, model_type, file, training, settings):
    (tmp_path / file).write_bytes(small.sentence_piece(**training).serialized_model_proto())
    assert_like_transformers(write_folder(tmp_path, model_type, **settings), 60, "<b>")
    if training.get("byte_fallback", True) or (training is UNIGRAM and model_type == "llama"):
        assert_same(plancha.Tokenizer(export(tmp_path)), plancha.Tokenizer(tmp_path), "</s>", "<b>")


def test_a_model_file_with_no_config_gives_sentencepieces_ids(tmp_path):
    oracle = small.sentence_piece(user_defined_symbols="<b>,iv")
    whole = oracle.serialized_model_proto()
    (tmp_path / "tokenizer.model").write_bytes(whole)
    ours = plancha.Tokenizer(tmp_path)
    assert [ours.encode(text) for text in small.corpus()] == oracle.encode(small.corpus())
    for damaged in whole[:-3], b"IQ== 0\nIg== 1\n":
        (tmp_path / "tokenizer.model").write_bytes(damaged)
        with pytest.raises(ValueError, match="not a valid SentencePiece model"):
            plancha.Tokenizer(tmp_path)


def test_gemmas_runs_of_spaces_are_cut_as_sentencepiece_cuts_them(tmp_path):
    oracle = small.sentence_piece(**GEMMA | {"user_defined_symbols": "▁▁,▁▁▁"})
    (tmp_path / "tokenizer.model").write_bytes(oracle.serialized_model_proto())
    ours = plancha.Tokenizer(write_folder(tmp_path, "gemma2"))
    texts = [f"the{' ' * count}river" for count in range(9)]
    assert [ours.encode(text) for text in texts] == oracle.encode(texts)


def test_a_class_that_we_do_not_know_is_refused(tmp_path):
    (tmp_path / "spiece.model").write_bytes(small.sentence_piece(**UNIGRAM).serialized_model_proto())
    with pytest.raises(NotImplementedError, match="tokenizer class"):
        plancha.Tokenizer(write_folder(tmp_path, "albert", tokenizer_class="AlbertTokenizer"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file"),
    [("google-t5/t5-small", "spiece.model"), ("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model")],
)
def test_a_published_sentencepiece_model(tmp_path, name, file):
    for needed in "config.json", file:
        shutil.copy(hf_hub_download(name, needed), tmp_path)
    assert_like_transformers(tmp_path, 300)


@pytest.mark.parametrize("name", ["sentence-transformers/all-mpnet-base-v2", "answerdotai/ModernBERT-base"])
def test_a_published_encoder(export, tmp_path, name):
    assert_like_transformers(name)
    AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path)
    assert_same(plancha.Tokenizer(export(tmp_path)), plancha.Tokenizer(name), "[MASK]", "<mask>", "[SEP]")


def test_gemma_4(export, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(small.sentence_piece(**GEMMA).serialized_model_proto())
    oracle = transformers.GemmaTokenizer.from_pretrained(tmp_path, add_bos_token=True)
    (tmp_path / "tokenizer.model").unlink()
    oracle.save_pretrained(write_folder(tmp_path, "gemma4_text"))
    assert_like_transformers(tmp_path)
    model = json.loads(oracle.backend_tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    keys = {
        "token_merges": [" ".join(pair) for pair in model["merges"]],
        "token_types": [3 if token in ("<bos>", "<turn|>") else 1 for token in tokens],
        "bos_token_id": oracle.bos_token_id,
    }
    converted = plancha.Tokenizer(small.write_gguf(tmp_path / "a.gguf", "gemma4", tokens, **keys))
    for text in small.corpus():
        assert converted.encode(text + "<turn|> a") == oracle.encode(text + "<turn|> a")
    exported = export(tmp_path)
    assert field(exported, "model") == "gemma4"
    assert_same(plancha.Tokenizer(exported), plancha.Tokenizer(tmp_path), "<turn|>", "<b>")


def test_phi_3_drops_the_space_after_its_markers(export, tmp_path):
    source = small.sentence_piece()
    (tmp_path / "tokenizer.model").write_bytes(source.serialized_model_proto())
    oracle = transformers.LlamaTokenizer.from_pretrained(tmp_path, add_bos_token=True).backend_tokenizer
    oracle.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    oracle.pre_tokenizer = None
    markers = ["<|assistant|>", "<|placeholder1|>", "<|end|>"]
    oracle.add_special_tokens([AddedToken(marker, rstrip=True, normalized=False) for marker in markers])
    oracle.save(str(tmp_path / "tokenizer.json"))
    assert_like_transformers(write_folder(tmp_path, "phi3", tokenizer_class="LlamaTokenizer"), 60, *markers)
    (tmp_path / "tokenizer_config.json").write_text("{}")  # the export's model is a Llama
    tokens = source.id_to_piece(list(range(len(source)))) + markers
    keys = {
        "token_scores": [*map(source.get_score, range(len(source))), 0.0, 0.0, 0.0],
        "token_types": [3 if token in markers + small.SPECIAL else 1 for token in tokens],
    }
    for path in small.write_gguf(tmp_path / "a.gguf", "llama", tokens, **keys), export(tmp_path):
        assert_same(plancha.Tokenizer(path), plancha.Tokenizer(tmp_path), "<|end|>\n", "<s>")


@pytest.mark.parametrize("name", ["gpt-2", "smollm", *small.PATTERNS])
def test_an_export_names_its_pre_tokenizer(export, tmp_path, name):
    oracle = small.byte_level(name)
    oracle.add_tokens([AddedToken("river", single_word=True), AddedToken("<b>", lstrip=True)])
    oracle.post_processor = processors.TemplateProcessing(
        "<s> $A", "<s> $A </s> $B:1", [("<s>", 1), ("</s>", 2)]
    )
    oracle.save(str(tmp_path / "tokenizer.json"))
    path = export(tmp_path)
    assert field(path, "pre") == name
    assert_same(plancha.Tokenizer(path), plancha.Tokenizer(tmp_path), "<b>", "<s>")


def test_phi_4_spells_its_split_inverted(export, tmp_path):
    oracle = small.byte_level("smaug-bpe")
    oracle.pre_tokenizer[0] = pre_tokenizers.Split(
        Regex(small.PATTERNS["llama-bpe"][0]), "removed", invert=True
    )
    oracle.save(str(tmp_path / "tokenizer.json"))
    assert_like_transformers(write_folder(tmp_path, "phi3", tokenizer_class="GPT2Tokenizer"))
    (tmp_path / "tokenizer_config.json").unlink()
    assert field(export(tmp_path), "pre") == "smaug-bpe"


def test_a_split_that_gguf_cannot_name_is_refused(tmp_path, tiny, refusal):
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "model")
    changed = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    changed.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split("e", "isolated"), changed.pre_tokenizer]
    )
    changed.save(str(folder / "tokenizer.json"))
    assert "no name for this tokenizer" in refusal("export", folder, tmp_path / "model.gguf")


def test_tekken_json_alone(export, tmp_path):
    vocabulary, byte_of = (
        small.byte_level("tekken").get_vocab(),
        {c: b for b, c in bytes_to_unicode().items()},
    )
    tokens = sorted(vocabulary, key=vocabulary.get)[len(small.SPECIAL) :]
    encoded = [base64.b64encode(bytes(map(byte_of.get, token))).decode() for token in tokens]
    content = {
        "config": {
            "pattern": small.PATTERNS["tekken"][0],
            "default_vocab_size": 600,
            "default_num_special_tokens": 9,
        },
        "vocab": [{"rank": rank, "token_bytes": token} for rank, token in enumerate(encoded)],
        "special_tokens": [
            {"rank": rank, "token_str": token} for rank, token in enumerate([*small.SPECIAL, "<pad>"])
        ],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(content))
    ours = plancha.Tokenizer(write_folder(tmp_path, "mistral", bos_token="<s>", add_bos_token=True))
    assert_like_transformers(tmp_path, 60, "<SPECIAL_8>", "</s>")
    assert_same(plancha.Tokenizer(export(tmp_path)), ours, "</s>")


def test_a_processors_chat_template_serves_when_there_is_no_other(tmp_path):
    small.byte_level("tekken").save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "[{{ messages[0].content }}]"}))
    assert plancha.Tokenizer(tmp_path).apply_chat_template([{"role": "user", "content": "Hi"}]) == "[Hi]"
