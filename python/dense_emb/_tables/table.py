"""`Table`: what a user says of a table."""

import math
import numbers
from dataclasses import KW_ONLY, dataclass

from dense_emb._core.arguments import as_flag, as_int, mode_number, padding_row

MAX_DYNAMIC_ROWS = 10**9


@dataclass(frozen=True)
class Table:
    """A table of `[num_embeddings, embedding_dim]`, and how its bags are pooled.

    Args:
        mode: "sum", "mean" or "max".
        padding_idx: a row that is left out of every bag. A negative one counts from the end.
        hashed: has `pack` turn any 64-bit integer or string into a row, other than the padding row.
            Different ids may get the same row.
        init_std: the standard deviation of the table's first values.
        dynamic: gives each 64-bit integer or string a row of its own, once `admit` has met it.
            `num_embeddings` is the first size, and the table doubles when it is full.
        min_count: how often `admit` must meet an id before it gets a row.
        max_embeddings: the size at which the ids that were unseen for longest give up their rows.
    """

    num_embeddings: int
    embedding_dim: int
    mode: str = "sum"
    padding_idx: int | None = None
    _: KW_ONLY
    hashed: bool = False
    init_std: float = 1.0
    dynamic: bool = False
    min_count: int = 1
    max_embeddings: int | None = None

    def __post_init__(self) -> None:
        # Plain ints from here on, since numpy's overflow in products.
        for name, least in ("num_embeddings", 0), ("embedding_dim", 1):
            size = as_int(getattr(self, name), name)
            if size < least:
                raise ValueError(f"{name} is {size}, but must be {least} or more")
            object.__setattr__(self, name, size)
        if self.padding_idx is not None:
            object.__setattr__(self, "padding_idx", as_int(self.padding_idx, "padding_idx"))
        mode_number(self.mode)
        padding_row(self.padding_idx, self.num_embeddings)
        object.__setattr__(self, "hashed", as_flag(self.hashed, "hashed"))
        if self.hashed and self.num_embeddings <= (self.padding_idx is not None):
            raise ValueError(
                f"num_embeddings is {self.num_embeddings}, but a hashed table needs a row that is "
                "not for padding"
            )
        std = self.init_std
        if isinstance(std, bool) or not isinstance(std, numbers.Real) or not 0 <= std < math.inf:
            raise ValueError(f"init_std is {std!r}, but must be a finite number, 0 or more")
        object.__setattr__(self, "init_std", float(std))
        self._check_dynamic_options()

    def _check_dynamic_options(self) -> None:
        object.__setattr__(self, "dynamic", as_flag(self.dynamic, "dynamic"))
        object.__setattr__(self, "min_count", as_int(self.min_count, "min_count"))
        if self.max_embeddings is not None:
            object.__setattr__(
                self, "max_embeddings", as_int(self.max_embeddings, "max_embeddings")
            )
        if not self.dynamic:
            if self.min_count != 1 or self.max_embeddings is not None:
                raise ValueError("min_count and max_embeddings need dynamic=True")
            return
        if self.hashed or self.padding_idx is not None:
            raise ValueError(
                "a dynamic table can be neither hashed nor have a padding_idx. Every value is an "
                "id, and one without a row is left out of its bag"
            )
        for name, least in (
            ("num_embeddings", 0),
            ("max_embeddings", self.num_embeddings or 1),
            ("min_count", 1),
        ):
            if (
                value := getattr(self, name)
            ) is not None and not least <= value <= MAX_DYNAMIC_ROWS:
                raise ValueError(
                    f"{name} is {value}, but must be from {least} to {MAX_DYNAMIC_ROWS}"
                )
