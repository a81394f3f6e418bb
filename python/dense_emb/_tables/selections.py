"""Keeps a module and its selections on the same tables, when a parameter is replaced."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from dense_emb._core.torch_private import registered_tensor, replace_tensor


class Family:
    """A module, its selections, and theirs. It keeps none of them alive, and pickles none."""

    def __init__(self) -> None:
        self.members: weakref.WeakSet[SharedTables] = weakref.WeakSet()

    def __reduce__(self) -> Any:
        return Family, ()  # the members that are copied with it join the copy


class SharedTables(nn.Module):
    """A parameter that replaces a table does so in the whole family.

    A selection cannot follow a table that its source now computes, and then raises.
    """

    _weight_names: list[str]
    _family: Family | None = None
    _generation = 0  # how many calls of `select` made it
    _lost_weights: tuple[str, ...] = ()

    def _share_with(self, selection: "SharedTables") -> None:
        self._family = selection._family = self._family or Family()
        self._family.members.update([self, selection])
        selection._generation = self._generation + 1

    def _relatives(self) -> list["SharedTables"]:
        return [m for m in self._family.members if m is not self] if self._family else []

    def _require_current_weights(self) -> None:
        if self._lost_weights:
            raise RuntimeError(
                f"this selection cannot read {list(self._lost_weights)}, which its source now "
                "computes from other parameters, as under a parametrization, pruning or FSDP. "
                "Call the source, or wrap one module that holds both"
            )

    @contextmanager
    def _passing_on(self, names: Iterable[str]) -> Iterator[None]:
        before = {name: _held(self, name) for name in names if name in self._weight_names}
        yield
        for name, old in before.items():
            if (new := _held(self, name)) is not old:
                for relative in self._relatives():
                    if name in relative._weight_names:
                        self._pass_on(relative, name, old, new)

    def _pass_on(self, relative: "SharedTables", name: str, old: Any, new: Any) -> None:
        theirs = _held(relative, name)
        if theirs is old and isinstance(old, nn.Parameter) and isinstance(new, nn.Parameter):
            replace_tensor(relative, name, new)
        elif theirs is new and new is not None:  # FSDP gives each holder the same view in turn
            for module in self, relative:
                module._lost_weights = tuple(n for n in module._lost_weights if n != name)
        elif relative._generation > self._generation and name not in relative._lost_weights:
            relative._lost_weights += (name,)

    # The ways in which torch replaces a parameter.

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        with self._passing_on([name] if self._family else []):
            super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        with self._passing_on(self._weight_names if self._family else []):
            return super()._apply(fn, recurse)

    def __setattr__(self, name: str, value: Any) -> None:
        # Where a class has this method, `fully_shard` also goes through `register_parameter`.
        if self._family is None or isinstance(value, nn.Parameter):
            return super().__setattr__(name, value)
        with self._passing_on([name]):
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        with self._passing_on([name] if self._family else []):
            super().__delattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._family:
            self._family.members.add(self)


def _held(module: nn.Module, name: str) -> Tensor | None:
    return vars(module).get(name, registered_tensor(module, name))
