"""Sparing Triton's interpreter the work that it repeats."""

from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def quick_device_calls():
    """The interpreter patches Triton's language at each call of a device function. Once for each module is enough."""
    from triton.runtime.interpreter import InterpretedFunction

    run, call, patched_modules = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def launch(kernel, *given, **named):
        patched_modules.clear()  # a launch undoes its patches
        return run(kernel, *given, **named)

    def device_call(function, *given, **named):
        if function.fn.__module__ in patched_modules:
            return function.rewrite()(*given, **named)
        patched_modules.add(function.fn.__module__)
        return call(function, *given, **named)

    with patch.multiple(InterpretedFunction, run=launch, __call__=device_call):
        yield
