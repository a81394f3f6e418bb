"""Whether a copy holds what its version says. Only rows that are about to be written are read."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from dense_emb._ops.row_checksums import as_bits, digest, row_checksums
from dense_emb._transforms.changes.contents import Contents, parts_of
from dense_emb._transforms.changes.message import Message


def check_starting_point(contents: Contents, message: Message) -> None:
    """The changes must add to the copy's digests what they added to the model's.

    They may also add nothing, as when another process has written them into shared memory.
    """
    for part, added in *_added_to_parameters(contents, message), *_added_to_ids(contents, message):
        if added % 2**64 not in (0, message.added[part] % 2**64):
            raise ValueError(
                f"the copy's {part} is not that of version {message.old_version}. The copy was "
                "made after more training, loaded from another version, or changed since. Make a "
                "fresh copy right after a take(), and use the version of that moment"
            )


def _added_to_parameters(contents: Contents, message: Message) -> Iterator[tuple[str, int]]:
    # A quantized table has lost the model's bits, and a forward may write to buffers and to tables
    # with a max_norm.
    unknown = {
        id(tensor)
        for tensor, module, options in contents.tensors.values()
        if "bits" in options or getattr(module, "max_norm", None) is not None
    }
    for name, (tensor, _, _) in contents.tensors.items():
        entry = message.entries[name]
        is_known = isinstance(tensor, nn.Parameter) and id(tensor) not in unknown
        if not is_known or entry.shape != entry.old_shape:
            continue
        for part, held in parts_of(entry.source, tensor, entry.options).items():
            if (values := message.tensors.get(f"{part}:values")) is not None:
                every_row = torch.arange(len(values), device="cpu")
                rows = message.tensors.get(f"{part}:rows", every_row).long()
                old = as_bits(held).index_select(0, rows.to(held.device))
                yield part, _digest_of_rows(rows, values) - _digest_of_rows(rows, old)


def _added_to_ids(contents: Contents, message: Message) -> Iterator[tuple[str, int]]:
    none = torch.empty(0, dtype=torch.int64, device="cpu")
    for name, vocabulary in contents.vocabularies.items():
        source, held = message.entries[name].source, vocabulary.ids
        if source in message.added and f"{source}:seed" not in message.tensors:
            rows, ids, freed = (
                message.tensors.get(f"{source}:{key}", none).to(held.device, torch.int64)
                for key in ("rows", "ids", "freed")
            )
            taken = torch.cat([rows, freed])
            taken = taken[taken < len(held)]
            taken = taken[vocabulary.has_id()[taken]]
            yield source, digest(rows, ids) - digest(taken, held[taken])


def _digest_of_rows(numbers: Tensor, rows: Tensor) -> int:
    return digest(numbers.to(rows.device), row_checksums(rows))
