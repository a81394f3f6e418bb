"""`resize_for_checkpoint`: a distributed checkpoint fills tensors in place, so they must fit."""

import os
import re
from typing import Any

from torch import nn

from dense_emb._core.commits import in_turn
from dense_emb._core.torch_private import WRAPPED_NAMES
from dense_emb._modules.named_tables import NamedTables
from dense_emb._tables.loading_dynamic import prepare_sizes
from dense_emb._transforms.copying import require_module

_WRAPPERS = re.compile(rf"(?<![^.])(module|{'|'.join(WRAPPED_NAMES)})\.")


def resize_for_checkpoint(model: nn.Module, checkpoint_id: str | os.PathLike[str]) -> None:
    """Gives each dynamic table of `model` the size that it has in a distributed checkpoint.

    Call it just before `get_state_dict` and `torch.distributed.checkpoint.load`: a table whose size
    changes forgets its ids. The state of its optimizer takes the new size too.
    """
    from torch.distributed.checkpoint import FileSystemReader  # slow to import

    require_module(model)
    saved = FileSystemReader(checkpoint_id).read_metadata().state_dict_metadata
    sizes: dict[str, Any] = {
        f".{_WRAPPERS.sub('', key)}": getattr(entry, "size", ()) for key, entry in saved.items()
    }

    def saved_size(key: str) -> int:
        # The checkpoint has a prefix of the user's own, such as "model.".
        found = {name: size[0] for name, size in sizes.items() if name.endswith(f".{key}")}
        depth = min([name.count(".") for name in found], default=0)
        nearest = {size for name, size in found.items() if name.count(".") == depth}
        if len(nearest) != 1:
            raise ValueError(
                f"the checkpoint must have one size for {key!r}, but has {found or 'none'}. Call "
                "resize on the table's module instead"
            )
        return nearest.pop()

    commits, seen = [], set()
    for path, module in model.named_modules():
        if isinstance(module, NamedTables):
            prefix, wanted = _WRAPPERS.sub("", f"{path}.").removeprefix("."), {}
            for name, vocabulary in module._vocabularies().items():
                if vocabulary not in seen:  # or a selection shares it
                    seen.add(vocabulary)
                    wanted[name] = saved_size(f"{prefix}{name}_vocabulary.ids")
            commits.append(prepare_sizes(module, module._tables, wanted))
    in_turn(commits)()
