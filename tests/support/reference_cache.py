"""Computes a reference once for all back ends.

Tests are seeded, so each back end gives the reference the same values. conftest.py runs a test's
back ends one after another, and then forgets. Nobody may write to a result.
"""

import ctypes
import dataclasses
import functools

import torch

LARGEST_TENSOR = 32 << 20

_results = {}
_case = None


def begin(case):
    global _case
    if case != _case:
        _case = case
        _results.clear()


def once_for_all_backends(function):
    @functools.wraps(function)
    def cached(*arguments):
        key = function, _by_value(arguments, {})
        if key not in _results:
            _results[key] = function(*arguments)
        return _results[key]

    return cached


def _by_value(argument, numbers):
    """Every bit of `argument`, and which of its tensors are the same one."""
    if dataclasses.is_dataclass(argument):
        argument = list(vars(argument).items())
    if isinstance(argument, list | tuple):
        return tuple(_by_value(part, numbers) for part in argument)
    if not isinstance(argument, torch.Tensor):
        return argument
    if type(argument) not in (torch.Tensor, torch.nn.Parameter) or argument.nbytes > LARGEST_TENSOR:
        return object()  # equals nothing
    packed = argument.detach().cpu().resolve_neg().contiguous()
    number = numbers.setdefault(id(argument), len(numbers))
    return number, packed.dtype, packed.shape, ctypes.string_at(packed.data_ptr(), packed.nbytes)
