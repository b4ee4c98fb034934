"""Hooks for other libraries. None of them imports its library until it is used."""

from . import transformers

__all__ = ["transformers"]
