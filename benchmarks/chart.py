"""The README's chart: a panel of speed-ups for each phase. Needs matplotlib."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .report import OVER_PEER, Row, summarize

FASTER, SLOWER, INK = "#2a6fbb", "#c8553d", "#555555"


def draw_chart(tables: dict[str, list[Row]], machine: str, path: Path) -> None:
    compared = {t: [row for row in rows if OVER_PEER in row.figures] for t, rows in tables.items()}
    groups = {title: rows for title, rows in compared.items() if rows}
    if not groups:
        raise SystemExit("No peer ran, so there is no speed-up to draw.")
    bar_count = max(map(len, groups.values()))
    size = (max(3.2 * len(groups), 6.4), 1.5 + 0.28 * bar_count)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(groups), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (title, group) in zip(panels, groups.items(), strict=True):
        ratios = [row.figures[OVER_PEER] for row in group]
        colors = [FASTER if ratio >= 1 else SLOWER for ratio in ratios]
        bars = panel.barh([row.workload for row in group], ratios, height=0.65, color=colors)
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
        panel.bar_label(bars, fmt="%.2fx", padding=3, fontsize=9, bbox=backing)
        panel.axvline(1, color=INK, linewidth=0.8, linestyle="--")
        mean = summarize(group)[OVER_PEER]["geometric_mean"]
        panel.set_title(f"{title}\ngeometric mean {mean:.2f}x", loc="left", fontsize=10)
        panel.set_xticks([1], ["faster peer"], color=INK, fontsize=8)
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    panels[0].invert_yaxis()
    best = max(row.figures[OVER_PEER] for group in groups.values() for row in group)
    panels[0].set_xlim(0, 1.25 * max(1, best))
    figure.suptitle("Speed-up of dense_emb over the faster peer", fontweight="bold")
    figure.supxlabel(machine, color=INK, fontsize=8)
    # Without a date and random ids, the same figures give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "dense_emb"}):
        figure.savefig(path, dpi=160, metadata={"Date": None})
