"""Written by scripts/write_options.py from src/options/table.cpp."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict


class LoadOptions(TypedDict, total=False):
    # auto, cpu, vulkan[:N], cuda[:N], or a list with commas to split the layers over
    device: str | None
    # float32 narrows nothing; stored does so if most weights are float32
    dtype: str | None
    # Quantise float weights while loading: q8_0, q4_0 or q4_k_m
    quantize: str | None
    # A LoRA adapter, as [NAME=]ADAPTER: a PEFT folder or id, or a GGUF file
    lora: str | Sequence[str] | None
    # Layers whose weights are on the GPU; by default, or if negative, all that fit
    gpu_layers: int | None
    # Layers whose experts stay in host memory; by default as few as fit
    cpu_experts: int | None
    # Of the CPU back end; by default every usable core
    threads: int | None
    # A lower kernel tier, as 'plancha devices' lists them
    tier: str | None
    # Most tokens in a sequence; by default the model's limit
    context: int | None
    # Most memory for keys and values
    cache_bytes: int | None
    # q8 keeps keys and values in 8 bits
    cache_type: str | None
    # Sequences generated at once; by default 256
    max_sequences: int | None
    # Requests that may wait; by default any number, or 256 in the server
    max_queue: int | None
    # The file of a GGUF model's vision tower, or none; by default the one beside it
    mmproj: str | None
    # A small model with the same vocabulary, to speculate with
    draft: str | None
    # Speculate from repeats in the text; on by default
    prompt_lookup: bool | None
    # Speculate with the model's own prediction layer, if it has one; on by default
    mtp: bool | None
    # Reuse prefixes by whole pages only, as the server does
    whole_pages: bool | None
    # Read special tokens in system and developer messages
    trust_system_messages: bool | None
    # A registered kernel, in place of the config's activation
    activation: str | None
    # A registered kernel that changes the logits
    logits_processor: str | None
    # Keys that replace those of config.json
    config_overrides: Mapping[str, Any] | str | type | None
    # Of the folder or repository, that holds the model
    subfolder: str | None
    # The Hub's cache, in place of HF_HUB_CACHE
    cache_dir: str | None
    # For the Hub, in place of HF_TOKEN; an empty one sends none
    token: str | None
    # Ask the Hub nothing, as with HF_HUB_OFFLINE
    local_files_only: bool | None
    n_gpu_layers: int | None  # llama.cpp's name for gpu_layers


class GenerateOptions(TypedDict, total=False):
    # Most tokens to generate
    max_new_tokens: int | None
    # Do not end before this many
    min_new_tokens: int | None
    # Sample; giving one of the next four implies it
    do_sample: bool | None
    # 0 is greedy
    temperature: float | None
    # Keep this many of the likeliest tokens; 0 or -1 keeps all
    top_k: int | None
    # Keep the likeliest tokens up to this probability
    top_p: float | None
    # Drop tokens below this share of the likeliest
    min_p: float | None
    # Divides the scores of tokens seen; 1 is none
    repetition_penalty: float | None
    # How many of the last tokens count as seen; -1 for all
    repetition_window: int | None
    # Taken once from the score of a generated token
    presence_penalty: float | None
    # Taken from it for each time it was generated
    frequency_penalty: float | None
    # What to add to tokens' scores, by id
    logit_bias: Mapping[int, float] | None
    # Ban repeats of this length
    no_repeat_ngram_size: int | None
    # Runs of tokens that are never generated
    bad_words_ids: Sequence[Sequence[int]] | None
    # Beam search
    num_beams: int | None
    # Of beam search
    length_penalty: float | None
    # Of beam search: true, false or "never"
    early_stopping: bool | Literal["never"] | None
    # The end tokens, in place of the model's; [] goes on past them
    eos_token_ids: Sequence[int] | None
    # More end tokens
    stop_token_ids: Sequence[int] | None
    # What hooks see after a sequence's end
    pad_token_id: int | None
    # Makes sampling repeatable
    seed: int | None
    # Completions of each prompt
    n: int | None
    # Give each token's log-probability, and this many alternatives
    logprobs: int | None
    # End before any of these texts
    stop: str | Sequence[str] | None
    # A JSON schema that a finished reply fits
    json_schema: Mapping[str, Any] | str | type | None
    # Or a regular expression that all of it matches
    regex: str | None
    # Or the texts of which it is one
    choices: str | Sequence[str] | None
    # The name of a loaded adapter, or empty for none; by default the first
    lora: str | None
    # Calls with different salts share no prefixes
    cache_salt: str | None
