"""`apply_changes`: the side of the copy. All is checked and allocated before the first write."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from dense_emb._core.arguments import as_int
from dense_emb._core.commits import Commit, in_turn
from dense_emb._files.file_table import file_table
from dense_emb._modules.embedding_bag import shrink_rows
from dense_emb._modules.quantized import QuantizedTable
from dense_emb._ops.quantized_rows import quantize_table
from dense_emb._ops.row_checksums import as_bits
from dense_emb._tables import growth
from dense_emb._tables.vocabulary import Vocabulary
from dense_emb._transforms.changes.contents import Contents, Held, contents_of, parts_of
from dense_emb._transforms.changes.message import Entry, Message, decode
from dense_emb._transforms.changes.publish import published_models
from dense_emb._transforms.changes.starting_point import check_starting_point


def apply_changes(model: nn.Module, changes: Mapping[str, Tensor], version: int) -> int:
    """Brings `model`, a float or quantized copy, up to date in place.

    It then gives the same bits as a fresh copy or a fresh `quantize` would. No other thread may
    use it meanwhile.

    Args:
        changes: what `Changes.take` gave.
        version: the copy's. Make the copy right after `Changes` or a `take`, and note
            `Changes.version`. From then on it is what this function last returned.

    Returns:
        The copy's new version.

    Raises:
        ValueError: for changes that are damaged, start from another version, do not fit the copy
            or have a row that cannot be quantized. The copy then stays as it was.
    """
    version, contents, message = as_int(version, "version"), contents_of(model), decode(changes)
    if version != message.old_version:
        why = (
            "Some were skipped or repeated, or these are another model's, as after it resumed from "
            "an earlier checkpoint. Apply the missing ones, or make a fresh copy"
        )
        raise ValueError(
            f"the changes lead from version {message.old_version} to {message.version}, but the "
            f"copy has version {version}. "
            + ("It has them already" if version == message.version else why)
        )
    _check_fit(contents, message.entries)
    commits, done, borrowed = list[Commit](), set(), _borrowed(contents)
    for name, held in contents.tensors.items():
        if id(held.tensor) not in done:
            done.add(id(held.tensor))
            commits += _prepare_tensor(name, held, message, id(held.tensor) in borrowed)
        if isinstance(held.module, QuantizedTable) and "bits" in held.options:
            rows = message.entries[name].shape[0]
            commits.append(partial(setattr, held.module, "num_embeddings", rows))
    for name, vocabulary in contents.vocabularies.items():
        if id(vocabulary) not in done:
            done.add(id(vocabulary))
            commits += _prepare_vocabulary(vocabulary, message.entries[name], message.tensors)
    check_starting_point(contents, message)
    with torch.inference_mode():  # in which both inference tensors and others can be written
        in_turn(commits)()
    return message.version


def _check_fit(contents: Contents, entries: dict[str, Entry]) -> None:
    names = contents.tensors.keys() | contents.vocabularies.keys()
    if lacking := sorted(entries.keys() - names):
        if f"{lacking[0]}.slots" in names:
            raise ValueError(
                f"an exported program cannot update the vocabulary {lacking[0]}. Apply the changes "
                "to the module that it was exported from, and export again"
            )
        _refuse(f"it lacks {lacking}")
    if extra := sorted(names - entries.keys()):
        _refuse(f"the model lacks {extra}")
    first_names = dict[int, str]()
    for name, entry in entries.items():
        held, dtype, options, shape = _describe(contents, name, entry)
        if (dtype, shape) != (entry.dtype, entry.old_shape):
            _refuse(f"{name} is {dtype} {shape}, but the model's {entry.dtype} {entry.old_shape}")
        for option, value in options.items():
            if (theirs := entry.options.get(option, value)) != value:
                _refuse(f"{name} has {option}={value}, but the model's {option}={theirs}")
        if entries[first := first_names.setdefault(id(held), name)].source != entry.source:
            _refuse(f"{name} is tied to {first}, but the model's is not")


def _describe(contents: Contents, name: str, entry: Entry) -> tuple[Any, str, Any, list[int]]:
    """What the copy holds under this name, and the dtype, options and shape that it stands for."""
    if (vocabulary := contents.vocabularies.get(name)) is not None:
        return vocabulary, "vocabulary", {"seed": vocabulary.seed}, [len(vocabulary.ids)]
    tensor, _, options = held = contents.tensors[name]
    if not _quantizes(held, entry):
        return tensor, str(tensor.dtype), options, list(tensor.shape)
    if entry.shape[1:] != entry.old_shape[1:]:
        _refuse(f"{name} is quantized, and cannot take the new shape {entry.shape}")
    return tensor, entry.dtype, options, [len(tensor), options["embedding_dim"]]


def _quantizes(held: Held, entry: Entry) -> bool:
    return "bits" in held.options and "float" in entry.dtype


def _refuse(why: str) -> NoReturn:
    raise ValueError(f"the changes do not fit the copy: {why}. Make a fresh copy of their model")


def _borrowed(contents: Contents) -> set[int]:
    """The tensors that a published model holds in other modules than the copy's."""
    ours = {id(held.module) for held in contents.tensors.values()}
    modules = [m for model in published_models() for m in model.modules() if id(m) not in ours]
    return {id(parameter) for module in modules for parameter in module.parameters(recurse=False)}


def _prepare_tensor(name: str, held: Held, message: Message, is_borrowed: bool) -> Iterator[Commit]:
    tensor, entry = held.tensor, message.entries[name]
    shape = [entry.shape[0], tensor.shape[1]] if _quantizes(held, entry) else entry.shape
    # Only their names and sizes are needed yet.
    parts = parts_of(entry.source, torch.empty(shape, device="meta"), entry.options)
    writes = {
        part: _prepare_rows(name, held, entry, values, message.tensors.get(f"{part}:rows"))
        for part in parts
        if (values := message.tensors.get(f"{part}:values")) is not None
    }

    def targets() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for part, target in parts_of(entry.source, tensor, entry.options).items():
            if part in writes:
                yield as_bits(target), *writes[part]

    if in_file := file_table(tensor):
        in_file.folder.require_writable()
        if shape != list(tensor.shape):
            _refuse(f"{name} is in a file, and cannot take the new shape {entry.shape}")
    if shape != list(tensor.shape) or (writes and _repeats_memory(tensor)):
        yield _prepare_memory(name, tensor, shape)
    elif is_borrowed and not all(target[rows].equal(values) for target, rows, values in targets()):
        raise ValueError(
            f"the copy shares {name} with a published model, whose training these changes would "
            "undo. Make the copy without share=True"
        )
    if writes:
        yield lambda: [target.index_copy_(0, rows, values) for target, rows, values in targets()]
        yield partial(increment_version, tensor)  # which a write to its bits does not do


def _prepare_rows(
    name: str, held: Held, entry: Entry, values: Tensor, rows: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Their numbers, and their bits as the copy stores them."""
    device = held.tensor.device
    rows = torch.arange(len(values), device=device) if rows is None else rows.to(device).long()
    values = values.to(device)
    if _quantizes(held, entry):
        shrink = partial(_shrink, held.module)
        values = quantize_table(values, held.options["bits"], name, shrink, rows)
    return rows, as_bits(values.detach())


def _shrink(module: Any, rows: Tensor) -> None:
    """As `quantize` does. Only the drop-ins have a `max_norm`."""
    if getattr(module, "max_norm", None) is not None:
        every_row = torch.arange(len(rows), device=rows.device)
        shrink_rows(rows, every_row, module.max_norm, module.norm_type)


def _repeats_memory(tensor: Tensor) -> bool:
    """As the result of `expand` does, whose rows cannot be written one by one."""
    return any(n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _prepare_memory(name: str, tensor: Tensor, shape: list[int]) -> Commit:
    """New rows are zeros, which is also how a row of zeros is quantized."""
    old_shape = list(tensor.shape)
    keeps_rows = len(shape) > 1 and shape[1:] == old_shape[1:]
    if keeps_rows and len(shape) == 2 and shape != old_shape:
        optimizers = growth.optimizers_to_grow(tensor, None) if tensor.requires_grad else []
        return growth.prepare(name, tensor, shape[0], None, optimizers)
    with torch.inference_mode(tensor.is_inference()):
        new = tensor.detach().new_zeros(shape)
        if shape == old_shape:
            new.copy_(tensor.detach())
        elif keeps_rows:
            new[: len(tensor)] = tensor.detach()[: len(new)]
    return partial(setattr, tensor, "data", new)


def _prepare_vocabulary(
    vocabulary: Vocabulary, entry: Entry, tensors: dict[str, Tensor]
) -> list[Commit]:
    none = torch.empty(0, dtype=torch.int64, device="cpu")
    lists = [tensors.get(f"{entry.source}:{key}", none).long() for key in ("rows", "ids", "freed")]
    size, commits = entry.shape[0], list[Commit]()
    if (seed := tensors.get(f"{entry.source}:seed")) is not None:
        commits.append(vocabulary.prepare_fresh(size, int(seed), lists))
    elif entry.shape != entry.old_shape or any(map(len, lists)):
        with vocabulary.own_mode():
            commits.append(vocabulary.prepare_changes(size, *lists))
    return [*commits, vocabulary.note_contents] if commits else []
