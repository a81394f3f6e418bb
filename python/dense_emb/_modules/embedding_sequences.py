"""`EmbeddingSequences`: named tables and features, with a row for each id."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dense_emb._core.arguments import flatten_batch_sizes, require_tensor
from dense_emb._core.layout import UNPOOLED, first_bags
from dense_emb._core.torch_private import is_exporting
from dense_emb._data.packing import Batch
from dense_emb._modules.float_tables import FloatTables
from dense_emb._modules.named_tables import NamedTables
from dense_emb._tables.table import Table


class NamedSequences(NamedTables):
    """The output has a row for each id."""

    def split(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Each feature's jagged nested tensor, `[batch, j, width]`, as a view of `output`.

        The host waits for the device once, to learn where each feature's rows lie.

        Args:
            output: a row for each id of `batch`: the module's output, or anything made from it.
        """
        if is_exporting():
            raise NotImplementedError(
                "torch.export cannot record the nested tensors that split makes. Index the output "
                "by the batch's offsets instead, as docs/sequences.md shows"
            )
        if not isinstance(batch, tuple | list):
            raise TypeError(f"batch is a {type(batch).__name__}, but must be what pack returned")
        indices, offsets, _, batch_sizes = Batch(*batch)
        for name, tensor in ("output", output), ("indices", indices), ("offsets", offsets):
            require_tensor(tensor, name)
        if output.dim() == 0 or output.shape[0] != indices.shape[0]:
            raise ValueError(
                f"output has shape {list(output.shape)}, but must have a row for each of the "
                f"batch's {indices.shape[0]} ids"
            )
        count, bags = len(self._features), offsets.shape[0] - 1
        firsts = first_bags(bags, count, flatten_batch_sizes(batch_sizes, count))
        if firsts[-1] != bags:
            raise ValueError(
                f"the batch has {bags} sequences, which does not fit the features "
                f"{list(self._features)} with batch_sizes={batch_sizes}"
            )
        bounds = [offsets[firsts[f] : firsts[f + 1] + 1] for f in range(count)]
        return dict(zip(self._features, _jagged_views(output, bounds), strict=True))

    def _mode_of(self, table: Table) -> int:
        return UNPOOLED


def _jagged_views(output: Tensor, bounds: list[Tensor]) -> list[Tensor]:
    """Without its longest length, torch would pad a nested tensor to the sum of its lengths."""
    offsets = [own - own[0] for own in bounds]
    # A feature may have no sequence. The extra length changes neither its shortest nor its longest.
    facts = [
        (own[-1], own.diff(append=2 * own[-1:]).min(), own.diff(prepend=own[:1]).max())
        for own in offsets
    ]
    numbers = torch.stack([fact for own in facts for fact in own]).tolist()
    counts, shortest, longest = numbers[::3], numbers[1::3], numbers[2::3]
    if not torch.compiler.is_compiling() and (min(shortest) < 0 or sum(counts) != len(output)):
        raise ValueError(f"offsets must start at 0, never fall, and end at {len(output)}")
    return [
        torch.nested.nested_tensor_from_jagged(rows, own, min_seqlen=least, max_seqlen=most)
        for rows, own, least, most in zip(
            output.split(counts), offsets, shortest, longest, strict=True
        )
    ]


class EmbeddingSequences(FloatTables, NamedSequences):
    """`EmbeddingBags` without pooling: one call gives `[ids, width]`, in the batch's order.

    Padding gives zeros, and gets no gradient. A table's `mode` plays no part.

    Args:
        tables: the tables, by name, all of one width.
        features, output_dtype, device, dtype: as for `EmbeddingBags`.

    Attributes:
        pack: turns ids given by feature into a `Batch`. It pickles without the tables.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        features: Mapping[str, str] | None = None,
        *,
        output_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(tables, features, output_dtype, False, device, dtype)
        widths = {name: table.embedding_dim for name, table in tables.items()}
        if len(set(widths.values())) > 1:
            raise ValueError(
                f"the tables have the widths {widths}, but must have one. Make an "
                "EmbeddingSequences for each width"
            )

    def _empty_like(self, tables: Mapping[str, Table], features: Mapping[str, str]) -> Any:
        return EmbeddingSequences(tables, features, output_dtype=self.output_dtype, device="meta")
