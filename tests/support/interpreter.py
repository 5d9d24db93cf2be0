"""Triton's interpreter, made stricter and quicker for the tests."""

import dataclasses
import functools
import inspect
from collections import defaultdict
from itertools import combinations

import triton.language as tl
from triton.runtime import interpreter


def adjust():
    _check_alignment_hints()
    _patch_once_per_launch()
    _list_builtins_once()
    # It would build these types anew for every operation.
    _memoize(interpreter, "_get_np_dtype", key=lambda dtype: dtype.name)
    _memoize(tl.block_type, "with_element_ty", key=lambda block, scalar: (block.name, scalar.name))
    _memoize(tl.block_type, "to_ir", key=lambda block, builder: (block.name, id(builder)))
    builder = interpreter.interpreter_builder  # it would work out overflow checks that it then drops
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def needless_combinations(items):
    """The cases of tests marked `independent_parameters` that are not needed to use every value once."""
    marked = defaultdict(list)
    for item in items:
        if item.get_closest_marker("independent_parameters"):
            marked[item.function].append(item)
    return {item for cases in marked.values() for item in {*cases} - _covering(cases)}


def _covering(cases):
    """Picks the case with the most unused values until none is left. Unused pairs of values break ties."""
    values = {case: {(name, id(value)) for name, value in case.callspec.params.items()} for case in cases}
    pairs = {case: set(map(frozenset, combinations(values[case], 2))) for case in cases}
    picked, used = set(), set()
    while any(each - used for each in values.values()):
        best = max(cases, key=lambda case: (len(values[case] - used), len(pairs[case] - used)))
        picked.add(best)
        used |= values[best] | pairs[best]
    return picked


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


def _list_builtins_once():
    """At each launch it searches all of `triton.language` for the functions to patch."""

    @functools.cache
    def builtins_of(owner):
        return [name for name, _ in inspect.getmembers(owner, tl.core.is_builtin)]

    def patch_builtins(owner, *rest):
        for name in builtins_of(owner):
            if tl.core.is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, *rest)

    interpreter._patch_builtin = patch_builtins


def _memoize(owner, name, key):
    function, results = getattr(owner, name), {}

    def memoized(*arguments):
        if (found := key(*arguments)) not in results:
            results[found] = function(*arguments)
        return results[found]

    setattr(owner, name, memoized)
