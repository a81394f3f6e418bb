"""Stands in for the layers above the tables."""

from typing import Any

import torch
from torch import Tensor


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


def fresh(gradients: list[Tensor]) -> list[Tensor]:
    return [gradient.clone() for gradient in gradients]


def backward(outputs: list[Tensor], gradients: list[Tensor]) -> None:
    """Empties `gradients` into autograd, so that nobody else holds them, as in a model.

    A gradient that is passed to `Tensor.backward` stays the caller's, so dense_emb must copy it.
    """
    _Loss.apply(gradients, *outputs).backward()
