"""Copying a model, with some of its modules changed."""

import copy
from collections.abc import Callable, Container, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from dense_emb._autograd.distribution import release
from dense_emb._core.arguments import as_flag
from dense_emb._core.torch_private import tensor_dicts
from dense_emb._modules.registry import Change

Model = TypeVar("Model", bound=nn.Module)


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")


def changed_copy(
    model: Model,
    choose: Callable[[str, nn.Module], Change | None],
    share: bool,
    replaced: Mapping[nn.Module, Container[str]] | None = None,
) -> Model:
    """A deep copy of `model`, with the chosen changes made.

    Args:
        choose: sees each module of `model` and its name before anything is copied, and may raise.
        share: has the copy hold `model`'s very Parameters.
        replaced: for each module, the names of the tensors that its change replaces. The change
            gets the originals. `choose` may fill this in.
    """
    require_module(model)
    share = as_flag(share, "share")
    changes = [(module, choose(name, module)) for name, module in model.named_modules()]

    copies: dict[int, Any] = {id(p): p for p in model.parameters()} if share else {}
    for module in model.modules():
        for value in vars(module).values():
            # Pruning, for one, leaves a computed tensor on a module, which `deepcopy` refuses.
            if isinstance(value, Tensor) and not value.is_leaf:
                copies[id(value)] = value if share else value.detach().clone()
    # Only these places keep the original. Any other holder, such as a tied layer, gets a copy.
    for module, names in (replaced or {}).items():
        for tensors in tensor_dicts(module):
            copies[id(tensors)] = {
                name: tensor if name in names else copy.deepcopy(tensor, copies)
                for name, tensor in tensors.items()
            }
    result = copy.deepcopy(model, copies)
    for module, change in changes:
        release(copies[id(module)])
        if change is not None:
            change(copies[id(module)])
    return result
