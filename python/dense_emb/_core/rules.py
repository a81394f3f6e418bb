"""The plain values of an optimizer's step. csrc/core/update.h has the rules themselves."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Rule(enum.IntEnum):
    SGD = 0
    ADAGRAD = 1
    ROWWISE_ADAGRAD = 2
    SPARSE_ADAM = 3


@dataclass(slots=True, kw_only=True)
class UpdateOptions:
    """Those of one parameter group."""

    lr: float | Tensor  # a tensor on the tables' GPU is read there, so a graph can capture it
    lr_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 0.0
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = False
    stochastic_rounding: bool = True


class TableSettings(NamedTuple):
    """Its group's number, then what its random bits go by."""

    group: int = 0
    seed: int = 0  # 64 bits, and another for each parameter
    first_row: int = 0  # of a shard, in its whole table
    first_column: int = 0


def needs_whole_rows(rule: Rule, weight_decay: float) -> str | None:
    """The name of what would give other results on a part of each row, if anything would.

    A part shows neither the row's mean square, nor whether the row's gradient is all zeros. The
    second matters only if a zero gradient changes something.
    """
    names = {Rule.ROWWISE_ADAGRAD: "RowwiseAdagrad", Rule.SPARSE_ADAM: "SparseAdam"}
    return names.get(rule, "weight_decay" if weight_decay else None)
