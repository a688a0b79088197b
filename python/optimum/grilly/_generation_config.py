"""transformers' GenerationConfig, without importing it, and so PyTorch."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from plancha import _arguments

from .utils import write_json

# Those that change what is generated or returned. The library refuses some of them, unless they are neutral.
SETTINGS = (
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time", "stop_strings"),
    *(
        "do_sample",
        "temperature",
        "top_k",
        "top_p",
        "min_p",
        "top_h",
        "typical_p",
        "epsilon_cutoff",
        "eta_cutoff",
    ),
    *("num_beams", "num_beam_groups", "length_penalty", "early_stopping", "num_return_sequences"),
    *(
        "repetition_penalty",
        "no_repeat_ngram_size",
        "encoder_repetition_penalty",
        "encoder_no_repeat_ngram_size",
    ),
    *(
        "bad_words_ids",
        "suppress_tokens",
        "begin_suppress_tokens",
        "sequence_bias",
        "force_words_ids",
        "constraints",
    ),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "renormalize_logits"),
    *("guidance_scale", "penalty_alpha", "dola_layers", "token_healing", "watermarking_config"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "use_cache"),
    *(
        "return_dict_in_generate",
        "output_scores",
        "output_logits",
        "output_attentions",
        "output_hidden_states",
    ),
)


class GenerationConfig(SimpleNamespace):
    """A setting that is None is left to its default."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**dict.fromkeys(SETTINGS) | settings)

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def to_diff_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def update(
        self, defaults_only: bool = False, allow_custom_entries: bool = False, **settings: Any
    ) -> dict[str, Any]:
        """Returns those that it has no place for."""
        for name in list(settings):
            if allow_custom_entries or name in vars(self):
                value = settings.pop(name)
                if not defaults_only or vars(self).get(name) is None:
                    setattr(self, name, value)
        return settings

    def save_pretrained(self, save_directory: _arguments.Name) -> None:
        write_json(Path(save_directory, "generation_config.json"), self.to_diff_dict())

    def __repr__(self) -> str:
        return f"GenerationConfig {json.dumps(self.to_diff_dict(), indent=2, default=repr)}"
