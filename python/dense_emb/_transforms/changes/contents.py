"""What a model holds, under names that its float and quantized copies share."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dense_emb._core import torch_private
from dense_emb._core.layout import split_flat
from dense_emb._tables.loading import CheckedLoading
from dense_emb._tables.rows import TableRows, is_dtensor
from dense_emb._tables.vocabulary import Vocabulary
from dense_emb._transforms.copying import require_module

_SHARDED_MODULES = {"ShardedModule", "FullyShardedDataParallel", "FSDPModule"}  # slow to import
_IS_SHARDED = (
    "is sharded, so no rank holds all of it. Keep a whole model in one process, load each full "
    "state dict into it, and publish the changes of that model"
)


class Held(NamedTuple):
    """A parameter or buffer."""

    tensor: Tensor
    module: nn.Module
    options: dict[str, Any]  # of a table: what gives its rows their meaning


class Contents(NamedTuple):
    """Whatever has several names is under each."""

    tensors: dict[str, Held]
    vocabularies: dict[str, Vocabulary]


def contents_of(model: nn.Module) -> Contents:
    require_module(model)
    contents, options = Contents({}, {}), dict[str, Any]()
    for prefix, module in _modules("", model):
        if isinstance(module, Vocabulary):  # its buffers differ between a model and its copy
            _require_plain(prefix[:-1], module.ids)
            contents.vocabularies[prefix[:-1]] = module
            continue
        if _SHARDED_MODULES & {kind.__name__ for kind in type(module).__mro__}:
            raise ValueError(f"{prefix[:-1] or 'the model'} {_IS_SHARDED}")
        if isinstance(module, CheckedLoading):
            options |= {prefix + key: own for key, own in module._table_options().items()}
        for tensors in torch_private.tensor_dicts(module):
            for key, tensor in tensors.items():
                if tensor is not None:
                    _require_plain(prefix + key, tensor)
                    own = options.get(prefix + key, {})
                    if tensor.dim() == 1 and (shapes := TableRows(tensor).flat_shapes):
                        own = own | {"table_shapes": shapes}
                    contents.tensors[prefix + key] = Held(tensor, module, own)
    return contents


def _modules(prefix: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    yield prefix, module
    for name, child in torch_private.submodules_of(module):
        is_wrapped = name == torch_private.name_of_wrapped(module)
        yield from _modules(prefix if is_wrapped else f"{prefix}{name}.", child)


def _require_plain(name: str, tensor: Tensor) -> None:
    if is_dtensor(tensor):
        raise ValueError(f"{name} {_IS_SHARDED}")
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(f"{name} has no values yet. Initialize or load the model first")
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not is_dense or torch_private.has_own_dispatch(tensor):
        raise ValueError(
            f"{name} is not a plain dense tensor, so its changes cannot be found. If it never "
            "changes, make it a plain attribute. Otherwise publish a submodule that lacks it"
        )


def parts_of(name: str, tensor: Tensor, options: dict[str, Any]) -> dict[str, Tensor]:
    """Views whose rows are published one by one. A vector or a scalar is one row."""
    tensor = tensor.detach()
    if shapes := options.get("table_shapes"):
        return {f"{name}[{n}]": table for n, table in enumerate(split_flat(tensor, shapes))}
    return {name: tensor if tensor.dim() > 1 else tensor.unsqueeze(0)}
