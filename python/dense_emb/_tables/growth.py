"""Adds rows to a parameter, and to all that has its shape: gradients and optimizer state."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge, increment_version
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer

from dense_emb._core import torch_private
from dense_emb._runtime.memory import prefer_huge_pages

T = TypeVar("T")
Group = dict[str, Any]


@torch.inference_mode(False)
@torch.no_grad()
def grow(name: str, weight: Tensor, rows: int, std: float, optimizer: Optimizer | None) -> None:
    """`weight` stays the same object, so that whatever holds it sees the new rows."""
    if optimizer is not None:
        _check_optimizer(weight, optimizer)
    old = weight.detach()  # a lookup in another thread may be about to take hold of this memory
    if rows == len(old):
        return
    if why := _why_memory_must_stay(old):
        raise ValueError(
            f"table {name!r} cannot be resized, since {why}, which later updates would miss. To "
            "give it memory of its own, first set weight.data = weight.data.clone()"
        )
    accumulator = _Accumulator(weight)
    optimizers = _optimizers_to_grow(weight, optimizer, accumulator.has_hooks)

    # Everything is allocated first, so that running out of memory changes nothing.
    table = nn.Parameter(old.new_empty(rows, old.shape[1]))
    prefer_huge_pages(table)
    table[: len(old)] = old
    new_rows = table[len(old) :].normal_(std=std)
    old_gradient = weight.grad  # held, since torch's setter is unsafe in threads if it frees it
    gradient = None if old_gradient is None else _extended(old_gradient, rows, 0)
    states = _grown_states(weight, new_rows, optimizers)
    other_dtype = old.new_empty(0, 0, dtype=torch.complex64)

    weight.grad = None
    # Autograd's accumulator expects gradients of the old shape, for as long as anything holds it.
    # The parameter gets a new one only when its dtype changes.
    weight.data = other_dtype
    weight.data = table
    weight.grad = gradient
    for state, grown in states:
        state.update(grown)
    accumulator.hand_over(name)
    _retire_data_parallel(weight)


def _why_memory_must_stay(table: Tensor) -> str | None:
    """`table` is an alias of the parameter, so two tensors hold its memory anyway."""
    if table.is_meta or table.numel() == 0:
        return None
    # Pinned memory is shared too, but only with the driver.
    if table.is_cpu and _is_in_shared_mapping(table.data_ptr()) and not table.is_pinned():
        return "it lies in a memory-mapped file or in shared memory"
    is_part = table.nbytes < table.untyped_storage().nbytes()
    if is_part and torch_private.tensors_sharing_memory(table) > 2:
        return "it is a view of a larger buffer"
    return None


def _is_in_shared_mapping(address: int) -> bool:
    """torch knows only the mappings that it made itself, and not NumPy's, for one."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, *_ = line.split()
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end:
            return permissions.endswith(b"s")
    return False


def _live(kind: type[T]) -> list[T]:
    """Every object of this class. A parameter does not know who holds it."""
    kinds = [kind]
    for parent in kinds:
        kinds += parent.__subclasses__()
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    # Not `get_objects`, whose list would hold what other threads are still building.
    found = [value for value in gc.get_referrers(*set(kinds)) if issubclass(type(value), kind)]
    if was_frozen:
        gc.freeze()
    return found


def _check_optimizer(weight: Tensor, optimizer: Optimizer) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}, but must be an Optimizer")
    if isinstance(optimizer, LBFGS):
        raise ValueError("LBFGS keeps no state by row. Resize without it, then make a new one")
    if _group_of(weight, optimizer) is None:
        raise ValueError("optimizer does not hold this table. Pass the one that trains it")


def _optimizers_to_grow(weight: Tensor, given: Optimizer | None, hooked: bool) -> list[Optimizer]:
    """Some of them may not hold `weight`."""
    if given is not None and weight in given.state and not hooked:
        return [given]
    found = [optimizer for optimizer in _live(Optimizer) if "param_groups" in vars(optimizer)]
    if given is not None or hooked:  # a wrapper or a hook steps one that the caller cannot name
        return found if given is None else [given, *found]
    # A forgotten optimizer raises at its next step, but a fused one would write past its state.
    return [o for o in found if any(group.get("fused") for group in o.param_groups)]


def _group_of(weight: Tensor, optimizer: Optimizer) -> Group | None:
    holding = (g for g in optimizer.param_groups if any(p is weight for p in g["params"]))
    return next(holding, None)


def _grown_states(
    weight: Tensor, new_rows: Tensor, optimizers: list[Optimizer]
) -> list[tuple[dict[str, Any], dict[str, Tensor]]]:
    """Each optimizer's state for `weight`, and the entries to put into it."""
    states = {}  # by identity, since a wrapper shows its inner optimizer's
    for optimizer in optimizers:
        group = _group_of(weight, optimizer)
        if group is None or not (state := optimizer.state.get(weight)) or id(state) in states:
            continue
        grown = {
            name: _extended(value, len(weight) + len(new_rows), _first_state(name, group, new_rows))
            for name, value in state.items()
            if _has_an_entry_for_each_row(name, value, len(weight))
        }
        states[id(state)] = state, grown
    return list(states.values())


def _has_an_entry_for_each_row(name: str, value: Any, rows: int) -> bool:
    # Adafactor's `col_var` is `[1, width]`, which a table of one row would pass for.
    return isinstance(value, Tensor) and value.shape[:1] == (rows,) and name != "col_var"


def _first_state(name: str, group: Group, new_rows: Tensor) -> Tensor | float:
    if name == "sum":  # Adagrad
        return group.get("initial_accumulator_value", 0)
    if name == "step_size":  # Rprop
        return group["lr"]
    if name == "ax":  # ASGD's average of the parameter
        return new_rows
    return 0


def _extended(tensor: Tensor, rows: int, fill: Tensor | float) -> Tensor:
    shape = rows, *tensor.shape[1:]
    if tensor.is_sparse:
        return tensor.clone().sparse_resize_(shape, tensor.sparse_dim(), tensor.dense_dim())
    extended = torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
    extended[: len(tensor)] = tensor
    extended[len(tensor) :] = fill
    return extended


class _Accumulator:
    """The autograd node that adds to a table's `.grad`. Growth replaces it."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._node = None if weight.is_inference() else _node_of(weight)
        self._before = _hooks(self._node.register_prehook) if self._node else []
        self._after = _hooks(self._node.register_hook) if self._node else []
        self.has_hooks = bool(self._before or self._after or torch_private.has_hooks(weight))

    def hand_over(self, name: str) -> None:
        """Gives the new node this one's hooks, and the gradients of forwards that have run."""
        if self._node is None:
            return
        weight, has_hooks, successor = self._weight, self.has_hooks, _node_of(self._weight)
        for hook in self._before:
            successor.register_prehook(hook)
        for hook in self._after:
            successor.register_hook(hook)
        if self._before or self._after:  # whoever set them keeps only the old node alive
            self._node.metadata["successor"] = successor  # type: ignore[index]

        def redirect(gradients: tuple[Tensor | None]) -> tuple[None]:
            if gradients[0] is None:
                return (None,)
            if has_hooks:  # they would run once for each node, on a part of the gradient
                raise RuntimeError(
                    f"table {name!r} has gradient hooks, and was resized between this backward and "
                    "its forward. Call resize between two steps"
                )
            _node_of(weight)(_extended(gradients[0], len(weight), 0))  # type: ignore[operator]
            return (None,)

        self._node.register_prehook(redirect)
        increment_version(weight)  # a backward that saved the table itself must not read it now


def _node_of(weight: Tensor) -> Node:
    """A frozen table may have one too, from before."""
    trains = weight.requires_grad
    node = get_gradient_edge(weight.requires_grad_()).node
    weight.requires_grad_(trains)
    return node


@dataclass
class _Hook:
    """A hook of an earlier node, which its first handle can still remove."""

    hooks: dict[int, Callable[..., Any]]
    key: int

    def __call__(self, *gradients: Any) -> Any:
        return self.hooks[self.key](*gradients) if self.key in self.hooks else None


def _hooks(register: Callable[..., Any]) -> list[_Hook]:
    """A node shows its hooks only to the handle of another."""
    with register(lambda *_: None) as handle:
        hooks = handle.hooks_dict_ref()
    return [hook if type(hook) is _Hook else _Hook(hooks, key) for key, hook in hooks.items()]


def _retire_data_parallel(weight: Tensor) -> None:
    """A wrapper's buckets have the old size, and each rank has drawn its own new rows."""
    if dist.is_available() and dist.is_initialized():
        for wrapper in _live(DistributedDataParallel):
            torch_private.intercept_ddp_forward(wrapper, weight, _refuse_data_parallel)


def _refuse_data_parallel(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "a dense_emb table was resized after this DistributedDataParallel was made, so its "
        "replicas would drift apart. Wrap the model again: DistributedDataParallel(wrapper.module)"
    )
