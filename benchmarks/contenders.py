"""The modules that are timed, each behind the same small interface.

To add one, subclass `Contender` and list it in `CONTENDERS`, or in `DROP_INS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import dense_emb

from .inputs import Batch, join_inputs, join_outputs, split_tables, undrawn
from .loss import training
from .timing import Step
from .workloads import Workload


class Unsupported(Exception):
    """A peer is not installed, or an interface lacks something that the workload needs."""


@dataclass(frozen=True)
class Call:
    """A batch in the form that one contender likes best, made before the clock starts."""

    arguments: tuple[Any, ...]
    output_gradients: list[Tensor]
    sample_weights: list[Tensor]  # those that get a gradient

    def with_frozen_sample_weights(self) -> "Call":
        for leaf in self.sample_weights:
            leaf.requires_grad_(False)
        return Call(self.arguments, self.output_gradients, [])


class Contender(ABC):
    """A module whose parameters are views, or copies, of `weights`: the workload's flat tables."""

    name: ClassVar[str]
    rivals: ClassVar[tuple[str, ...]] = ()  # the peers that it is compared with; a peer has none

    def __init__(self, workload: Workload, weights: Tensor) -> None:
        self.workload = workload
        self.module = self.build(weights)
        self.parameters = list(self.module.parameters())

    @abstractmethod
    def build(self, weights: Tensor) -> nn.Module: ...

    @abstractmethod
    def prepare(self, batch: Batch) -> Call: ...

    def forward(self, call: Call) -> list[Tensor]:
        """The output, in pieces that follow one another when flattened."""
        return [self.module(*call.arguments)]

    def tables(self) -> list[Tensor]:
        return [*self.parameters]

    def table_gradients(self) -> list[Tensor | None]:
        return [parameter.grad for parameter in self.parameters]

    def zero_grad(self) -> None:
        for table in self.parameters:
            table.grad = None

    def drop_gradients(self, call: Call) -> None:
        for leaf in self.parameters + call.sample_weights:
            leaf.grad = None

    def training(self, calls: list[Call], *after_backward: Callable[[], object]) -> Step:
        """`after_backward` should free the tables' gradients, so that nobody else pays for it."""

        def finish(call: Call) -> None:
            for action in after_backward:
                action()
            for leaf in call.sample_weights:
                leaf.grad = None

        return training(self.forward, [(call, call.output_gradients) for call in calls], finish)

    def joined_gradient(self, batch: Batch) -> Tensor:
        return join_outputs(self.workload, [bags.output_gradient for bags in batch])


def trainable(sample_weights: Tensor | None) -> list[Tensor]:
    return [] if sample_weights is None else [sample_weights.requires_grad_()]


def import_or_leave_out(name: str) -> Any:
    try:
        return import_module(name)
    except (ImportError, OSError) as error:
        raise Unsupported(f"it cannot be imported ({error})") from error


def require_sum_or_mean_and_dense(workload: Workload) -> None:
    if workload.mode == "max" or workload.sparse:
        raise Unsupported("it has neither MAX nor sparse gradients")


class TorchLoop(Contender):
    """One `nn.EmbeddingBag` per table. A fixed batch's outputs are joined, as a model needs them.

    A variable batch's stay apart: their user would only split them again.
    """

    name = "torch"
    bag_type: ClassVar[type[nn.EmbeddingBag]] = nn.EmbeddingBag

    def build(self, weights: Tensor) -> nn.Module:
        workload = self.workload
        if workload.weighted and workload.mode != "sum" and self.bag_type is nn.EmbeddingBag:
            raise Unsupported("it takes sample weights only with SUM")
        self.join = workload.batch_sizes is None and len(workload.features) > 1
        self.bags = [
            self.bag_type.from_pretrained(
                table,
                freeze=False,
                mode=workload.mode,
                sparse=workload.sparse,
                include_last_offset=True,
            )
            for table in split_tables(workload, weights)
        ]
        return nn.ModuleList(self.bags)

    def prepare(self, batch: Batch) -> Call:
        arguments, leaves = [], []
        for bags in batch:
            weights = None if bags.sample_weights is None else bags.sample_weights.detach()
            arguments.append((bags.ids, bags.offsets, weights))
            leaves += trainable(weights)
        if self.join:
            return Call(tuple(arguments), [self.joined_gradient(batch)], leaves)
        return Call(tuple(arguments), [bags.output_gradient for bags in batch], leaves)

    def forward(self, call: Call) -> list[Tensor]:
        outputs = [bag(*inputs) for bag, inputs in zip(self.bags, call.arguments, strict=True)]
        return [torch.cat(outputs, dim=1)] if self.join else outputs


class Fbgemm(Contender):
    """FBGEMM's `DenseTableBatchedEmbeddingBagsCodegen`."""

    name = "fbgemm"
    source: ClassVar[str] = "fbgemm_gpu.split_table_batched_embeddings_ops_training"

    def library(self, device: torch.device) -> Any:
        """FBGEMM's Python module, if it can run the workload."""
        fbgemm = import_or_leave_out(self.source)
        workload = self.workload
        require_sum_or_mean_and_dense(workload)
        if not self.rivals and workload.batch_sizes and device.type == "cpu":
            raise Unsupported("it ignores variable batch sizes on the CPU")
        if (
            not self.rivals
            and device.type == "cuda"
            and any(f.width % 4 for f in workload.features)
        ):
            raise Unsupported("its GPU kernels need widths that are multiples of 4")
        return fbgemm

    def build(self, weights: Tensor) -> nn.Module:
        fbgemm, workload = self.library(weights.device), self.workload
        precision = fbgemm.SparseType.from_dtype(workload.dtype)
        with undrawn():
            module = fbgemm.DenseTableBatchedEmbeddingBagsCodegen(
                [(feature.rows, feature.width) for feature in workload.features],
                weights_precision=precision,
                output_dtype=precision,
                pooling_mode=fbgemm.PoolingMode[workload.mode.upper()],
                use_cpu=weights.is_cpu,
            )
        module.weights = nn.Parameter(weights)
        return module

    def prepare(self, batch: Batch) -> Call:
        indices, offsets, weights = join_inputs(batch)
        weights = None if weights is None else weights.float()
        sizes = self.workload.batch_sizes
        sizes_per_rank = [[size] for size in sizes] if sizes else None
        arguments = (indices, offsets, weights, None, sizes_per_rank)
        with torch.no_grad():  # on the CPU it chooses the output's dtype itself
            dtype = self.module(*arguments).dtype
        return Call(arguments, [self.joined_gradient(batch).to(dtype)], trainable(weights))

    def table_gradients(self) -> list[Tensor | None]:
        flat = self.parameters[0].grad
        return [None] if flat is None else [*split_tables(self.workload, flat)]


class FusedFbgemm(Fbgemm):
    """`SplitTableBatchedEmbeddingBagsCodegen`, which has its own tables, and updates them in its
    backward."""

    def __init__(
        self, workload: Workload, device: torch.device, optimizer: str, lr: float, eps: float
    ) -> None:
        self.optimizer, self.options = optimizer, {"learning_rate": lr, "eps": eps}
        super().__init__(workload, torch.empty(0, device=device))

    def build(self, weights: Tensor) -> nn.Module:
        fbgemm, workload = self.library(weights.device), self.workload
        place = fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA
        if weights.is_cpu:
            place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
        precision = fbgemm.SparseType.from_dtype(workload.dtype)
        return fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(feature.rows, feature.width, *place) for feature in workload.features],
            weights_precision=precision,
            output_dtype=precision,
            optimizer=fbgemm.OptimType[self.optimizer],
            pooling_mode=fbgemm.PoolingMode[workload.mode.upper()],
            device=weights.device,
            **self.options,
        )

    def tables(self) -> list[Tensor]:
        fused: Any = self.module
        return fused.split_embedding_weights()


class DenseEmb(Contender):
    """`dense_emb.EmbeddingBags`. On the CPU it allocates its tables, as it does for a user."""

    name = "dense_emb"
    rivals = (TorchLoop.name, Fbgemm.name)

    def build(self, weights: Tensor) -> nn.Module:
        workload = self.workload
        tables = {f"t{n}": table for n, table in enumerate(split_tables(workload, weights))}
        with undrawn():
            module = dense_emb.EmbeddingBags(
                {
                    name: dense_emb.Table(table.size(0), table.size(1), mode=workload.mode)
                    for name, table in tables.items()
                },
                sparse=workload.sparse,
                device="cpu" if weights.is_cpu else "meta",
                dtype=workload.dtype,
            )
        state = {f"{name}_weight": table for name, table in tables.items()}
        module.load_state_dict(state, assign=not weights.is_cpu)
        return module

    def prepare(self, batch: Batch) -> Call:
        indices, offsets, weights = join_inputs(batch)
        arguments = (indices, offsets, weights, self.workload.batch_sizes)
        return Call(arguments, [self.joined_gradient(batch)], trainable(weights))


class EmbeddingBagLoop(TorchLoop):
    """The same loop, of `dense_emb.EmbeddingBag`."""

    name = "EmbeddingBag"
    rivals = (TorchLoop.name,)
    bag_type = dense_emb.EmbeddingBag


class Compat(Fbgemm):
    """The same calls, to `dense_emb.compat`."""

    name = "compat"
    rivals = (Fbgemm.name,)
    source = "dense_emb.compat"


class TorchRec(Contender):
    """TorchRec's `EmbeddingBagCollection`, unsharded."""

    name = "torchrec"
    source: ClassVar[str] = "torchrec"

    def build(self, weights: Tensor) -> nn.Module:
        self.torchrec = torchrec = import_or_leave_out("torchrec")
        workload = self.workload
        require_sum_or_mean_and_dense(workload)
        if workload.batch_sizes:
            raise Unsupported("its output has one batch size")
        tables = {f"t{n}": table for n, table in enumerate(split_tables(workload, weights))}
        self.keys = list(tables)
        pooling = torchrec.PoolingType[workload.mode.upper()]
        module = import_module(self.source).EmbeddingBagCollection(
            [
                torchrec.EmbeddingBagConfig(*tables[key].shape, key, pooling=pooling)
                for key in tables
            ],
            workload.weighted,
            torch.device("meta"),
        )
        for key, table in tables.items():
            module.embedding_bags[key].weight = nn.Parameter(table)
        return module

    def prepare(self, batch: Batch) -> Call:
        indices, offsets, weights = join_inputs(batch)
        counts = [len(bags.ids) for bags in batch]
        arguments = (indices, weights, offsets.diff(), offsets, counts)
        return Call(arguments, [self.joined_gradient(batch).float()], trainable(weights))

    def forward(self, call: Call) -> list[Tensor]:
        # A new one each step, as in training: a used one remembers how it was split.
        *tensors, counts = call.arguments
        features = self.torchrec.KeyedJaggedTensor(self.keys, *tensors, length_per_key=counts)
        return [self.module(features).values()]


class Collection(TorchRec):
    """The same calls, to `dense_emb.torchrec`."""

    name = "EmbeddingBagCollection"
    rivals = (TorchRec.name,)
    source = "dense_emb.torchrec"


CONTENDERS: list[type[Contender]] = [DenseEmb, TorchLoop, Fbgemm]
# Timed only with --drop-ins, as is the peer that only a drop-in is compared with.
DROP_INS: list[type[Contender]] = [EmbeddingBagLoop, Compat, Collection, TorchRec]
