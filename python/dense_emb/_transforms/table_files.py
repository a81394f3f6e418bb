"""`TableFiles`: puts a model's tables in files, and saves the rest beside them."""

import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from dense_emb._autograd.distribution import distribution_of
from dense_emb._core.arguments import as_flag
from dense_emb._core.torch_private import registered_tensor
from dense_emb._files import tensor_file
from dense_emb._files.file_table import FileTable, file_table
from dense_emb._files.folder import Folder, make_folder
from dense_emb._modules.named_tables import NamedTables
from dense_emb._tables.loading import CheckedLoading, Options
from dense_emb._transforms.copying import require_module


class TableFiles:
    """Keeps each table of `model`, and its optimizer's state, in a file that is never read whole.

    The tables become new parameters on the CPU, so make the optimizer afterwards. Steps change the
    files in place. It is a context manager, which calls `close`.

    Args:
        model: may be on the meta device. To leave some tables in memory, pass a part of it.
        mode: as for `open`. "x" makes the files, in a folder that is new or empty. A meta table
            gets its first values, and any other keeps its own. "r+" goes on training them, and "r"
            only reads.
        allow_unsaved: opens a folder whose writer crashed, or changed it after its last `save`.

    Raises:
        OSError: if the disk is full, or if a writer would not have the folder alone.
        ValueError: for a file that is damaged, or does not fit its table.
        RuntimeError: for an unsaved folder.
    """

    def __init__(
        self,
        model: nn.Module,
        folder: str | os.PathLike[str],
        mode: Literal["x", "r+", "r"] = "r",
        *,
        allow_unsaved: bool = False,
    ) -> None:
        if mode not in ("x", "r+", "r"):
            raise ValueError(f"mode is {mode!r}, but must be 'x' (create), 'r+' or 'r'")
        allow_unsaved = as_flag(allow_unsaved, "allow_unsaved")
        found, path = _find_tables(model), Path(folder).absolute()
        if mode == "x":
            with tensor_file.all_or_nothing():
                make_folder(path, "To go on with its tables, open it with mode 'r+'")
                self._open(found, Folder(path, True), True, False)
        else:
            self._open(found, Folder(path, mode == "r+"), False, allow_unsaved)

    def _open(self, found: list["_Found"], folder: Folder, new: bool, allow_unsaved: bool) -> None:
        try:
            if new:
                tensor_file.require_space(folder.path, sum([each.table.nbytes for each in found]))
            for each in found:
                (each.create if new else each.check)(folder.path_of(each.name))
            tables = [FileTable(folder, each.name, each.table) for each in found]
            folder.begin(allow_unsaved)
        except BaseException:
            folder.unlock()  # the traceback keeps it alive
            raise
        self._folder = folder
        self._places = [
            (module, key, table)
            for each, table in zip(found, tables, strict=True)
            for module, key in each.places
        ]
        for module, key, table in self._places:
            module.register_parameter(key, table.parameter)
        for each in found:
            if each.table.requires_grad:
                each.table.register_hook(partial(_refuse_replaced, each.name))

    def save(self, state: Any, *, copy_to: str | os.PathLike[str] | None = None) -> None:
        """Waits until the files are on the disk, and saves `state` beside them.

        Args:
            state: what you would give `torch.save`, such as a dict of state dicts. The tensors in
                it that lie in the files are not copied.
            copy_to: a new or empty folder, which gets a copy that later steps do not change.
        """
        self._folder.require_writable()
        for module, key, table in self._places:
            table.require_in_file(registered_tensor(module, key))
            table.file.path.stat()  # raises if it was deleted or moved
        self._folder.save(state)
        if copy_to is not None:
            with tensor_file.all_or_nothing():
                make_folder(Path(copy_to), "The state is saved, but each copy needs a new folder")
                self._folder.copy_to(Path(copy_to))

    def load(self, *, weights_only: bool = True) -> Any:
        """The `state` that was last saved. Its tables and their state are those in the files.

        Raises:
            RuntimeError: if they have changed since, unless the folder was opened unsaved.
        """
        return self._folder.load(weights_only)

    def close(self) -> None:
        """Lets others open the folder. It does not save, and no later change reaches the files."""
        self._folder.close()

    def __enter__(self) -> "TableFiles":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        tensor_file.refuse_to_copy()


@dataclass
class _Found:
    """A table of the model, under the first of its names."""

    name: str
    table: Tensor
    options: Options
    init_std: float
    places: list[tuple[nn.Module, str]] = field(default_factory=list)
    padding_rows: list[int] = field(default_factory=list)  # tied tables may differ in theirs

    def create(self, path: Path) -> None:
        if self.table.is_meta and not self.table.is_floating_point():
            raise ValueError(f"{self.name!r} is quantized and on the meta device: it has no values")
        fill = self._draw if self.table.is_meta else tensor_file.copy_of(self.table)
        tensor_file.create(path, {self.name: self.table}, self.options, fill)

    def _draw(self, piece: Tensor, first: int) -> None:
        piece.normal_(std=self.init_std)
        for row in self.padding_rows:
            if 0 <= row - first < len(piece):
                piece[row - first] = 0

    def check(self, path: Path) -> None:
        if not path.exists():
            present = sorted([file.name for file in path.parent.glob("*.safetensors")])
            raise FileNotFoundError(
                f"the table {self.name!r} needs {path}, but the folder has {present}. Pass the "
                "same module as when it was made, or to make it, mode 'x'"
            )
        contents, options = tensor_file.read_header(path)
        if list(contents) != [self.name]:
            raise ValueError(f"{path} holds {list(contents)}, but must hold {self.name!r}")
        theirs = _described(contents[self.name], options)
        ours = _described(self.table, self.options)
        if differing := [name for name in theirs | ours if theirs.get(name) != ours.get(name)]:
            said = [", ".join([f"{n}={of.get(n)}" for n in differing]) for of in (theirs, ours)]
            raise ValueError(
                f"{path} has {said[0]}, but the model's table has {said[1]}. Build the model as "
                "when the file was made"
            )


def _refuse_replaced(name: str, gradient: Tensor | None) -> None:
    """A tie to a module that `TableFiles` was not shown is broken, and shows only here."""
    if gradient is not None:
        raise RuntimeError(
            f"TableFiles has replaced the parameter {name!r}, but something still trains the old "
            "one. If it is tied to another module, give TableFiles a model that holds both"
        )


def _described(table: Tensor, options: Options) -> dict[str, Any]:
    return {"shape": list(table.shape), "dtype": table.dtype, **options}


def _find_tables(model: nn.Module) -> list[_Found]:
    """Whatever is refused is refused here, before any file is touched."""
    require_module(model)
    found: dict[Tensor, _Found] = {}
    modules: list[tuple[str, Any]] = list(model.named_modules())
    for prefix, module in modules:
        all_options = module._table_options() if isinstance(module, CheckedLoading) else {}
        for key, options in all_options.items():
            name = f"{prefix}.{key}".removeprefix(".")
            table: Any = registered_tensor(module, key)
            if why := _why_not(module, table, options):
                raise ValueError(f"{name!r} cannot be kept in a file: {why}")
            if isinstance(module, NamedTables):
                std = module._tables[key.removesuffix("_weight")].init_std
            else:
                std, options = 1.0, {"hashed": False, "padding_idx": module.padding_idx, **options}
            each = found.setdefault(table, _Found(name, table, options, std))
            each.places.append((module, key))
            if options["padding_idx"] is not None:
                each.padding_rows.append(options["padding_idx"])
    for prefix, module in modules:
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if parameter in found and (module, key) not in found[parameter].places:
                raise ValueError(
                    f"{found[parameter].name!r} cannot be kept in a file: it is tied to the layer "
                    f"{prefix!r}, which would read all of it at every step"
                )
    if not found:
        raise ValueError("model has no table of dense_emb's. First call dense_emb.convert(model)")
    return list(found.values())


def _why_not(module: nn.Module, table: Tensor | None, options: Options) -> str | None:
    if not (isinstance(module, NamedTables) or hasattr(module, "padding_idx")):
        return "the drop-ins for TorchRec and FBGEMM have no files. Use dense_emb.EmbeddingBags"
    if options.get("dynamic"):
        return "it is dynamic, and its vocabulary would not follow the file. Use hashed=True"
    if table is None:
        return "it is computed from other parameters. Remove its parametrization or pruning"
    if distribution_of(table) or type(table) is not nn.Parameter or table.dim() != 2:
        return "it is distributed, and only one process can write to a file"
    if (held := file_table(table)) and held.folder.is_open:
        return f"it is already in {held.file.path}. Close that TableFiles first"
    if table.numel() == 0:
        return "it is empty"
    return None
