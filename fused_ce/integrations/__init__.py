"""Hooks for other libraries. None of them imports its library until it is used."""

from . import transformers, trl

__all__ = ["transformers", "trl"]
