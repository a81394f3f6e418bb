"""The shapes that are timed. Every table serves one feature."""

from dataclasses import dataclass, field, replace

import torch

# MLPerf's DLRM-DCNv2, table by table.
MLPERF_ROWS = (
    40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956, 405_282,
    10, 2_209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12_973, 108, 36
)  # fmt: skip
MLPERF_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)


@dataclass(frozen=True)
class Feature:
    rows: int
    width: int
    bag_length: int
    batch_size: int

    def scaled(self, scale: float) -> "Feature":
        """Scales the rows and the batch, or the bag where there is only one."""

        def resize(size: int, least: int) -> int:
            return max(round(size * scale), min(size, least))

        if self.batch_size == 1:
            return replace(self, rows=resize(self.rows, 16), bag_length=resize(self.bag_length, 2))
        return replace(self, rows=resize(self.rows, 16), batch_size=resize(self.batch_size, 2))


@dataclass(frozen=True)
class Workload:
    name: str
    features: list[Feature]
    mode: str = "sum"
    dtype: torch.dtype = torch.float32
    poisson: bool = False  # bag lengths vary around their mean
    uniform: bool = False  # ids are uniform, not Zipf
    weighted: bool = False  # with trainable sample weights
    sparse: bool = False
    published: dict[str, float] = field(default_factory=dict)  # milliseconds, by a table's title

    @property
    def batch_sizes(self) -> list[int] | None:
        """The argument of that name: None for a fixed batch."""
        sizes = [feature.batch_size for feature in self.features]
        return sizes if len(set(sizes)) > 1 else None

    @property
    def output_sizes(self) -> list[int]:
        """Each feature's number of output elements."""
        return [feature.batch_size * feature.width for feature in self.features]

    def scaled(self, scale: float) -> "Workload":
        features = [feature.scaled(scale) for feature in self.features]
        return self if scale == 1 else replace(self, features=features, published={})


def standard(gpu: bool) -> list[Workload]:
    """Eight workloads whose tables are small enough for dense gradients."""
    batch = 65_536 if gpu else 2_048
    capped = [min(rows, 2_000_000 if gpu else 100_000) for rows in MLPERF_ROWS]
    dlrm = [Feature(rows, 128, bag, batch) for rows, bag in zip(capped, MLPERF_BAGS, strict=True)]
    uniform = Feature(4_000_000, 128, 20, batch) if gpu else Feature(100_000, 64, 20, batch)
    onehot = [Feature(rows, 16, 1, 65_536 if gpu else 4_096) for rows in capped]
    many = [Feature(2_000, width, 4, 8_192 if gpu else 512) for width in (8, 16, 32, 64)]
    text = Feature(200_000, 128, 100, 16_384 if gpu else 1_024)
    vbe = [Feature(20_000, 64, 50, batch // 32), Feature(20_000, 64, 3, batch)]
    bf16 = Feature(100_000, 128, 20, batch)
    return [
        Workload("dlrm", dlrm),
        Workload("uniform", 8 * [uniform], uniform=True),
        Workload("onehot", onehot),
        Workload("many", 25 * many, mode="mean", poisson=True),
        Workload("text", [text], mode="mean", poisson=True),
        Workload("small", 8 * [Feature(1_000, 32, 5, 32)]),
        Workload("vbe", 8 * vbe, mode="mean", poisson=True),
        Workload("bf16", 8 * [bf16], dtype=torch.bfloat16, poisson=True, weighted=True),
    ]


def other(gpu: bool) -> list[Workload]:
    """Shapes and options that the standard eight leave out."""
    batch = 32_768 if gpu else 2_048
    usual = Feature(50_000, 64, 20, batch)
    widths = [
        Workload(f"width{width}", 8 * [replace(usual, width=width)], poisson=True)
        for width in (1, 10, 50, 300)
    ]
    huge = Feature(20_000_000 if gpu else 1_000_000, 64, 100, batch)
    return [
        *widths,
        Workload("fp16", 8 * [usual], dtype=torch.float16, poisson=True),
        Workload("weighted", 8 * [usual], poisson=True, weighted=True),
        Workload("lopsided", [huge, *15 * [Feature(100, 64, 1, batch)]]),
        Workload("max", 8 * [usual], mode="max", poisson=True),
        Workload("sparse", 8 * [replace(usual, rows=200_000)], poisson=True, sparse=True),
        Workload("longbag", [Feature(200_000, 64, 250_000, 1)], uniform=True),
        Workload("threerows", [Feature(3, 64, 4, 32 * batch)]),
    ]


def growth(gpu: bool) -> list[Workload]:
    """A base shape, then the same with ten times the ids, the rows and the features."""
    base = Feature(200_000, 64, 10, 32_768) if gpu else Feature(20_000, 64, 10, 2_048)
    return [
        Workload("base", 8 * [base]),
        Workload("10x-ids", 8 * [replace(base, batch_size=10 * base.batch_size)]),
        Workload("10x-rows", 8 * [replace(base, rows=10 * base.rows)]),
        Workload("10x-features", 80 * [base]),
    ]


def large(gpu: bool) -> list[Workload]:
    """Six of the standard workloads, with tables of the size that sparse updates are for."""
    more = 4 if gpu else 1
    small = {workload.name: workload.features for workload in standard(gpu)}

    def with_rows(name: str, rows: int) -> list[Feature]:
        return [replace(feature, rows=more * rows) for feature in small[name]]

    def mlperf(name: str, cap: int) -> list[Feature]:
        pairs = zip(small[name], MLPERF_ROWS, strict=True)
        return [replace(feature, rows=min(rows, more * cap)) for feature, rows in pairs]

    uniform = [replace(feature, width=64) for feature in with_rows("uniform", 1_000_000)]
    return [
        Workload("dlrm", mlperf("dlrm", 500_000)),
        Workload("uniform", uniform, uniform=True),
        Workload("onehot", mlperf("onehot", 2_000_000)),
        Workload("many", with_rows("many", 20_000), poisson=True),
        Workload("text", with_rows("text", 2_000_000), poisson=True),
        Workload("small", with_rows("small", 100_000)),
    ]


def large_growth(gpu: bool) -> list[Workload]:
    """A base shape, then the same with ten times the ids and the rows."""
    base = Feature(1_000_000, 64, 20, 32_768) if gpu else Feature(250_000, 64, 20, 2_048)
    return [
        Workload("base", 4 * [base]),
        Workload("10x-ids", 4 * [replace(base, batch_size=10 * base.batch_size)]),
        Workload("10x-rows", 4 * [replace(base, rows=10 * base.rows)]),
    ]


def h100(gpu: bool) -> list[Workload]:
    """The shape of NVIDIA's DynamicEmb benchmark, with the times that it gives for FBGEMM.

    Those are through TorchRec, on an H100, with unpooled ids. Here each id is a bag.
    """
    times = {"Forward": 0.41, "SGD": 0.96, "SparseAdam": 1.35}
    return [Workload("h100", 10 * [Feature(1_600_000, 128, 1, 104_857)], published=times)]


def shapes(gpu: bool) -> list[Workload]:
    """Each width with one table and with 200, and with Zipf and uniform ids.

    A workload's tables hold at most 256 MiB.
    """

    def shape(width: int, count: int, uniform: bool) -> Workload:
        rows, ids = min(2_000_000, 2**26 // width), min(2**18, 2**24 // width) * (8 if gpu else 1)
        bag = 16 if count == 1 else 4
        feature = Feature(rows // count, width, bag, ids // (count * bag))
        name = f"{count}x{width}-{'uniform' if uniform else 'zipf'}"
        return Workload(name, count * [feature], uniform=uniform)

    widths = 1, 3, 16, 33, 100, 257, 1_024
    return [shape(w, count, u) for w in widths for count in (1, 200) for u in (False, True)]


def unpooled(gpu: bool) -> list[Workload]:
    """A bag's length is a sequence's here."""
    return [
        Workload("history", [Feature(1_000_000, 64, 50, 256)]),
        Workload("long-history", [Feature(200_000, 128, 512, 128)]),
        Workload("language-model", [Feature(50_257, 768, 1_024, 8)]),
        Workload("characters", [Feature(256, 32, 512, 64)]),
        Workload("one-id", [Feature(min(rows, 1_000_000), 16, 1, 4_096) for rows in MLPERF_ROWS]),
    ]


def sequences(gpu: bool) -> list[Workload]:
    """Eight features each, whose sequences vary in length."""
    side = [
        Feature(rows, 32, 50, 128) for rows in (1_000_000, 100_000, 10_000, 2_000, 365, 50, 24, 5)
    ]
    return [
        Workload("histories", 8 * [Feature(100_000, 64, 50, 128)], poisson=True),
        Workload("side-features", side, poisson=True),
        Workload("narrow", 8 * [Feature(500_000, 16, 20, 512)], poisson=True),
        Workload("long", 8 * [Feature(50_000, 128, 256, 32)], poisson=True),
        Workload("uniform", 8 * [Feature(100_000, 64, 20, 128)], poisson=True, uniform=True),
        Workload("small-batch", 8 * [Feature(100_000, 64, 20, 8)], poisson=True),
    ]


def tiny(gpu: bool) -> list[Workload]:
    return [workload for workload in standard(gpu) if workload.name == "small"]


def columns(gpu: bool) -> list[Workload]:
    """200,000 ids to pack."""
    return [Workload("columns", 4 * [Feature(1_000_000, 1, 20, 2_500)])]


def in_files(gpu: bool) -> list[Workload]:
    """One table of 2 GiB."""
    table = [Feature(2**22, 128, 20, 512)]
    return [Workload("zipf", table), Workload("uniform", table, uniform=True)]


def counted(gpu: bool) -> list[Workload]:
    """At their GPU sizes, wherever they are counted."""
    extreme = [each for each in other(True) if each.name in ("longbag", "threerows")]
    return standard(True) + extreme + h100(True)
