"""Spares Triton's interpreter half its time, and has it round to bfloat16 as a GPU does."""

import contextlib
import dataclasses
from unittest import mock

import torch


@contextlib.contextmanager
def adjusted():
    from triton.runtime import interpreter

    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    builder, patched = interpreter.interpreter_builder, {}

    def patch_once(function):
        """It would patch the language again at each call of a device function."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    convert = interpreter._convert_float

    def convert_to_nearest(data, source, wanted, rounding):
        """It would truncate."""
        if not (source.is_fp32() and wanted.is_bf16()):
            return convert(data, source, wanted, rounding)
        return torch.tensor(data).bfloat16().view(torch.uint16).numpy()

    # It would test each integer operation for overflow, and then drop the answer.
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.GridExecutor, "__call__", launch_afresh),
        mock.patch.object(interpreter, "_convert_float", convert_to_nearest),
        mock.patch.object(builder, "options", options),
    ):
        yield
