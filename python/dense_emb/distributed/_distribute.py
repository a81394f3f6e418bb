"""`distribute_tables`: checks a model, places its tables, and watches its backward passes."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from dense_emb._autograd.distribution import (
    DISTRIBUTION,
    Distribution,
    before_forward,
    distribution_of,
    refuse_to_save,
    release,
)
from dense_emb._autograd.under_ddp import reduced_by_running_ddp
from dense_emb._core import torch_private
from dense_emb._core.options import LookupOptions
from dense_emb._core.torch_private import registered_tensor, version_of
from dense_emb._files.file_table import file_table
from dense_emb._modules.named_tables import NamedTables
from dense_emb._ops.inputs import Inputs
from dense_emb._ops.sources import NO_TABLE, Backward, GradientSource
from dense_emb._ops.vocabulary import Commit, Search
from dense_emb._tables.loading import CheckedLoading
from dense_emb._tables.rows import is_dtensor
from dense_emb._tables.vocabulary import Vocabulary
from dense_emb._transforms.copying import require_module
from dense_emb.distributed import _admission
from dense_emb.distributed._agreement import check_equal_replicas, check_wrapper
from dense_emb.distributed._gradient_exchange import exchange_gradients
from dense_emb.distributed._messages import Message, exchange, new_buffer, report_failure
from dense_emb.distributed._row_shards import sharded_lookup
from dense_emb.optim._replaced import note_replacement

Model = TypeVar("Model", bound=nn.Module)

_BROADCAST_ELEMENTS = 1 << 24  # at once, where they must be copied first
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
    answers = exchange([Message([next(_calls), facts])] * mesh.size(), mesh, _STARTING)
    for rank, ((_, theirs), _) in enumerate(answers):
        if theirs != facts:
            raise ValueError(
                f"distribute_tables needs the same tables and the same shard on every rank, but "
                f"this rank has {[f for f in facts if f not in theirs]} and rank {rank} "
                f"{[f for f in theirs if f not in facts]} (names, sharded, dtype, meta, shape)"
            )
    if earlier := _earlier_call(model):  # Lightning calls `setup` for each stage
        if earlier._mesh != mesh or sharded != set(filter(is_dtensor, names)):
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
    _Tables(model, names, sharded, mesh, call=answers[0].facts[0]).broadcast_new_tables()
    return model


def _earlier_call(model: nn.Module) -> "_Tables | None":
    earlier = distribution_of(model)
    return earlier if isinstance(earlier, _Tables) and earlier._model() is model else None


def _modules_of_tables(model: nn.Module) -> list[tuple[str, Any]]:
    modules = model.named_modules(remove_duplicate=False)
    return [(name, module) for name, module in modules if isinstance(module, CheckedLoading)]


def _vocabularies(model: nn.Module) -> dict[Tensor | None, Vocabulary]:
    """By their tables."""
    return {
        registered_tensor(module, f"{name}_weight"): vocabulary
        for module in model.modules()
        if isinstance(module, NamedTables)
        for name, vocabulary in module._vocabularies().items()
    }


def _find_tables(model: nn.Module, shard: Any) -> tuple[dict[Tensor, list[str]], set[Tensor]]:
    """Each table with all its names, and those to shard. Whatever is refused is refused here."""
    require_module(model)
    if isinstance(shard, str):
        raise TypeError(f"shard is {shard!r}, but must be a list of names")
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise ValueError("call distribute_tables before DistributedDataParallel wraps the model")
    owned: dict[str, Any] = {}
    for prefix, module in _modules_of_tables(model):
        for key in module._table_options():
            name = f"{prefix}.{key}".removeprefix(".")
            owned[name] = table = _parameter(module, key)
            if why := _why_not(module, table, _earlier_call(model)):
                raise ValueError(f"distribute_tables cannot take {name!r}: {why}")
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
        if owned[name] in _vocabularies(model):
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


class _Pass:
    """What a backward has brought. Its callback alone holds it, so a failed one leaves nothing."""

    def __init__(self, ranks: int) -> None:
        self.versions: dict[int, int] = {}  # by `id`, of the parameters that have a new gradient
        self.to_owners: list[list[tuple[Backward, list[Any]]]] = [[] for _ in range(ranks)]


class _Tables(Distribution):
    """The modules hold it. It finds the tables through them, since a table may be replaced."""

    def __init__(
        self,
        model: nn.Module,
        names: dict[Tensor, list[str]],
        sharded: set[Tensor],
        mesh: Any,
        call: int,
    ) -> None:
        self._mesh, self._model = mesh, weakref.ref(model)
        self._places = []  # for each name: its module, its key there, and whether it is sharded
        for table, own in names.items():
            for path, _, key in (name.rpartition(".") for name in own):
                self._places.append((weakref.ref(model.get_submodule(path)), key, table in sharded))
        self._not_broadcast: set[int] = set()  # the `id`s of replicas that may differ
        self._watches_every_parameter = False
        self._names = [name for own in names.values() for name in own]
        self._whose = f"of model {call}"  # so that the ranks never take one model for another
        self._passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()  # the DDPs that have run it
        self._are_replicas_checked = False
        for module in dict.fromkeys([model, *[module for _, module in _modules_of_tables(model)]]):
            release(module)
            vars(module)[DISTRIBUTION] = self
            module.register_forward_pre_hook(before_forward)
        self.follow_tables()
        self._watch_every_parameter()

    def tables(self) -> list[Any]:
        found = [registered_tensor(m, key) for own, key, _ in self._places if (m := own())]
        return list({id(table): table for table in found if table is not None}.values())

    def follow_tables(self) -> None:
        for module, key, is_sharded in self._places:
            table: Any = None if module() is None else registered_tensor(module(), key)
            if module() is None or distribution_of(table) is self:
                continue
            if not isinstance(table, nn.Parameter) or is_dtensor(table) != is_sharded:
                raise RuntimeError(
                    f"{key!r} is no longer the kind of parameter that dense_emb's "
                    "distribute_tables made it. Keep FSDP and parametrizations off the tables, and "
                    "load a sharded one through torch.distributed.checkpoint"
                )
            self._watch(table)
            self._watches_every_parameter = False  # they may be replaced along with it
            if is_sharded:
                table.__reduce_ex__ = refuse_to_save  # type: ignore[method-assign]
                _with_gradient_hook(table, Tensor.register_hook, _refuse_other_use)
            else:
                self._not_broadcast.add(id(table))

    def _watch(self, parameter: Tensor) -> None:
        setattr(parameter, DISTRIBUTION, self)
        if parameter.is_floating_point():
            _with_gradient_hook(parameter, Tensor.register_post_accumulate_grad_hook, _on_gradient)

    def _watch_every_parameter(self) -> None:
        """A rank that has used no table learns from the others' hooks that it ran a backward."""
        model, self._watches_every_parameter = self._model(), True
        for parameter in model.parameters() if model else ():
            if distribution_of(parameter) is None:
                self._watch(parameter)

    def prepare_forward(self, module: nn.Module) -> None:
        tables = module._table_options() if isinstance(module, CheckedLoading) else ()
        if not all([distribution_of(_parameter(module, key)) is self for key in tables]):
            self._follow_outside_graph()
        if not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return
        if module is self._model() and (ddp := torch_private.running_ddp()) is not None:
            self._meet_wrapper(ddp)
        self._adopt_new_parameters()
        if tables and reduced_by_running_ddp([_parameter(module, key) for key in tables]):
            raise RuntimeError(
                "DistributedDataParallel would still reduce a table that dense_emb exchanges. Call "
                "distribute_tables on the very module that DDP wraps, before it does"
            )

    def _adopt_new_parameters(self) -> None:
        if self._not_broadcast or not self._watches_every_parameter:
            self._watch_every_parameter()
            self.broadcast_new_tables()

    def _meet_wrapper(self, ddp: Any) -> None:
        if torch_private.is_joining(ddp):
            raise NotImplementedError(
                "dense_emb's distribute_tables does not work under join(). Give a rank that has "
                "run out of data empty batches"
            )
        if ddp not in self._wrappers:
            check_wrapper(ddp, self.tables(), self._names, self._mesh)
            self._wrappers.add(ddp)
            # DDP has just done so for the other parameters. Rank 0 alone may have loaded them.
            self._not_broadcast.update([id(t) for t in self.tables() if not is_dtensor(t)])

    @torch.compiler.disable
    def _follow_outside_graph(self) -> None:
        self.follow_tables()

    def broadcast_new_tables(self) -> None:
        for table in self.tables():
            if id(table) in self._not_broadcast and not table.is_meta:
                self.share_rows(table, 0)
        self._not_broadcast.clear()

    def share_rows(self, table: Tensor, first_row: int) -> None:
        self._broadcast(table.detach()[first_row:])
        if first_row > 0:
            return
        self._not_broadcast.discard(id(table))
        for module, key, _ in self._places:
            if (holder := module()) is not None and registered_tensor(holder, key) is table:
                vocabulary = getattr(holder, key.removesuffix("weight") + "vocabulary", None)
                if isinstance(vocabulary, Vocabulary):
                    for buffer in vocabulary.buffers():
                        self._broadcast(buffer)
                    return vocabulary.note_contents()

    def _broadcast(self, rows: Tensor) -> None:
        for part in rows.split(max(_BROADCAST_ELEMENTS // max(rows[:1].numel(), 1), 1)):
            sent = part.to(self._mesh.device_type).contiguous()
            dist.broadcast(sent, group=self._mesh.get_group(), group_src=0)
            if sent is not part:
                part.copy_(sent)

    def join_batches(self, own_search: Callable[[], Search]) -> Search:
        self.follow_tables()
        self._adopt_new_parameters()
        return _admission.join_batches(own_search, self._mesh, self._whose)

    def gather(self, tensor: Tensor, purpose: str) -> Tensor:
        return _admission.gather(tensor, self._mesh, purpose)

    def on_all_or_none(self, prepare: Callable[[], Commit]) -> Commit:
        return _admission.on_all_or_none(prepare, self._mesh)

    @torch.compiler.disable  # what is sent depends on the ids
    def lookup(self, options: LookupOptions, inputs: Inputs, weights: list[Tensor]) -> Tensor:
        numbers = {id(table): number for number, table in enumerate(self.tables())}
        purpose = f"looking up in the tables {[numbers.get(id(weight)) for weight in weights]}"
        purpose += f" {self._whose}, for {len(options.layout.feature_tables)} features"
        return sharded_lookup(options, inputs, weights, purpose, self._send_to_owners)

    def _send_to_owners(self, backwards: list[Backward], tables: list[Any]) -> None:
        running = None
        for table in tables:
            if table is not None:
                running = self.note_gradient(table)
        if running is not None:
            for waiting, backward in zip(running.to_owners, backwards, strict=True):
                waiting.append((backward, tables))

    def note_gradient(self, parameter: Tensor) -> _Pass:
        backward = torch_private.running_backward()
        if (running := self._passes.get(backward)) is None:
            running = self._passes[backward] = _Pass(self._mesh.size())
            torch_private.after_backward(functools.partial(self._exchange, running))
        running.versions.setdefault(id(parameter), version_of(parameter))
        return running

    def _exchange(self, ended: _Pass) -> None:
        versions, waiting, tables = ended.versions, ended.to_owners, self.tables()
        purpose = f"exchanging the gradients {self._whose}"
        numbers = {id(table): number for number, table in enumerate(tables)}
        used = {numbers[key] for key in versions.keys() & numbers.keys()}
        for table in [tables[number] for number in used if not is_dtensor(tables[number])]:
            if table.grad is None or version_of(table) != versions[id(table)]:
                report_failure(self._mesh)
                raise RuntimeError(
                    "a table was updated inside the backward, before dense_emb had exchanged its "
                    "gradient, so its replicas now differ. Step after the backward"
                )
        to_owners = [
            [GradientSource(b, [numbers.get(id(t), NO_TABLE) for t in of]) for b, of in own]
            for own in waiting
        ]
        if not self._are_replicas_checked:
            replicas = [t for t in tables if not is_dtensor(t) and id(t) not in self._not_broadcast]
            check_equal_replicas(replicas, self._mesh, f"{purpose} for the first time")
            self._are_replicas_checked = True
        exchange_gradients(tables, used, to_owners, self._mesh, purpose)
        self._adopt_new_parameters()  # which a compiled forward has not done


def _parameter(module: nn.Module, key: str) -> Any:
    path, _, own = key.rpartition(".")
    return registered_tensor(module.get_submodule(path) if path else module, own)


def _with_gradient_hook(parameter: Tensor, register: Any, hook: Any) -> None:
    trains = parameter.requires_grad  # a frozen one takes no hook, but may be trained later
    register(parameter.requires_grad_(), hook)
    parameter.requires_grad_(trains)


def _on_gradient(parameter: Tensor) -> None:
    distribution: Any = distribution_of(parameter)
    distribution.note_gradient(parameter)


def _refuse_other_use(gradient: Tensor | None) -> None:
    if gradient is not None:
        raise RuntimeError(
            "a table that dense_emb has sharded got a gradient from something other than a lookup, "
            "such as a penalty. Use the optimizer's weight_decay, or replicate the table"
        )
