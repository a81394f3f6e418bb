"""Gives each optimizer of a 16-bit table other random bits than the one before it had.

The bits go by the seed and by `step`, which every optimizer starts at 0. So a table remembers the
seed that last rounded it, and a new group mixes that into its own. Every kind of checkpoint already
holds a group's seed, so a loaded optimizer keeps its bits.
"""

import random

from dense_emb._tables.rows import TableRows
from dense_emb.optim._options import Group


def latest(group: Group) -> int | None:
    """One seed that has rounded tables of `group`, if any has."""
    seeds = [TableRows(parameter).last_seed for parameter in group["params"]]
    return max([seed for seed in seeds if seed is not None], default=None)


def move_on(group: Group) -> None:
    if (before := latest(group)) is not None:
        group["seed"] = random.Random(f"{before} {int(group['seed'])}").getrandbits(63)


def leave_on_tables(group: Group) -> None:
    for parameter in group["params"]:
        if group["stochastic_rounding"] and parameter.itemsize == 2 and parameter.requires_grad:
            TableRows(parameter).mark_seed(int(group["seed"]))
