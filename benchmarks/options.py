"""The command line."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from . import workloads as sets
from .workloads import Feature, Workload

DESCRIPTION = """Times dense_emb beside its peers. Results are checked first. Times are medians of
turns in one run. A column named "over" is a speed-up: the other's time divided by ours."""

QUICK_SCALE = 1 / 512


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, not {text}")
    return float(text)


def table_spec(text: str) -> list[Feature]:
    sizes = [int(part) if part.isdecimal() else 0 for part in text.split(",")]
    if len(sizes) != 5 or not all(sizes):
        raise argparse.ArgumentTypeError(f"expected five positive integers, not {text}")
    return sizes[0] * [Feature(*sizes[1:])]


def several(*choices: object, **more: Any) -> dict[str, Any]:
    return {"nargs": "+", "choices": choices, "default": [*choices], "help": "default: all"} | more


def flag(text: str) -> dict[str, Any]:
    return {"action": "store_true", "default": False, "help": text}


OPTIONS: dict[str, dict[str, Any]] = {
    "quick": flag("tiny shapes, timed once: a check, not a measurement"),
    "scale": dict(type=positive, help="multiplies rows and batch sizes"),
    "seconds": dict(type=positive, help="for each row of the report (CPU: 3, GPU: 0.5)"),
    "brief": flag("print only our times and the speed-ups, with a column for each workload"),
    "json": dict(type=Path, metavar="PATH", help="write every figure"),
    "chart": dict(type=Path, metavar="PATH", help="draw an .svg or .png; needs matplotlib"),
    "against": dict(type=Path, metavar="PATH", help="also time the build in this python/ folder"),
    "huge-pages": flag("give torch's CPU allocator huge pages"),
    "device": dict(default="cpu", help="cpu, cuda or cuda:N"),
    "no-graph": flag("on a GPU, skip the CUDA-graph replay"),
    "peers": several("torch", "fbgemm", nargs="*"),
    "floor": flag("also time what torch and memory alone take; may need a C++ compiler"),
    "optimizers": several("sgd", "adagrad", "rowwise", "adam"),
    "phases": several("forward", "backward", "step", help="each includes the earlier"),
    "drop-ins": flag("also time each drop-in beside what it replaces"),
    "bits": several(8, 4, type=int),
    "ranks": dict(type=int, default=2, help="processes of one thread each"),
    "sharding": dict(choices=["table_wise", "row_wise"], default="table_wise"),
    "fused": several("sgd", "adagrad", "rowwise", default=["rowwise"], help="default: rowwise"),
    "steps": several(
        "sgd", "adagrad", "rowwise", "adam", default=[], help="also count whole steps"
    ),
    "warp-width": dict(type=int, choices=(32, 64), default=32),
    "elements": dict(type=positive, default=1.5e8, help="halve a workload until it has this few"),
    "tables": dict(
        type=table_spec,
        nargs="+",
        action="extend",
        metavar="COUNT,ROWS,WIDTH,BAG,BATCH",
        help="your own shape: groups of like tables, such as 8,100000,64,20,2048",
    ),
    "mode": dict(choices=["sum", "mean", "max"], help="with --tables"),
    "dtype": dict(choices=["float32", "float16", "bfloat16"], help="with --tables"),
    "poisson": flag("with --tables: bag lengths vary around BAG"),
    "uniform": flag("with --tables: uniform ids in place of Zipf"),
    "weighted": flag("with --tables: trainable sample weights"),
    "sparse": flag("with --tables: sparse table gradients"),
}
SHAPE = "mode dtype poisson uniform weighted sparse"
TIMED = "quick scale seconds json huge-pages"
COMPARED = f"{TIMED} against peers chart brief"
POOLED = f"{COMPARED} device no-graph floor tables {SHAPE}"
MORE_SETS = {"other": sets.other, "shapes": sets.shapes, "h100": sets.h100}


@dataclass(frozen=True)
class Command:
    summary: str
    options: str
    sets: dict[str, Callable[[bool], list[Workload]]]  # each is told whether it is for a GPU


COMMANDS = {
    "step": Command(
        "whole steps with dense_emb.optim, beside FBGEMM's fused ones and torch's sparse ones",
        f"{POOLED} optimizers",
        {"standard": sets.large, "growth": sets.large_growth, **MORE_SETS},
    ),
    "dense": Command(
        "the forward, the dense backward and torch's SGD",
        f"{POOLED} phases drop-ins",
        {"standard": sets.standard, "growth": sets.growth, **MORE_SETS},
    ),
    "embedding": Command(
        "Embedding beside nn.Embedding",
        f"{COMPARED} device floor phases tables",
        {"standard": sets.unpooled, "shapes": sets.shapes},
    ),
    "sequences": Command(
        "EmbeddingSequences beside nn.Embedding and FBGEMM's unpooled module",
        f"{COMPARED} device optimizers tables",
        {"standard": sets.sequences},
    ),
    "quantized": Command(
        "the forward over quantized tables", f"{COMPARED} bits", {"standard": sets.large}
    ),
    "changes": Command(
        "Changes.take, beside one read of the tables",
        "quick scale seconds json device tables",
        {"standard": sets.large},
    ),
    "overhead": Command(
        "the stages of a tiny step", f"{TIMED} against tables {SHAPE}", {"standard": sets.tiny}
    ),
    "combined": Command(
        "what optim.Combined adds to a step", f"{TIMED} tables", {"standard": sets.large}
    ),
    "dynamic": Command(
        "steps on raw ids, beside a plain step and TorchRec's managed collisions",
        f"{TIMED} device tables",
        {"standard": sets.large, "growth": sets.large_growth},
    ),
    "pack": Command(
        "pack, on each form of ids", f"{TIMED} against tables", {"standard": sets.columns}
    ),
    "distributed": Command(
        "a step under distribute_tables, beside one rank alone and TorchRec",
        f"{TIMED} ranks tables",
        {"standard": sets.large, "growth": sets.large_growth},
    ),
    "sharded": Command(
        "a step under our TorchRec sharder and under TorchRec's own",
        f"{TIMED} ranks sharding fused brief",
        {"standard": sets.large},
    ),
    "files": Command(
        "a step on a table in a file, a quarter of it in memory, beside one in memory",
        "quick scale seconds json",
        {"standard": sets.in_files},
    ),
    "gpu-counts": Command(
        "what the GPU kernels do, counted in the simulator",
        "json warp-width elements steps",
        {"standard": sets.counted},
    ),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=DESCRIPTION)
    parser.set_defaults(**{name.replace("-", "_"): None for name in OPTIONS} | {"device": "cpu"})
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        add = subparsers.add_parser(name, help=command.summary).add_argument
        known = "; ".join(
            f"{title} ({', '.join(workload.name for workload in make(False))})"
            for title, make in command.sets.items()
        )
        add("workloads", nargs="*", help=f"sets or single workloads (default: standard): {known}")
        for option in command.options.split():
            add(f"--{option}", **OPTIONS[option])
    return parser


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    """Refuses now whatever would spoil a run only at its end."""
    parser = make_parser()
    options = parser.parse_args(arguments)
    devices = ["cpu"]
    if gpus := torch.cuda.device_count():
        devices += ["cuda", *(f"cuda:{number}" for number in range(gpus))]
    if options.device not in devices:
        parser.error(f"no device {options.device}; this machine has {', '.join(devices)}")
    for path in (options.json, options.chart):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"{path} must name a file in a folder that exists")
    if options.chart and options.chart.suffix not in (".svg", ".png"):
        parser.error("--chart takes an .svg or a .png file")
    if options.chart and not find_spec("matplotlib"):
        parser.error("--chart needs matplotlib: pip install matplotlib")
    if options.against and not (options.against / "dense_emb/__init__.py").is_file():
        parser.error(f"{options.against} must be the python/ folder of a built checkout")
    if options.floor and (options.device != "cpu" or options.drop_ins):
        parser.error("--floor is for the CPU, without --drop-ins")
    if options.ranks is not None and options.ranks < 1:
        parser.error("--ranks must be 1 or more")
    options.scale = options.scale or (QUICK_SCALE if options.quick else 1)
    chosen = _named_workloads(parser, options) + _own_workload(parser, options)
    options.workloads = [workload.scaled(options.scale) for workload in chosen]
    return options


def _named_workloads(
    parser: argparse.ArgumentParser, options: argparse.Namespace
) -> list[Workload]:
    gpu = options.device != "cpu"
    known = {name: make(gpu) for name, make in COMMANDS[options.command].sets.items()}
    known |= {workload.name: [workload] for group in known.values() for workload in group}
    default = ["h100", "standard"] if gpu and "h100" in known else ["standard"]
    names = options.workloads or ([] if options.tables else default)
    for name in names:
        if name not in known:
            parser.error(f"no workload {name}; choose from {', '.join(known)}")
    return list({w.name: w for name in names for w in known[name]}.values())


def _own_workload(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[Workload]:
    settings = {name: getattr(options, name) for name in SHAPE.split() if getattr(options, name)}
    if not options.tables:
        if settings:
            parser.error(f"--{next(iter(settings))} describes your own shape, and needs --tables")
        return []
    if options.mode == "max" and options.weighted:
        parser.error("MAX takes no sample weights")
    if options.dtype:
        settings["dtype"] = getattr(torch, options.dtype)
    return [Workload("custom", [f for group in options.tables for f in group], **settings)]
