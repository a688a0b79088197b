"""Hugging Face and GGUF models on any GPU through Vulkan, or on the CPU. Text in, text out."""

from ._native import version as _version
from .cache import cached_models, remove_model
from .encoders import Classifier, CrossEncoder, Embedder, Reranker, SentenceTransformer
from .kernels import Kernel, KernelCall, register_kernel
from .llm import LLM, Completion
from .loading import devices, inspect
from .options import GenerateOptions, LoadOptions
from .speech import Transcriber, Transcript
from .tokenizer import Tokenizer

__version__ = _version()
__all__ = [
    "LLM",
    "Classifier",
    "Completion",
    "CrossEncoder",
    "Embedder",
    "GenerateOptions",
    "Kernel",
    "KernelCall",
    "LoadOptions",
    "Reranker",
    "SentenceTransformer",
    "Tokenizer",
    "Transcriber",
    "Transcript",
    "cached_models",
    "devices",
    "inspect",
    "register_kernel",
    "remove_model",
]
