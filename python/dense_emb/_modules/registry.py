"""How each kind of module is transformed. A kind registers its handlers beside its class.

A handler takes a module of exactly its class, and may raise `LeftAlone`. It changes nothing, but
returns the change, so that a transform can first ask about every module.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

# Changes a module in place, so that its hooks and every reference to it stay. It may drop or
# replace a Parameter, but must not write to one.
Change = Callable[..., None]
Handler = Callable[[Any], Change]

# Of what torch keeps on every module, all but its contents: that is, the training flag and hooks.
_CONTENTS = {"_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"}
_SETTINGS = vars(nn.Module()).keys() - _CONTENTS

# For a class of another library: the module that has its handlers, if that is slow to import.
PLUGINS: dict[str, str] = {}


class LeftAlone(Exception):
    """Says why a module cannot be transformed."""


class Handlers:
    """By the full name of a class, so that its library need not be imported."""

    def __init__(self) -> None:
        self._by_name: dict[str, Handler] = {}

    def register(self, *kinds: type | str) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            self._by_name.update(dict.fromkeys(map(_full_name, kinds), handler))
            return handler

        return add

    def get(self, kind: type) -> Handler | None:
        if plugin := PLUGINS.get(_full_name(kind)):
            import_module(plugin)
        return self._by_name.get(_full_name(kind))


CONVERT = Handlers()
CONVERT_UNPOOLED = Handlers()  # with `embeddings=True`
QUANTIZE = Handlers()  # the change also takes a `Quantizer`
TO_TORCH = Handlers()


def _full_name(kind: type | str) -> str:
    return kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"


def kind_of(module: nn.Module) -> type:
    return parametrize.type_before_parametrizations(module)


def is_ours(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("dense_emb.") for kind in type(module).__mro__)


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    if parametrize.is_parametrized(module):
        # torch keeps a parametrization in a class made for it, which the module's copies share.
        made = type(module)
        module.__class__ = type(made.__name__, (kind,), dict(vars(made)))
    else:
        module.__class__ = kind


def to_class(kind: type[nn.Module]) -> Change:
    return partial(change_class, kind=kind)


def become(module: nn.Module, other: nn.Module) -> None:
    module.__class__ = type(other)
    for name, value in vars(other).items():
        if name in _CONTENTS:
            vars(module)[name].update(value)  # whatever the user has added stays
        elif name not in _SETTINGS:
            vars(module)[name] = value


def to_drop_in(peer: nn.Module, make: Callable[[Any], nn.Module]) -> Change:
    """For a module of another library, whose drop-in has other attributes."""
    if parametrize.is_parametrized(peer):
        raise LeftAlone("it is parametrized")
    return partial(become, other=make(peer))
