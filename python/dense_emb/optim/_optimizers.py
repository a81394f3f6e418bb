"""The public optimizers: their arguments and their state. `_base.py` has what they share."""

from types import MappingProxyType

from torch import Tensor
from torch.optim.optimizer import ParamsT

from dense_emb._core.rules import Rule
from dense_emb.optim._base import RowOptimizer


class SGD(RowOptimizer):
    """Gradient descent on the rows in use: `w -= lr * g`. Its only state is `step`.

    A parameter of shape `[rows, ...]` is updated row by row. A row whose gradient is all zeros is
    left alone, whether the gradient is lazy, sparse or dense.

    Args:
        params: float parameters, or groups of them, as for torch's optimizers.
        lr: the learning rate. A CUDA graph reads a tensor of one element anew at each replay.
        weight_decay: adds `weight_decay * w` to the gradient of each row in use.
        decoupled_weight_decay: instead, first multiplies such a row by `1 - lr * weight_decay`.
        stochastic_rounding: rounds float16 and bfloat16 up or down at random, so that small
            updates count on average. Otherwise they round to nearest.
        seed: of that rounding, which never uses torch's generator. If an earlier optimizer has
            rounded a group's tables, its seed is mixed in, so that the bits do not repeat.
        lazy: gives the tables lazy gradients, so that no dense gradient is made.
    """

    _rule = Rule.SGD
    _torch_options = MappingProxyType(
        {"momentum": 0, "dampening": 0, "nesterov": False, "maximize": False}
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        lazy: bool = True,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            stochastic_rounding=stochastic_rounding,
            seed=seed,
            lazy=lazy,
        )


class _Adagrad(RowOptimizer):
    _state_names = ("sum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        *,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        lazy: bool = True,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            stochastic_rounding=stochastic_rounding,
            seed=seed,
            lazy=lazy,
        )

    def share_memory(self) -> None:
        """As in torch: moves the sums to shared memory, for processes that train one model."""
        self._follow_parameters()
        for parameter in self._parameters():
            if "sum" in self.state.get(parameter, ()):
                self.state[parameter]["sum"].share_memory_()


class Adagrad(_Adagrad):
    """torch's Adagrad on the rows in use: `sum += g * g`, then `w -= lr * g / (sqrt(sum) + eps)`.

    Its state is `step`, and a float32 `sum` of the parameter's shape `[rows, ...]`.

    Args:
        lr_decay: divides `lr` by `1 + (step - 1) * lr_decay`.
        initial_accumulator_value: what `sum` starts as.

    `SGD` describes the other arguments.
    """

    _rule = Rule.ADAGRAD


class RowwiseAdagrad(_Adagrad):
    """`Adagrad`, with the same arguments, but one sum for each row: `sum += mean(g * g)`.

    For a parameter of shape `[rows, ...]`, its state is `step`, and a float32 `sum` of `[rows]`.
    """

    _rule = Rule.ROWWISE_ADAGRAD


class SparseAdam(RowOptimizer):
    """torch's SparseAdam: Adam on the rows in use. It also takes lazy and dense gradients.

    Its state is `step`, and float32 `exp_avg` and `exp_avg_sq` of the parameter's `[rows, ...]`.

    Args:
        betas: how much of each average is kept when its row is updated.
        eps: added to `sqrt(exp_avg_sq)` before the bias correction, where `Adam` adds it after.

    `SGD` describes the other arguments.
    """

    _rule = Rule.SPARSE_ADAM
    _state_names = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        lazy: bool = True,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            stochastic_rounding=stochastic_rounding,
            seed=seed,
            lazy=lazy,
        )
