"""Pickles from version 0.1 name this module."""

from ._logits.token_stats import TokenStats

__all__ = ["TokenStats"]
