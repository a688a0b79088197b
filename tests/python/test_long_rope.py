"""Generation across the length at which LongRoPE changes its table."""

import pytest

import decoder_models
from optimum import grilly
from oracle import assert_same_generation
from tiny_models import random_ids

saved = decoder_models.saved


@pytest.mark.parametrize("beams", [1, 3])
def test_a_reply_that_crosses_the_original_length(saved, device, beams):
    folder, oracle = saved("phi4-mini")
    model = grilly.GrillyModelForCausalLM.from_pretrained(folder, device=device, dtype="float32")
    switch = oracle.config.original_max_position_embeddings
    options = {"max_new_tokens": 20, "min_new_tokens": 20, "do_sample": False, "num_beams": beams}
    for length in switch - 10, switch, switch + 1:
        assert_same_generation(model, oracle, random_ids(1, switch + 1)[:, :length], **options)
