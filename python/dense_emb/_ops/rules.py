"""What a step needs to know of each table. csrc/core/update.h has the rules themselves."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


class Rule(enum.IntEnum):
    SGD = 0
    ADAGRAD = 1
    ROWWISE_ADAGRAD = 2
    SPARSE_ADAM = 3


@dataclass(slots=True, kw_only=True)
class UpdateOptions:
    """The tables of a parameter group should share one, which is then read only once a step."""

    lr: float | Tensor  # a tensor on the tables' GPU is read there, so a graph can capture it
    lr_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 0.0
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = False
    stochastic_rounding: bool = True


@dataclass(slots=True)
class TableUpdate:
    """One table of a step. It may be kept, changed and used again."""

    weight: Tensor  # 2-D, of any strides
    # Contiguous and float32 (float64 for such a table). SGD: none. Adagrad: `sum`. Row-wise: `sum`,
    # of shape [rows]. SparseAdam: `exp_avg` and `exp_avg_sq`.
    state: Sequence[Tensor]
    step: Tensor  # one int64 on the table's device, and no other table's; the step adds 1 to it
    options: UpdateOptions
    seed: int = 0  # for the random bits: 64 bits, and another for each parameter
    # One float32 or float64, which multiplies the summed gradient. It may be from 2^-250 to 2^250.
    gradient_scale: Tensor | None = None
    # Where a shard starts in its whole table. Only the random bits go by these.
    first_row: int = 0
    first_column: int = 0
