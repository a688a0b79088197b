"""What transformers itself expects of a model, in a program that has imported it."""

import dataclasses
import importlib
import logging
import re
import sys
from collections.abc import Sequence
from typing import Any

from ._outputs import OPTIONAL_OUTPUTS, ModelOutput

_PIPELINE_TASKS = {
    "CausalLM": "text-generation",
    "SequenceClassification": "text-classification|sentiment-analysis|zero-shot-classification",
    "TokenClassification": "token-classification|ner",
}


def model_output(values: dict[str, Any], classes: Sequence[str], module: str = "modeling_outputs") -> Any:
    """The first of its classes that has a place for each value, or else ours."""
    ours = ModelOutput(values)
    if "transformers.modeling_outputs" not in sys.modules and "transformers.pipelines" not in sys.modules:
        return ours
    for name in classes:
        output_class = getattr(importlib.import_module(f"transformers.{module}"), name)
        places = {field.name for field in dataclasses.fields(output_class)}
        if values.keys() <= places | ({"past_key_values"} if "cache" in places else set()):
            output = output_class(**values)
            for optional in OPTIONAL_OUTPUTS:
                if not hasattr(output, optional):
                    vars(output)[optional] = getattr(ours, optional)
            return output
    return ours


def _is_true(record: logging.LogRecord) -> bool:
    """A pipeline goes by a list of class names, and complains of any other before it runs it all the same."""
    return not any(
        re.match(rf"The model 'GrillyModelFor{head}' is not supported for ({tasks})?\.", record.getMessage())
        for head, tasks in _PIPELINE_TASKS.items()
    )


logging.getLogger("transformers.pipelines.base").addFilter(_is_true)
