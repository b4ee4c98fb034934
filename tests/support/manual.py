"""Runs the code that the manual shows."""

import re
import types

import torch

import fused_ce

from .commands import ROOT


def functions_of(page):
    names = {"torch": torch, "fused_ce": fused_ce}
    text = (ROOT / "docs" / page).read_text()
    for code in re.findall(r"```python\n((?:def |import transformers).*?)```", text, re.DOTALL):
        exec(code, names)
    return types.SimpleNamespace(**names)
