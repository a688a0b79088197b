"""Tiny Qwen3.5 and LFM2 models as llama.cpp's own converter writes them, with their tokenizers."""

import gguf
import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast

import plancha
import small_tokenizers
import test_converted_decoders
from recurrent_models import CASES, PREDICTING, Predictor, save, variant
from test_converted_decoders import convert, settings
from test_decoders import assert_same_logits
from test_prediction import assert_same_guesses

pytestmark = pytest.mark.slow
source = test_converted_decoders.source

# The converter knows a pre-tokenizer only by a hash of the published vocabulary's ids.
CONVERT = """
import sys
import convert_hf_to_gguf, conversion

conversion.TextModel.get_vocab_base_pre = lambda *_: {!r}
sys.argv += "--outtype", "f32"
convert_hf_to_gguf.main()
"""
TEXT = "It's 12345 café हिन्दी, " + small_tokenizers.corpus()[0]


@pytest.mark.parametrize(
    ("case", "fused"),
    [*((case, False) for case in CASES if case != "lfm2-vision"), ("qwen3.5-2", True), ("lfm2", True)],
)
def test_a_converted_file_equals_its_source_and_our_export(run, source, tmp_path, case, fused):
    pre, like = ("lfm2", "llama-bpe") if "lfm2" in case else ("qwen35", "qwen35")
    oracle, tokenizer = variant(case, vocab_size=710), small_tokenizers.byte_level(like)
    folder = save(oracle, tmp_path / "folder", Predictor(oracle) if case in PREDICTING else None)
    special = dict(zip(["unk_token", "bos_token", "eos_token"], small_tokenizers.SPECIAL, strict=False))
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, **special, pad_token=special["unk_token"]
    ).save_pretrained(folder)
    options = ["--fuse-qkv"] * fused + ["--no-mtp"] * (pre == "qwen35" and case not in PREDICTING)
    path = convert(source, folder, oracle, tmp_path / "theirs.gguf", *options, script=CONVERT.format(pre))

    assert_same_logits(path, oracle)
    if case in PREDICTING:
        assert_same_guesses(path, oracle)
    assert plancha.Tokenizer(path).encode(TEXT, add_special_tokens=False) == tokenizer.encode(TEXT).ids
    if fused:
        return

    run("export", folder, tmp_path / "ours.gguf", "--dtype", "float32")
    ours, theirs = gguf.GGUFReader(tmp_path / "ours.gguf"), gguf.GGUFReader(path)
    tensors = {tensor.name: tensor.data for tensor in ours.tensors}
    for merged, *parts in (
        ("attn_qkv_gate", "attn_qkv", "attn_gate"),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
    ):
        for name in [it.name for it in theirs.tensors if merged in it.name]:
            tensors[name] = np.vstack([tensors.pop(name.replace(merged, part)) for part in parts])
    assert tensors.keys() == {tensor.name for tensor in theirs.tensors}
    for tensor in theirs.tensors:  # two libraries' exponentials may round apart
        np.testing.assert_array_max_ulp(tensors[tensor.name], tensor.data, int(tensor.name.endswith("ssm_a")))
    stated = settings(ours)
    for name, value in settings(theirs).items():
        np.testing.assert_array_equal(stated[name], value, name)
