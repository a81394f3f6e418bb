"""`distribute_tables`: checks a model, and places its tables."""

import itertools
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from dense_emb._autograd.distribution import (
    Distribution,
    distribution_of,
)
from dense_emb._core import torch_private
from dense_emb._files.file_table import file_table
from dense_emb._modules.named_tables import NamedTables
from dense_emb._tables.rows import is_dtensor
from dense_emb._tables.vocabulary import Vocabulary
from dense_emb._transforms.copying import require_module
from dense_emb.distributed._distributed_tables import (
    DistributedTables,
    modules_of_tables,
    table_at,
    vocabulary_at,
)
from dense_emb.distributed._messages import Message, exchange, new_buffer, report_failure
from dense_emb.optim._replaced import note_replacement

Model = TypeVar("Model", bound=nn.Module)

_STARTING = "distributing a model's tables"
_calls = itertools.count(1)


def distribute_tables(
    model: Model, shard: Iterable[str] = (), mesh: DeviceMesh | None = None
) -> Model:
    """Trains the tables of `model` on all ranks' batches, and makes DDP ignore them.

    Every rank calls it, on the module that DDP will wrap, before making the optimizer. After each
    backward, a table's gradient is the mean of the ranks' gradients, and is still lazy.

    Args:
        shard: the tables to shard by rows, as `named_parameters()` names them. Each becomes a
            `DTensor`. The others are replicated. All start from rank 0's values.
        mesh: a 1-D mesh. By default all ranks.

    Returns:
        `model`.
    """
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("distribute_tables needs torch.distributed.init_process_group first")
    if mesh is None:
        has_gpus = "nccl" in dist.get_backend_config() and torch.cuda.is_available()
        on_gpu = isinstance(model, nn.Module) and any(p.is_cuda for p in model.parameters())
        mesh = init_device_mesh("cuda" if has_gpus or on_gpu else "cpu", (dist.get_world_size(),))
    if mesh.ndim != 1:
        raise ValueError(f"mesh has {mesh.ndim} dimensions, but must have one, such as mesh['dp']")
    try:
        names, sharded = _find_tables(model, shard)
    except Exception:
        report_failure(mesh)
        raise
    facts = [[n, t in sharded, str(t.dtype), t.is_meta, *t.shape] for t, n in names.items()]
    for path, module in modules_of_tables(model):
        for name in module._vocabularies() if isinstance(module, NamedTables) else ():
            facts.append([path, name, repr(module._tables[name])])
    answers = exchange([Message([next(_calls), facts])] * mesh.size(), mesh, _STARTING)
    for rank, ((_, theirs), _) in enumerate(answers):
        if theirs != facts:
            raise ValueError(
                f"distribute_tables needs the same tables and the same shard on every rank, but "
                f"this rank has {[f for f in facts if f not in theirs]} and rank {rank} "
                f"{[f for f in theirs if f not in facts]} (names, sharded, dtype, meta, shape)"
            )
    if earlier := _earlier_call(model):  # Lightning calls `setup` for each stage
        if earlier.mesh != mesh or sharded != set(filter(is_dtensor, names)):
            raise ValueError("model is already distributed, with another shard or mesh")
        return model
    for table in [table for table in names if table in sharded]:
        placed = _sharded(table, mesh)
        note_replacement(table, placed)
        for name in names[table]:
            owner, _, key = name.rpartition(".")
            model.get_submodule(owner).register_parameter(key, placed)
    every_name = [name for own in names.values() for name in own]
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Vocabulary):
            every_name += [name for name, _ in module.named_buffers(path)]
    torch_private.have_ddp_ignore(model, every_name)
    DistributedTables(model, names, sharded, mesh, call=answers[0].facts[0]).broadcast_new_tables()
    return model


def _earlier_call(model: nn.Module) -> DistributedTables | None:
    earlier = distribution_of(model)
    return earlier if isinstance(earlier, DistributedTables) and earlier.model() is model else None


def _find_tables(model: nn.Module, shard: Any) -> tuple[dict[Tensor, list[str]], set[Tensor]]:
    """Each table with all its names, and those to shard. Whatever is refused is refused here."""
    require_module(model)
    if isinstance(shard, str):
        raise TypeError(f"shard is {shard!r}, but must be a list of names")
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise ValueError("call distribute_tables before DistributedDataParallel wraps the model")
    owned: dict[str, Any] = {}
    dynamic = set()
    for prefix, module in modules_of_tables(model):
        for key in module._table_options():
            name = f"{prefix}.{key}".removeprefix(".")
            owned[name] = table = table_at(module, key)
            if why := _why_not(module, table, _earlier_call(model)):
                raise ValueError(f"distribute_tables cannot take {name!r}: {why}")
            if vocabulary_at(module, key):
                dynamic.add(table)
    owned = {name: table for name, table in owned.items() if table.is_floating_point()}
    if not owned:
        raise ValueError("model has no table of dense_emb's. First call dense_emb.convert(model)")
    names: dict[Tensor, list[str]] = {table: [] for table in owned.values()}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.get(parameter, []).append(name)
    shard = list(shard)
    if unknown := [name for name in shard if name not in owned]:
        raise ValueError(f"shard names {unknown}, but the tables are {list(owned)}")
    for name in shard:
        if owned[name].dim() != 2:
            raise ValueError(f"{name!r} holds tables back to back, so it can only be replicated")
        if owned[name] in dynamic:
            raise ValueError(f"{name!r} is dynamic, so it can only be replicated")
        if tied := [other for other in names[owned[name]] if other not in owned]:
            raise ValueError(
                f"{name!r} is tied to the layer {tied[0]!r}, so it can only be replicated"
            )
    return names, {owned[name] for name in shard}


def _why_not(module: nn.Module, table: Tensor | None, earlier: Distribution | None) -> str | None:
    if not isinstance(table, nn.Parameter):
        return "it is computed from other parameters. Remove its parametrization or pruning"
    if earlier and not distribution_of(table) and table.is_floating_point():
        return "it was added after the model was distributed. Add it before the first call"
    if distribution_of(table) not in (None, earlier) or (is_dtensor(table) and not earlier):
        return "it is already distributed"
    if file_table(table):
        return (
            "it is in a file, which has one writer. Load its state dict into a model without files"
        )
    if getattr(module, "sparse", False):
        return "it has sparse=True. Use sparse=False, and dense_emb.optim"
    if getattr(module, "max_norm", None) is not None:
        return "its max_norm would change other rows on each rank. Leave that option out"
    return None


def _sharded(table: Tensor, mesh: DeviceMesh) -> nn.Parameter:
    placed = distribute_tensor(table.detach().contiguous(), mesh, [Shard(0)])
    if not table.is_meta:  # the shard may be a view, which would keep the whole table alive
        shard = placed.to_local()
        shard = new_buffer(shard.numel(), mesh, shard.dtype).view_as(shard).copy_(shard)
        placed = DTensor.from_local(
            shard, mesh, [Shard(0)], shape=placed.shape, stride=placed.stride()
        )
    return nn.Parameter(placed, requires_grad=table.requires_grad)
