"""Adds rows to a parameter, and to all that has its shape: gradients and optimizer state."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge, increment_version
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer

from dense_emb._autograd.distribution import distribution_of
from dense_emb._core import torch_private
from dense_emb._core.commits import Commit
from dense_emb._files.file_table import file_table
from dense_emb._lazy.gradient import is_lazy, with_more_rows
from dense_emb._runtime.memory import prefer_huge_pages
from dense_emb._tables import row_state


@torch.inference_mode(False)
@torch.no_grad()
def prepare(
    name: str, weight: Tensor, rows: int, std: float | None, optimizers: list[Optimizer]
) -> Commit:
    """Allocates all, so that running out of memory changes nothing, and returns the change.

    `weight` stays the same object, so that whatever holds it sees the new rows. It shrinks only to
    be loaded, and then loses its gradient.

    Args:
        std: of the new rows. With None they are zeros.
        optimizers: whose state is to follow. Some of them may not hold `weight`.
    """
    old = weight.detach()  # a lookup in another thread may be about to take hold of this memory
    if file_table(weight):
        raise ValueError(
            f"table {name!r} is in a file, which cannot grow. Make files for a larger model, and "
            "copy the rows into its table"
        )
    if why := _why_memory_must_stay(old):
        raise ValueError(
            f"table {name!r} cannot be resized, since {why}, which later updates would miss. To "
            "give it memory of its own, first set weight.data = weight.data.clone()"
        )
    accumulator = _Accumulator(weight)
    with torch.inference_mode(weight.is_inference()):  # `data` cannot turn one kind into the other
        table = _resized(old, rows, 0 if std is None else None)
        new_rows = table[len(old) :] if std is None else table[len(old) :].normal_(std=std)
        other_dtype = old.new_empty(0, 0, dtype=torch.complex64)
    old_gradient = weight.grad  # held, since torch's setter is unsafe in threads if it frees it
    gradient = None if old_gradient is None or rows < len(old) else _resized(old_gradient, rows, 0)
    states = _resized_states(weight, rows, new_rows, optimizers)

    @torch.inference_mode(False)
    @torch.no_grad()
    def commit(_held: Any = (old, old_gradient)) -> None:
        weight.grad = None
        # Autograd's accumulator expects gradients of the old shape, for as long as anything holds
        # it. The parameter gets a new one only when its dtype changes.
        weight.data = other_dtype
        weight.data = table
        weight.grad = gradient
        for state, resized in states:
            state.update(resized)
        accumulator.hand_over(name)
        _retire_data_parallel(weight)

    return commit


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


def check_optimizer(weight: Tensor, optimizer: Optimizer) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}, but must be an Optimizer")
    if isinstance(optimizer, LBFGS):
        raise ValueError("LBFGS keeps no state by row. Resize without it, then make a new one")
    if weight not in row_state.groups_by_parameter(optimizer):
        raise ValueError("optimizer does not hold this table. Pass the one that trains it")


@torch.inference_mode(False)
def has_hooks(weight: Tensor) -> bool:
    return _Accumulator(weight).has_hooks


def optimizers_to_grow(weight: Tensor, given: Optimizer | None) -> list[Optimizer]:
    found = row_state.holders_of(weight, row_state.live_optimizers())
    if given is not None or has_hooks(weight):  # the caller may be unable to name them all
        return found if given is None else [given, *found]
    # A forgotten optimizer raises at its next step, but a fused one would write past its state.
    return [o for o in found if any(group.get("fused") for group in o.param_groups)]


def _resized_states(
    weight: Tensor, rows: int, new_rows: Tensor, optimizers: list[Optimizer]
) -> list[tuple[dict[str, Any], dict[str, Tensor]]]:
    """Each optimizer's state for `weight`, and the entries to put into it."""
    states = {}  # by identity, since a wrapper shows its inner optimizer's
    for optimizer in optimizers:
        group = row_state.groups_by_parameter(optimizer).get(weight)
        if group is None or not (state := optimizer.state.get(weight)) or id(state) in states:
            continue
        resized = {
            name: _resized(value, rows, row_state.first_value(name, group, new_rows))
            for name, value in row_state.entries(optimizer, weight).items()
        }
        states[id(state)] = state, resized
    return list(states.values())


def _resized(tensor: Tensor, rows: int, fill: Tensor | float | None) -> Tensor:
    shape = rows, *tensor.shape[1:]
    if is_lazy(tensor):
        return with_more_rows(tensor, rows)
    if tensor.is_sparse:
        resize = Tensor.sparse_resize_ if rows > len(tensor) else Tensor.sparse_resize_and_clear_
        return resize(tensor.clone(), shape, tensor.sparse_dim(), tensor.dense_dim())
    resized = torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
    prefer_huge_pages(nn.Parameter(resized, requires_grad=False))
    resized[: len(tensor)] = tensor[:rows]
    if fill is not None:
        resized[len(tensor) :] = fill
    return resized


class _Accumulator:
    """The autograd node that adds to a table's `.grad`. Growth replaces it."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        can_train = weight.is_floating_point() and not weight.is_inference()
        self._node = _node_of(weight) if can_train else None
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
            _node_of(weight)(_resized(gradients[0], len(weight), 0))  # type: ignore[operator]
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
    if dist.is_available() and dist.is_initialized() and not distribution_of(weight):
        for wrapper in row_state.live(DistributedDataParallel):
            torch_private.intercept_ddp_forward(wrapper, weight, _refuse_data_parallel)


def _refuse_data_parallel(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "a dense_emb table was resized after this DistributedDataParallel was made, so its "
        "replicas would drift apart. Wrap the model again: "
        "DistributedDataParallel(wrapper.module). A dynamic table also needs distribute_tables"
    )
