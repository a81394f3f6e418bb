"""What `distribute_tables` leaves on a model: it follows the tables, and watches each backward."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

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
from dense_emb._core.commits import Commit
from dense_emb._core.options import LookupOptions
from dense_emb._core.torch_private import registered_tensor, version_of
from dense_emb._modules.named_tables import NamedTables
from dense_emb._ops.inputs import Inputs
from dense_emb._ops.sources import NO_TABLE, Backward, GradientSource
from dense_emb._ops.vocabulary import Search
from dense_emb._tables.loading import CheckedLoading
from dense_emb._tables.rows import is_dtensor
from dense_emb._tables.vocabulary import Vocabulary
from dense_emb.distributed import _admission
from dense_emb.distributed._agreement import check_equal_replicas, check_wrapper
from dense_emb.distributed._gradient_exchange import exchange_gradients
from dense_emb.distributed._messages import report_failure
from dense_emb.distributed._row_shards import sharded_lookup

_BROADCAST_ELEMENTS = 1 << 24  # at once, where they must be copied first


class _Pass:
    """What a backward has brought. Its callback alone holds it, so a failed one leaves nothing."""

    def __init__(self, ranks: int) -> None:
        self.versions: dict[int, int] = {}  # by `id`, of the parameters that have a new gradient
        self.to_owners: list[list[tuple[Backward, list[Any]]]] = [[] for _ in range(ranks)]


class DistributedTables(Distribution):
    """The modules hold it. It finds the tables through them, since a table may be replaced."""

    def __init__(
        self,
        model: nn.Module,
        names: dict[Tensor, list[str]],
        sharded: set[Tensor],
        mesh: Any,
        call: int,
    ) -> None:
        self.mesh, self.model = mesh, weakref.ref(model)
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
        for module in dict.fromkeys([model, *[module for _, module in modules_of_tables(model)]]):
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
        model, self._watches_every_parameter = self.model(), True
        for parameter in model.parameters() if model else ():
            if distribution_of(parameter) is None:
                self._watch(parameter)

    def prepare_forward(self, module: nn.Module) -> None:
        tables = module._table_options() if isinstance(module, CheckedLoading) else ()
        if not all([distribution_of(table_at(module, key)) is self for key in tables]):
            self._follow_outside_graph()
        if not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return
        if module is self.model() and (ddp := torch_private.running_ddp()) is not None:
            self._meet_wrapper(ddp)
        self._adopt_new_parameters()
        if tables and reduced_by_running_ddp([table_at(module, key) for key in tables]):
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
            check_wrapper(ddp, self.tables(), self._names, self.mesh)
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
            if (vocabulary := vocabulary_at(module(), key)) and table_at(module(), key) is table:
                for buffer in vocabulary.buffers():
                    self._broadcast(buffer)
                vocabulary.note_contents()

    def _broadcast(self, rows: Tensor) -> None:
        for part in rows.split(max(_BROADCAST_ELEMENTS // max(rows[:1].numel(), 1), 1)):
            sent = part.to(self.mesh.device_type).contiguous()
            dist.broadcast(sent, group=self.mesh.get_group(), group_src=0)
            if sent is not part:
                part.copy_(sent)

    def join_batches(self, own_search: Callable[[], Search]) -> Search:
        self.follow_tables()
        self._adopt_new_parameters()
        return _admission.join_batches(own_search, self.mesh, self._whose)

    def gather(self, tensor: Tensor, purpose: str) -> Tensor:
        return _admission.gather(tensor, self.mesh, purpose)

    def on_all_or_none(self, prepare: Callable[[], Commit]) -> Commit:
        return _admission.on_all_or_none(prepare, self.mesh)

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
            running = self._passes[backward] = _Pass(self.mesh.size())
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
                report_failure(self.mesh)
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
            check_equal_replicas(replicas, self.mesh, f"{purpose} for the first time")
            self._are_replicas_checked = True
        exchange_gradients(tables, used, to_owners, self.mesh, purpose)
        self._adopt_new_parameters()  # which a compiled forward has not done


def table_at(module: Any, key: str) -> Any:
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


def modules_of_tables(model: nn.Module) -> list[tuple[str, Any]]:
    modules = model.named_modules(remove_duplicate=False)
    return [(name, module) for name, module in modules if isinstance(module, CheckedLoading)]


def vocabulary_at(module: Any, key: str) -> Vocabulary | None:
    """Of the table that `module` holds under this key, if it is dynamic."""
    vocabularies = module._vocabularies() if isinstance(module, NamedTables) else {}
    return vocabularies.get(key.removesuffix("_weight"))
