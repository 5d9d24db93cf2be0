"""Triton's interpreter, made stricter and quicker for the tests."""

import dataclasses

from triton.runtime import interpreter


def adjust():
    _check_alignment_hints()
    _patch_once_per_launch()
    builder = interpreter.interpreter_builder  # it would work out overflow checks that it then drops
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _check_alignment_hints():
    """A GPU faults on a false `multiple_of`, which the interpreter would ignore."""
    remember = interpreter.TensorHandle.set_attr

    def set_attr(self, key, value):
        if key == "tt.divisibility":
            assert not (self.data % value[0]).any(), "an address is not aligned as the kernel claims"
        remember(self, key, value)

    interpreter.TensorHandle.set_attr = set_attr


def _patch_once_per_launch():
    """It patches all of `triton.language` anew for each call of a helper, which is most of its time."""
    call = interpreter.InterpretedFunction.__call__
    seen = set()

    def quick_call(self, *args, **kwargs):
        if self.fn.__module__.startswith("surestep.") or self.fn in seen:
            return self.rewrite()(*args, **kwargs)
        seen.add(self.fn)
        return call(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = quick_call
