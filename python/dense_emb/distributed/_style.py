"""Checks a plan, and places the tables by it."""

from collections.abc import Mapping
from typing import Literal

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from dense_emb._autograd.dtensor_overflow import check_each_placement
from dense_emb._autograd.dtensor_shards import COLUMNS, REPLICATED, ROWS, refuse_sparse
from dense_emb._modules.dynamic_tables import REPLICATE
from dense_emb._modules.embedding_bags import EmbeddingBags
from dense_emb.distributed._lookup import ShardedLookup
from dense_emb.optim._replaced import note_replacement

_PLACEMENTS = {"rows": ROWS, "columns": COLUMNS, None: REPLICATED}


def _refuse_untied(_: Tensor) -> None:
    raise RuntimeError(
        "a layer still uses a table that dense_emb's EmbeddingBagsParallel has replaced, so the "
        "two are no longer tied. Tie them after sharding"
    )


class EmbeddingBagsParallel(ParallelStyle):
    """A style for `parallelize_module` that shards an `EmbeddingBags` over a 1-D mesh.

    Every rank of the mesh passes the same batch, and gets the whole output, as ordinary tensors.
    The output's gradient must be the same on every rank too. Ranks exchange pooled rows, never a
    table. Each table becomes a new `DTensor` parameter, so make the optimizer afterwards.

    Args:
        tables: "rows" or "columns" for each table to shard, by name. The others are replicated.
            A table of mode "max" cannot be sharded by rows.
    """

    def __init__(self, tables: Mapping[str, Literal["rows", "columns"]]) -> None:
        super().__init__()
        if not isinstance(tables, Mapping):
            raise TypeError(f"tables is {tables!r}, but must be a dict, such as {{'user': 'rows'}}")
        for name, way in tables.items():
            if way not in ("rows", "columns"):
                raise ValueError(f"tables[{name!r}] is {way!r}, but must be 'rows' or 'columns'")
        self._tables = dict(tables)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, EmbeddingBags):
            raise TypeError(
                f"EmbeddingBagsParallel shards a dense_emb.EmbeddingBags, but was given a "
                f"{type(module).__name__}"
            )
        if device_mesh.ndim != 1:
            raise ValueError(
                f"device_mesh has {device_mesh.ndim} dimensions, but must have one; pass a slice, "
                "such as mesh['tp']"
            )
        refuse_sparse(module.sparse)
        placed = {
            weight: self._place(weight, device_mesh, placement)
            for weight, placement in self._plan(module, device_mesh).items()
        }
        for name, weight in module.weights.items():
            module.register_parameter(f"{name}_weight", placed[weight])
        for old, new in placed.items():
            if old is not new:
                note_replacement(old, new)
                if old.requires_grad:
                    old.register_hook(_refuse_untied)
        check_each_placement()
        module._sharded_lookup = ShardedLookup(device_mesh)
        return module

    def _plan(self, module: EmbeddingBags, mesh: DeviceMesh) -> dict[nn.Parameter, Placement]:
        """Where each parameter goes. All is checked here, so that a refusal changes nothing."""
        weights = module.weights
        if unknown := [name for name in self._tables if name not in weights]:
            raise ValueError(f"the plan names {unknown}, but the tables are {list(weights)}")
        if dynamic := list(module._vocabularies()):
            raise ValueError(
                f"table {dynamic[0]!r} is dynamic, so it cannot be sharded. {REPLICATE}"
            )
        plan: dict[nn.Parameter, Placement] = {}
        first_names: dict[Tensor, str] = {}
        for name, weight in weights.items():
            placement = _PLACEMENTS[self._tables.get(name)]
            first_name = first_names.setdefault(weight, name)
            if plan.setdefault(weight, placement) != placement:
                raise ValueError(
                    f"tables {first_name!r} and {name!r} are tied, so they must be placed alike"
                )
            if placement == ROWS and module._tables[name].mode == "max":
                raise ValueError(
                    f"table {name!r} has mode 'max', which cannot be sharded by rows; use 'columns'"
                )
            if isinstance(weight, DTensor) and (
                module._sharded_lookup is None
                or weight.device_mesh != mesh
                or weight.placements != (placement,)
            ):
                raise ValueError(
                    f"table {name!r} is already placed as {weight.placements} on "
                    f"{weight.device_mesh}. Apply EmbeddingBagsParallel before fully_shard. "
                    "To change a plan, save with torch.distributed.checkpoint, and load into a new "
                    "module"
                )
        return plan

    def _place(self, weight: nn.Parameter, mesh: DeviceMesh, placement: Placement) -> nn.Parameter:
        if isinstance(weight, DTensor):
            return weight
        table = weight.detach().contiguous()
        placed = distribute_tensor(table, mesh, [placement], src_data_rank=self.src_data_rank)
        # A shard may be a view, which would keep the whole table's memory alive.
        return nn.Parameter(placed.clone(), requires_grad=weight.requires_grad)
