"""What a module of named tables does for those that are dynamic, float or quantized."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from dense_emb._autograd.distribution import DISTRIBUTION, Distribution, distribution_of
from dense_emb._autograd.raw_ids import (
    RequireAdmitted,
    find_rows_to_train,
    hold_until_backward,
    refuse_data_parallel,
)
from dense_emb._core import torch_private
from dense_emb._core.arguments import as_flag, flatten_batch_sizes, require_tensor
from dense_emb._modules.registry import TO_TORCH, LeftAlone
from dense_emb._ops.inputs import Inputs
from dense_emb._ops.vocabulary import NOT_DYNAMIC, Search, find_rows
from dense_emb._tables import admission
from dense_emb._tables.rows import is_dtensor
from dense_emb._tables.table import Table
from dense_emb._tables.vocabulary import Vocabulary

REPLICATE = "Replicate it, with dense_emb.distributed.distribute_tables"
WITHOUT_VOCABULARY = (
    "Use torch.export or AOTInductor; or copy the rows into a table that is not dynamic, and map "
    "the ids yourself with the module's vocabulary(table)"
)


class RawIds:
    """The step in front of a module's lookup. It holds names only, since tensors get replaced."""

    def __init__(self, tables: Mapping[str, Table], features: Mapping[str, str]) -> None:
        read = set(features.values())
        self.names = [name for name, table in tables.items() if table.dynamic and name in read]
        self.keys = [f"{name}_vocabulary" for name in self.names]
        places = {name: place for place, name in enumerate(tables)}
        self.places = [places[name] for name in self.names]
        numbers = {name: number for number, name in enumerate(self.names)}
        self.feature_vocabularies = [numbers.get(name, NOT_DYNAMIC) for name in features.values()]
        self.may_evict = any([tables[name].max_embeddings is not None for name in self.names])
        self.growing = tuple(
            [n for n in self.names if tables[n].max_embeddings != tables[n].num_embeddings]
        )

    def search(self, module: Any, indices: Tensor, offsets: Tensor, batch_sizes: Any) -> Search:
        require_tensor(indices, "indices")
        require_tensor(offsets, "offsets")
        sizes = flatten_batch_sizes(batch_sizes, len(self.feature_vocabularies)) or None
        spare = as_flag(module.spare_indices, "spare_indices")
        slots = torch_private.buffers_of_children(module, self.keys, "slots")
        return Search(indices, offsets, self.feature_vocabularies, sizes, spare, slots)

    def look_up(self, module: Any, inputs: Any, batch_sizes: Any) -> Tensor:
        is_exporting = torch_private.is_exporting()
        if torch.compiler.is_dynamo_compiling() and not is_exporting:
            _compile_for_any_size(self.growing)
        indices, offsets, sample_weights = inputs
        search = self.search(module, indices, offsets, batch_sizes)
        weights = torch_private.parameters_of(module, module._weight_names)
        trains = torch.is_grad_enabled() and not is_exporting
        is_distributed = self._distribution(module) is not None
        if not (trains and any([weights[place].requires_grad for place in self.places])):
            is_local = not (is_distributed or torch.compiler.is_compiling())
            if is_local and weights[0].is_floating_point():
                refuse_data_parallel()  # which would replace the vocabulary with rank 0's
            inputs = Inputs(find_rows(search), offsets, sample_weights)
            return module._pool(inputs, weights, batch_sizes)

        if not is_distributed:
            self._refuse_fsdp(module)
        rows = find_rows_to_train(search, is_distributed)
        output = module._pool(Inputs(rows, offsets, sample_weights), weights, batch_sizes)
        if self.may_evict:
            output = hold_until_backward(rows, output)
        for number, vocabulary in enumerate(torch_private.children_of(module, self.keys)):
            if not vocabulary.was_admitted and weights[self.places[number]].requires_grad:
                output = RequireAdmitted.apply(output, vocabulary.slots, self.names[number])
        return output

    def admit(self, module: Any, batch: Any, optimizer: Any) -> None:
        distribution = self._distribution(module)
        if distribution is None:
            self._refuse_fsdp(module)
            search = self._search_of(module, batch, optimizer)
        else:
            search = distribution.join_batches(lambda: self._search_of(module, batch, optimizer))
        admission.admit(search, lambda: self._describe(module), optimizer, distribution)
        for vocabulary in torch_private.children_of(module, self.keys):
            if not vocabulary.was_admitted:
                vocabulary.was_admitted = True

    def _distribution(self, module: Any) -> Distribution | None:
        """A selection that the model does not hold has none itself."""
        weight = torch_private.registered_tensor(module, module._weight_names[self.places[0]])
        return distribution_of(module if DISTRIBUTION in vars(module) else weight)

    def _refuse_fsdp(self, module: Any) -> None:
        if torch_private.is_managed_by_fsdp(module):
            raise ValueError(
                f"table {self.names[0]!r} is dynamic, so it cannot be sharded. {REPLICATE}, and "
                "give FSDP the model's other modules"
            )

    def _search_of(self, module: Any, batch: Any, optimizer: Any) -> Search:
        if not (isinstance(batch, tuple | list) and 2 <= len(batch) <= 4):
            raise TypeError(f"batch is a {type(batch).__name__}, but must be what pack returns")
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer is a {type(optimizer).__name__}, but must be an Optimizer")
        if torch_private.running_backward() != -1:
            raise RuntimeError(
                "admit was called in a backward, as by activation checkpointing, and would count "
                "the ids twice. Call it before the checkpointed code"
            )
        search = self.search(module, batch[0], batch[1], batch[3] if len(batch) == 4 else None)
        if search.indices.is_meta or search.vocabularies[0].is_meta:
            raise ValueError("admit needs ids and tables with values, not on the meta device")
        return search

    def _describe(self, module: Any) -> list[admission.DynamicTable]:
        holders = Counter([id(module._registered_weight(name)) for name in module._tables])
        tables = []
        for name, vocabulary in zip(
            self.names, torch_private.children_of(module, self.keys), strict=True
        ):
            weight = module._stored_weight(name, "given new ids")
            if is_dtensor(weight):
                raise ValueError(f"table {name!r} is dynamic, so it cannot be sharded. {REPLICATE}")
            if holders[id(weight)] > 1:
                raise ValueError(
                    f"table {name!r} is dynamic, so it cannot be tied to another of its module. "
                    "Let several features read the one table"
                )
            tables.append(admission.DynamicTable(name, module._tables[name], weight, vocabulary))
        return tables


@torch_private.run_while_compiling
def _compile_for_any_size(tables: tuple[str, ...]) -> None:
    """The compiler fixes the shapes of parameters and buffers, unless this setting names them."""
    config = torch.compiler.config
    patterns = [pattern for pattern in config.dynamic_sources.split(",") if pattern]
    for table in tables:
        name = "".join([c if re.fullmatch(r"[\w-]", c) else "." for c in table])
        patterns.append(rf".*\['{name}_(weight'\]|vocabulary'\].*\['slots'\])$")
    config.dynamic_sources = ",".join(dict.fromkeys(patterns))


@TO_TORCH.register(Vocabulary)
def _refuse_to_torch(_: Vocabulary) -> NoReturn:
    raise LeftAlone(f"torch has no operator that searches a hash table. {WITHOUT_VOCABULARY}")
