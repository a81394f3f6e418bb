"""Stands in for the layers above the tables."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .timing import Step


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return outputs[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients = tuple(ctx.gradients)
        ctx.gradients.clear()
        return None, *gradients


def training(
    forward: Callable[[Any], list[Tensor]],
    samples: Sequence[tuple[Any, list[Tensor]]],
    finish: Callable[[Any], object] = lambda inputs: None,
) -> Step:
    """A forward, a backward and `finish`, on each pair of inputs and output gradients in turn.

    As in a model, the gradients come from an autograd node, and nobody else holds them: dense_emb
    would have to copy one that the caller keeps. They are made off the clock.
    """

    def work(inputs: Any, gradients: list[Tensor]) -> None:
        _Loss.apply(gradients, *forward(inputs)).backward()
        finish(inputs)

    def step(turn: int) -> Callable[[], None]:
        inputs, gradients = samples[turn % len(samples)]
        return partial(work, inputs, [gradient.clone() for gradient in gradients])

    return step
