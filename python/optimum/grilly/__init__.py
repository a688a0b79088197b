"""transformers' model API on Plancha: token ids in, arrays out, with no PyTorch."""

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

__all__ = [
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
