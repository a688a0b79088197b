"""transformers' model API on Plancha: token ids in, arrays out, with no PyTorch."""

from ._generation_config import GenerationConfig
from .configuration import GrillyConfig
from .export import export_to_grilly
from .modeling import (
    GrillyModel,
    GrillyModelForCausalLM,
    GrillyModelForFeatureExtraction,
    GrillyModelForMaskedLM,
    GrillyModelForQuestionAnswering,
    GrillyModelForSeq2SeqLM,
    GrillyModelForSequenceClassification,
    GrillyModelForTokenClassification,
)
from .pipelines import grilly_feature_extraction_pipeline, grilly_text_generation_pipeline
from .version import __version__

# transformers' names, so that a program changes only where it imports them from.
AutoModel = GrillyModel
AutoModelForCausalLM = GrillyModelForCausalLM
AutoModelForMaskedLM = GrillyModelForMaskedLM
AutoModelForQuestionAnswering = GrillyModelForQuestionAnswering
AutoModelForSeq2SeqLM = GrillyModelForSeq2SeqLM
AutoModelForSequenceClassification = GrillyModelForSequenceClassification
AutoModelForTokenClassification = GrillyModelForTokenClassification

__all__ = [
    "AutoModel",
    "AutoModelForCausalLM",
    "AutoModelForMaskedLM",
    "AutoModelForQuestionAnswering",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSequenceClassification",
    "AutoModelForTokenClassification",
    "GenerationConfig",
    "GrillyConfig",
    "GrillyModel",
    "GrillyModelForCausalLM",
    "GrillyModelForFeatureExtraction",
    "GrillyModelForMaskedLM",
    "GrillyModelForQuestionAnswering",
    "GrillyModelForSeq2SeqLM",
    "GrillyModelForSequenceClassification",
    "GrillyModelForTokenClassification",
    "__version__",
    "export_to_grilly",
    "grilly_feature_extraction_pipeline",
    "grilly_text_generation_pipeline",
]
