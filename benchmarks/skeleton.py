"""Measured floors: what torch must spend around the bare loop, and nothing else.

That is an output that is written, an autograd function in Python, and a gradient for each
parameter, which autograd stores and `zero_grad` frees. No id is read, checked or grouped.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .contenders import Call, Contender
from .loss import training
from .private import make_wrapper, no_torch_function
from .timing import Step


class EmptyGradient(Tensor):
    """It has a table's shape, but no memory."""

    __torch_function__ = no_torch_function

    @classmethod
    def like(cls, table: Tensor) -> Tensor:
        return make_wrapper(cls, table.shape, None, None, None, table.dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return args[0]  # for the `detach` with which autograd makes it `.grad`


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient_like: Any, output: Tensor, *tables: Tensor) -> Tensor:
        ctx.gradient_like, ctx.tables = gradient_like, tables
        return torch.zeros_like(output)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *map(ctx.gradient_like, ctx.tables)


def autograd_alone(ours: Contender, call: Call, gradient_like: Callable[[Tensor], Tensor]) -> Step:
    """A forward, a backward and `zero_grad`, on the shapes of `call`."""

    def forward(output: Tensor) -> list[Tensor]:
        return [_Lookup.apply(gradient_like, output, *ours.parameters)]

    samples = [(call.output_gradients[0], call.output_gradients)]
    return training(forward, samples, lambda _: ours.zero_grad())


def together(*steps: Step) -> Step:
    def step(turn: int) -> Callable[[], object]:
        works = [each(turn) for each in steps]
        return lambda: [work() for work in works]

    return step
