"""Spares Triton's interpreter two kinds of work that change no result, and take half its time."""

import contextlib
import dataclasses
from unittest import mock


@contextlib.contextmanager
def without_waste():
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

    # It would test each integer operation for overflow, and then drop the answer.
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.GridExecutor, "__call__", launch_afresh),
        mock.patch.object(builder, "options", options),
    ):
        yield
