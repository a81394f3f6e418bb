"""Results as Markdown tables, which read well in a terminal too, and as JSON."""

import json
import os
import platform
import re
import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

import torch

OVER_PEER = "over the faster peer"


@dataclass(frozen=True)
class Row:
    """A column whose name starts with "over" is a speed-up: the other's time divided by ours."""

    table: str
    workload: str
    figures: Mapping[str, float]

    def __str__(self) -> str:
        figures = "; ".join(f"{column} {self.cell(column)}" for column in self.figures)
        return f"{self.workload}, {self.table}: {figures}"

    def cell(self, column: str) -> str:
        if column not in self.figures:
            return "-"
        value = self.figures[column]
        if isinstance(value, int):
            return str(value)
        return f"{value:.3f}" if column.endswith(" ms") else f"{value:.2f}"


def publish(options: Namespace, rows: list[Row], notes: dict[str, set[str]]) -> None:
    machine, tables = describe_machine(options), dict[str, list[Row]]()
    for row in rows:
        tables.setdefault(row.table, []).append(row)
    summary = {title: summarize(table) for title, table in tables.items()}
    remarks = [f"{', '.join(sorted(on))}: {note}" if on else note for note, on in notes.items()]

    print(machine)
    if options.brief:
        print("", "\n\n".join(brief_tables(tables)), sep="\n")
    else:
        for title, table in tables.items():
            print(f"\n### {title}\n\n{full_table(table)}\n")
            for column, ratios in summary[title].items():
                line = "- Speed-up {}: geometric mean {geometric_mean:.2f}, worst {worst:.2f}"
                print(line.format(column, **ratios))
    print("", *remarks, sep="\n")
    if options.json:
        results = dict(machine=machine, summary=summary, rows=[*map(asdict, rows)], notes=remarks)
        options.json.write_text(json.dumps(results, indent=2) + "\n")
    if options.chart:
        from .chart import draw_chart

        draw_chart(tables, machine, options.chart)


def summarize(table: list[Row]) -> dict[str, dict[str, float]]:
    speedups = {
        column: [row.figures[column] for row in table if column in row.figures]
        for column in _columns(table)
        if column.startswith("over ")
    }
    return {
        column: {"geometric_mean": statistics.geometric_mean(ratios), "worst": min(ratios)}
        for column, ratios in speedups.items()
    }


def _columns(table: list[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in table for column in row.figures))


def full_table(table: list[Row]) -> str:
    cells = {"workload": [row.workload for row in table]}
    return _markdown(cells | {c: [row.cell(c) for row in table] for c in _columns(table)})


def brief_tables(tables: dict[str, list[Row]]) -> Iterator[str]:
    """Our times, then each speed-up, with a column for each workload. Losses are in bold."""
    rows = [row for table in tables.values() for row in table]
    workloads = dict.fromkeys(row.workload for row in rows)

    def brief(
        heading: str, lines: dict[str, dict[str, float]], text: Callable[[float], str]
    ) -> str:
        cells = {heading: [*lines]}
        for name in workloads:
            cells[f"`{name}`"] = [text(of[name]) if name in of else "-" for of in lines.values()]
        means = [statistics.geometric_mean(line.values()) for line in lines.values()]
        return _markdown(cells | {"Geometric mean": [*map(text, means)]})

    ours = {t: {r.workload: next(iter(r.figures.values())) for r in of} for t, of in tables.items()}
    yield brief("Our time, ms", ours, lambda ms: f"{ms:.0f}" if ms >= 10 else f"{ms:#.2g}")
    for column in summarize(rows):
        lines: dict[str, dict[str, float]] = {}
        for row in rows:
            if column in row.figures:
                lines.setdefault(row.table, {})[row.workload] = row.figures[column]
        yield brief(
            column.capitalize(), lines, _bold_if_lost if column == OVER_PEER else "{:.2f}".format
        )


def _bold_if_lost(speedup: float) -> str:
    return f"**{speedup:.2f}**" if round(speedup, 2) < 1 else f"{speedup:.2f}"


def _markdown(cells: dict[str, list[str]]) -> str:
    columns: list[list[str]] = []
    for title, texts in cells.items():
        width = max(map(len, [title, *texts]))
        align = str.rjust if columns else str.ljust
        rule = "-" * (width - 1) + (":" if columns else "-")
        columns.append([align(text, width) for text in (title, rule, *texts)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def describe_processor(cpuinfo: str) -> str:
    """With its numbers, since a virtual machine may give no more of a name than "AMD EPYC"."""
    fields = dict(re.findall(r"^(.+?)\t*: (.*)$", cpuinfo, re.MULTILINE))
    keys = "cpu family", "model", "CPU implementer", "CPU part"  # x86's, then Arm's
    numbers = ", ".join(f"{key} {fields[key]}" for key in keys if key in fields)
    name = fields.get("model name", platform.machine())
    return f"{name} ({numbers.removeprefix('cpu ')})" if numbers else name


def describe_machine(options: Namespace) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    parts = [describe_processor(cpuinfo.read_text() if cpuinfo.exists() else "")]
    parts.append(f"{torch.get_num_threads()} threads")
    if options.device != "cpu":
        parts.insert(0, torch.cuda.get_device_name(options.device))
    elif warp_width := os.environ.get("DENSE_EMB_SIMULATE"):
        parts.append(f"GPU simulator at warp width {warp_width} (times say nothing of a GPU)")
    if options.ranks:
        parts.append(f"{options.ranks} ranks on gloo")
    if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1":
        parts.append("huge pages for torch")
    parts.append(f"torch {torch.__version__}")
    for package in ("fbgemm_gpu", "fbgemm_gpu_cpu"):
        parts += [f"FBGEMM {found.version}" for found in metadata.distributions(name=package)]
    if options.scale != 1:
        parts.append(f"shapes scaled by {options.scale:.3g}")
    return ", ".join(parts)
