"""Counts the instructions of a kernel's loop, from its listing.

A count is the shortest way round the code that does a given amount of work. So it takes the
branches of the common case, such as a full window of rows in which no bag ends.
"""

import functools
import math
import re
from typing import NamedTuple

ROWS = 4
LONGEST_LOOP = 2400


class Work(NamedTuple):
    loads: int = 0  # of a vector, from global memory
    additions: int = 0
    stagings: int = 0  # stores of 16 bytes to shared memory, of which a staged window takes three
    stores: int = 0  # of 16 bytes, to global memory
    prefetches: int = 0
    shuffles: int = 0
    roots: int = 0
    counts: int = 0  # loads of 2 bytes from shared memory
    scatters: int = 0  # stores of 8 bytes to shared memory
    barriers: int = 0


Stages = tuple[Work, ...]


class Instruction(NamedTuple):
    following: list[int]
    work: Work


def nvidia_load_bits(name: str) -> int | None:
    width = re.search(r"\.[US]?(8|16|64|128)\b", name)
    return (int(width[1]) if width else 32) if name.startswith("LDG") else None


def amd_load_bits(name: str) -> int | None:
    if words := re.fullmatch(r"global_load_dword(?:x(\d))?", name):
        return 32 * int(words[1] or 1)
    width = re.fullmatch(r"global_load_(?:d16_)?[bu](\d+)", name.replace("short", "16"))
    return int(width[1]) if width else None


def parse_nvidia(code: str, vector_bits: int) -> list[Instruction]:
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ +)?([A-Z]\S*) ?(.*?);", code)
    places = {int(address, 16): place for place, (address, *_) in enumerate(lines)}
    instructions = []
    for place, (_, guard, name, operands) in enumerate(lines):
        kind = name.partition(".")[0]
        always_leaves = kind in ("BRA", "EXIT", "RET") and not guard and "," not in operands
        following = [] if always_leaves else [place + 1]
        if kind == "BRA":
            following.append(places[int(operands.split()[-1], 16)])
        work = Work(
            loads=nvidia_load_bits(name) == vector_bits,
            additions={"FFMA": 1, "FFMA2": 2}.get(kind, 0),
            stagings=name.startswith("STS.128"),
            stores=kind == "STG" and ".128" in name,
            prefetches=kind == "CCTL" and ".PF" in name,
            shuffles=kind == "SHFL",
            roots=name == "MUFU.RSQ",
            counts=name.startswith("LDS.U16"),
            scatters=name.startswith("STS.64"),
            barriers=kind == "BAR",
        )
        instructions.append(Instruction(following, work))
    return instructions


def parse_amd(code: str, vector_bits: int) -> list[Instruction]:
    lines, places = list[tuple[str, str]](), {}
    for label, name, operands in re.findall(r"^(?:(\.L\w+):|\t([a-z]\w+)(.*))", code, re.MULTILINE):
        if label:
            places[label] = len(lines)
        else:
            lines.append((name, operands))
    instructions = []
    for place, (name, operands) in enumerate(lines):
        following = [] if name in ("s_branch", "s_endpgm") else [place + 1]
        if name.startswith(("s_branch", "s_cbranch")):
            following.append(places[operands.split()[0]])
        additions = len(re.findall(r"v_(?:dual_|pk_)?fmac?_(?:mix_)?f32", name + operands))
        work = Work(
            loads=amd_load_bits(name) == vector_bits,
            additions=additions * (2 if name.startswith("v_pk_") else 1),
            stagings=name in ("ds_write_b128", "ds_store_b128"),
            stores=name in ("global_store_dwordx4", "global_store_b128"),
            shuffles=name == "ds_bpermute_b32",
            roots=name.startswith("v_sqrt_f32"),
            counts=name.startswith(("ds_read_u16", "ds_load_u16")),
            scatters=name in ("ds_write_b64", "ds_store_b64"),
            barriers=name == "s_barrier",
        )
        instructions.append(Instruction(following, work))
    return instructions


def per_vector(code: list[Instruction], additions: int, *, staging: bool = False) -> float:
    """For each vector, which takes `additions`. With `staging`, checking its id counts too."""
    window = Work(loads=ROWS, additions=ROWS * additions, stagings=3 * staging)
    return _shortest_loop(code, _last_loads(code), [window]) / ROWS


def per_updated_row(code: list[Instruction], row: Work) -> float:
    """Where each of a window's ids names a row of its own, whose update takes `row`."""
    can_prefetch = any(instruction.work.prefetches for instruction in code)
    ahead = Work(prefetches=ROWS * row.prefetches * can_prefetch)
    # The way starts at the last of the window's loads.
    stages = [ahead, *ROWS * [row._replace(prefetches=0)], Work(loads=ROWS - 1)]
    return _shortest_loop(code, _last_loads(code), stages) / ROWS


def per_sorted_digit(code: list[Instruction], pairs: int) -> float:
    """For a thread that counts `pairs`, and then moves them."""
    barriers = [place for place, instruction in enumerate(code) if instruction.work.barriers]
    return _shortest_loop(code, barriers, [Work(counts=pairs), Work(scatters=pairs)])


def _last_loads(code: list[Instruction]) -> list[int]:
    """The last load before each branch. A loop through an earlier one passes it too."""
    places, last = [], None
    for place, instruction in enumerate(code):
        last = place if instruction.work.loads else last
        if last is not None and instruction.following != [place + 1]:
            places.append(last)
            last = None
    return places


def _shortest_loop(code: list[Instruction], starts: list[int], stages: list[Work]) -> float:
    """Through one of `starts`, doing the work of one stage after another. Infinite if none does."""
    shortest = None
    for start in starts:
        shortest = _search(code, start, stages, shortest or LONGEST_LOOP) or shortest
    return shortest or math.inf


def _search(code: list[Instruction], start: int, stages: list[Work], limit: int) -> int | None:
    """A breadth-first search over places in the code, each with the work that is left there."""
    frontier: set[tuple[int, Stages]] = {(start, tuple(filter(any, stages)))}
    seen = set(frontier)
    for length in range(1, limit):
        reached = set()
        for place, left in frontier:
            following, work = code[place]
            if left and any(work):
                left = _after(work, left)
            if start in following and not left:
                return length
            reached |= {(after, left) for after in following if start != after < len(code)}
        frontier = reached - seen
        seen |= frontier
    return None


@functools.cache
def _after(work: Work, stages: Stages) -> Stages:
    rest = Work(*(max(needed - done, 0) for needed, done in zip(stages[0], work, strict=True)))
    return (rest, *stages[1:]) if any(rest) else stages[1:]
