"""Tells a user, once, what made the lazy gradients of large tables dense."""

import warnings
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from dense_emb._core import torch_private
from dense_emb._lazy.marks import is_marked_lazy

MANY_ELEMENTS = 1 << 22  # in all of an optimizer's tables

# What a user wrote, by the name of its autograd node.
_USES = {
    "Index": "weight[ids]",
    "Select": "weight[row]",
    "Slice": "weight[start:end]",
    "Embedding": "torch's own embedding",
    "EmbeddingBag": "torch's own embedding_bag",
    **dict.fromkeys(["T", "Permute", "Mm"], "a layer tied to a table"),
    **dict.fromkeys(["Pow", "Abs", "LinalgVectorNorm"], "a penalty on a table"),
}


class DenseWatch:
    """An optimizer has one until it has warned. It hears of every gradient that is made dense."""

    def __init__(self) -> None:
        self.shapes: set[tuple[int, ...]] = set()
        self.elements = 0
        self.cause = ""
        _watches.add(self)

    def warn(self, dense_gradients: Iterable[Tensor]) -> None:
        """At a step, with the gradients that were meant to be lazy."""
        sizes = [gradient.numel() for gradient in dense_gradients if gradient.shape in self.shapes]
        if sum(sizes) >= MANY_ELEMENTS and self in _watches:
            _watches.discard(self)
            warnings.warn(
                f"the lazy gradient of {len(sizes)} table(s), with {sum(sizes):,} elements in all, "
                f"was made dense by {self.cause}. Each step then costs time and memory for every "
                "row. To read rows of a table, use dense_emb.embedding(ids, weight), and for a "
                "penalty, the optimizer's weight_decay. If it is intended, give the optimizer "
                "lazy=False",
                stacklevel=2,
            )
        self.elements = 0


_watches: weakref.WeakSet[DenseWatch] = weakref.WeakSet()


def silence() -> None:
    """The user has been told in another way."""
    _watches.clear()


def note(gradient: Tensor, cause: object) -> None:
    shape = tuple(gradient.shape)
    if not all([type(size) is int for size in shape]):  # the compiler's symbols
        return
    for watch in list(_watches):
        watch.shapes.add(shape)
        before, watch.elements = watch.elements, watch.elements + gradient.numel()
        if before < MANY_ELEMENTS <= watch.elements:  # only now, since it walks the whole graph
            watch.cause = _other_uses_of_tables() or _describe(cause)


def _describe(cause: object) -> str:
    if torch_private.running_backward() >= 0:
        return (
            f"a hook that ran {cause}. If it is DDP's, see dense_emb.distributed.distribute_tables"
        )
    return f"{cause} on .grad"


def _other_uses_of_tables() -> str:
    """Of the backward that is running, the nodes that give a lazy table a dense gradient."""
    shapes = set().union(*[watch.shapes for watch in _watches])
    nodes = [getattr(t, "grad_fn", None) for t in torch_private.outputs_of_running_backward()]
    seen, names = set(nodes), set()
    for node in filter(None, nodes):  # which grows
        for following, _ in node.next_functions:
            table: Any = getattr(following, "variable", None)
            is_lookup = hasattr(node, "options")
            if is_marked_lazy(table) and table.shape in shapes and not is_lookup:
                names.add(node.name().partition("Backward")[0])
            if following not in seen:
                seen.add(following)
                nodes.append(following)
    return " and ".join(sorted({_USES.get(name, f"a table's use in {name}") for name in names}))
