"""Several optimizers as one. It keeps no groups or state of its own, so none can go stale."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from dense_emb._core import torch_private
from dense_emb.optim._base import RowOptimizer, with_hooks
from dense_emb.optim._file_state import loading_last
from dense_emb.optim._joined_state_dicts import StateDict, join, split
from dense_emb.optim._options import Group


class Combined(Optimizer):
    """One optimizer, for whatever takes only one. It steps its members in their order.

    `param_groups` are the members' own, and `state` reads and writes theirs.

    Args:
        members: optimizers of any kind. No parameter may be in two of them.
    """

    members: tuple[Optimizer, ...]
    profile_hook_step = staticmethod(with_hooks)  # type: ignore[assignment]

    def __init__(self, *members: Optimizer) -> None:
        if not members:
            raise ValueError("Combined needs at least one optimizer")
        for member in members:
            _check_member(member)
        self.__setstate__({"members": members})  # torch's constructor would make groups
        _check_disjoint(members)

    def __getstate__(self) -> dict[str, Any]:
        return {"members": self.members}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "defaults": _shared_defaults(state["members"])})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.members))})"

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        _pass_on_momentum(self.members)
        return _Groups(group for member in self.members for group in member.param_groups)

    @property  # type: ignore[override]
    def state(self) -> "_State":
        return _State(self.members)

    @state.setter
    def state(self, new: Mapping[Any, Any]) -> None:
        entries = [(self.state.holder(key), key, value) for key, value in new.items()]
        self.state.clear()
        for holder, key, value in entries:
            holder[key] = value

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group to the last member. For another, call that member's `add_param_group`."""
        if isinstance(param_group, dict):
            given = param_group["params"]
            if isinstance(given, Iterator):
                given = param_group["params"] = list(given)
            listed = [given] if isinstance(given, Tensor) else given
            added = [entry[1] if isinstance(entry, tuple) else entry for entry in listed]
            _check_disjoint(self.members, added)
        self.members[-1].add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps every member.

        Returns:
            What `closure` does, which is called once, first.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        _prepare_step(self.members)
        for member in self.members:
            member.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch."""
        for member in self.members:
            member.zero_grad(set_to_none=set_to_none)

    def state_dict(self) -> StateDict:
        """In torch's form, with the parameters numbered through all groups."""
        for hook in torch_private.optimizer_hooks(self, "state_dict_pre"):
            hook(self)
        _pass_on_momentum(self.members)
        saved = join([member.state_dict() for member in self.members])
        return self._through_hooks("state_dict_post", saved)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """If one member refuses its part, none has changed."""
        saved = self._through_hooks("load_state_dict_pre", dict(state_dict))
        parts = split(saved, [member.param_groups for member in self.members])
        # A load replaces an optimizer's state and groups, and leaves the old ones whole.
        before = [(leaf, leaf.state, leaf.param_groups) for leaf in _leaves(self)]
        try:
            # A load into a file cannot be undone. So ours go last, and several write at the end.
            with loading_last() if _count_ours(self) > 1 else nullcontext():
                pairs = zip(self.members, parts, strict=True)
                for member, part in sorted(pairs, key=lambda pair: _count_ours(pair[0])):
                    member.load_state_dict(part)
        except BaseException:
            for leaf, state, groups in before:
                if leaf.state is not state:
                    leaf.__setstate__({"state": state, "param_groups": groups})
            raise
        for hook in torch_private.optimizer_hooks(self, "load_state_dict_post"):
            hook(self)

    def _through_hooks(self, kind: str, saved: StateDict) -> StateDict:
        for hook in torch_private.optimizer_hooks(self, kind):
            if (changed := hook(self, saved)) is not None:
                saved = changed
        return saved


class _Groups(list[Group]):
    """A change to this list would reach no member."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "the list of a Combined's groups cannot be changed. Call add_param_group, or change "
            "the param_groups of one of its members"
        )

    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> Any:
        return list, (list(self),)


class _State(MutableMapping[Any, Any]):
    """The members' state. As in torch, to read a parameter's makes an empty one."""

    def __init__(self, members: tuple[Optimizer, ...]) -> None:
        self._members = members

    def holder(self, key: Any) -> MutableMapping[Any, Any]:
        if not isinstance(key, Tensor):  # a key of the user's own
            return next((m for m in self._members if key in m.state), self._members[0]).state
        for member in self._members:
            if key in member.state:
                return member.state
        for member in self._members:
            if id(key) in map(id, _parameters(member)):
                return member.state
        raise KeyError("no member of this Combined holds that parameter. First put it in a group")

    def __getitem__(self, key: Any) -> Any:
        return self.holder(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.holder(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.holder(key)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(dict.fromkeys(key for member in self._members for key in member.state))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, key: Any) -> bool:
        return any(key in member.state for member in self._members)

    def __bool__(self) -> bool:
        # A distributed checkpoint makes an optimizer's state only if there is none at all. Ours
        # have theirs from the start, so AdamW's would never be made, nor loaded.
        if make_state := torch_private.checkpoints_state_maker():
            for member in self._members:
                make_state(member)
            return True
        return len(self) > 0

    def __repr__(self) -> str:
        return repr(dict(self))

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 - this is `get`

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self.holder(key).setdefault(key, default)

    def pop(self, key: Any, *default: Any) -> Any:
        return (self.holder(key) if key in self else {}).pop(key, *default)

    def clear(self) -> None:
        for member in self._members:
            member.state.clear()


def _check_member(member: Any) -> None:
    if not isinstance(member, Optimizer):
        raise TypeError(
            f"a member is a {type(member).__name__}, but must be an Optimizer: "
            "Combined(first, second)"
        )
    closure = inspect.signature(type(member).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ValueError(
            f"{type(member).__name__} calls the closure itself, and Combined calls it once for "
            "all members. Step that optimizer apart"
        )


def _check_disjoint(members: Iterable[Optimizer], added: Iterable[Tensor] = ()) -> None:
    seen = set(map(id, added))
    for member in members:
        parameters = _parameters(member)
        if not seen.isdisjoint(map(id, parameters)):
            shared = next(parameter for parameter in parameters if id(parameter) in seen)
            raise ValueError(
                f"a parameter of shape {list(shared.shape)} is given twice to a Combined, so it "
                "would step twice. dense_emb.split_parameters(model) lists each one once"
            )
        seen.update(map(id, parameters))


@torch_private.never_compiled
def _prepare_step(members: tuple[Optimizer, ...]) -> None:
    _check_disjoint(members)  # a member may have been given a group since
    _pass_on_momentum(members)


def _shared_defaults(members: tuple[Optimizer, ...]) -> dict[str, Any]:
    """The options that every member has, with the first one's values."""
    every = [member.defaults for member in members]
    shared = {name: value for name, value in every[0].items() if all(name in d for d in every)}
    if "betas" not in shared and any("betas" in d or "momentum" in d for d in every):
        shared.setdefault("momentum", 0)  # for `_pass_on_momentum`
    return shared


def _pass_on_momentum(members: tuple[Optimizer, ...]) -> None:
    """OneCycleLR and CyclicLR write one key into all groups, but each member knows its own."""
    for member in members:
        for group in member.param_groups:
            if "max_momentum" in group and "momentum" in group:
                if "betas" in member.defaults:
                    group["betas"] = (group.pop("momentum"), *group["betas"][1:])
                elif "momentum" not in member.defaults:
                    del group["momentum"]


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _leaves(optimizer: Optimizer) -> list[Optimizer]:
    if isinstance(wrapped := getattr(optimizer, "optimizer", None), Optimizer):
        return _leaves(wrapped)  # Accelerate's and Lightning's wrappers
    if not isinstance(optimizer, Combined):
        return [optimizer]
    return [leaf for member in optimizer.members for leaf in _leaves(member)]


def _count_ours(optimizer: Optimizer) -> int:
    return sum(isinstance(leaf, RowOptimizer) for leaf in _leaves(optimizer))
