"""Times the forward over quantized tables on the CPU, beside its peers and our float32 forward.

The peers are torch's quantized operators, one call a table, and FBGEMM's
IntNBitTableBatchedEmbeddingBagsCodegen. Each has its own copy of the same values, and is checked
against float64. Our tables get huge pages; --huge-pages gives them to the peers' too.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import dense_emb

from ..contenders import DenseEmb, import_or_leave_out
from ..harness import Contest, Run
from ..inputs import Bags, Batch, join_inputs, make_weights
from ..reference import relative_error, require_close
from ..timing import Step, in_turn
from ..workloads import Workload

CPU = torch.device("cpu")


def in_one_call(module: Callable[..., Tensor], batches: list[Batch], dtype: torch.dtype) -> Step:
    calls = [[x.to(dtype) for x in join_inputs(batch)[:2]] for batch in batches]
    return in_turn(module, calls)


def torch_step(tables: list[Tensor], bits: int, batches: list[Batch]) -> Step:
    tables = [table.clone() for table in tables]  # from torch's allocator, as a user's would be
    name = "byte" if bits == 8 else "4bit"
    pool = getattr(torch.ops.quantized, f"embedding_bag_{name}_rowwise_offsets")

    def forward(*batch: Bags) -> Tensor:
        pairs = zip(tables, batch, strict=True)
        outputs = [pool(t, bags.ids, bags.offsets, include_last_offset=True) for t, bags in pairs]
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]

    return in_turn(forward, batches)


def fbgemm_step(tables: list[Tensor], bits: int, batches: list[Batch]) -> Step:
    """With int32 ids, its default. Its 8-bit rows have a float16 scale and bias."""
    fbgemm = import_or_leave_out("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    parts = [split_rows(table, bits) for table in tables]
    kind, place = fbgemm.SparseType[f"INT{bits}"], fbgemm.EmbeddingLocation.HOST
    module = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", len(codes), codes.size(1) * 8 // bits, kind, place) for codes, _ in parts],
        output_dtype=fbgemm.SparseType.FP32,
        device=CPU,
    )
    module.initialize_weights()
    module.assign_embedding_weights(
        [(codes, factors.half().view(torch.uint8)) for codes, factors in parts]
    )
    return in_one_call(module, batches, torch.int32)


def split_rows(table: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The bytes of the codes, and `[rows, 2]` scales and biases."""
    factors = table[:, -bits:].clone(memory_format=torch.contiguous_format)
    return table[:, :-bits], factors.view(torch.float32 if bits == 8 else torch.float16)


def round_factors_to_half(table: Tensor, bits: int) -> None:
    """So that FBGEMM can hold the same table."""
    factors = split_rows(table, bits)[1]
    table[:, -bits:] = factors.half().to(factors.dtype).view(torch.uint8)


def expected_output(tables: list[Tensor], bits: int, batch: Batch) -> Tensor:
    outputs = []
    for table, bags in zip(tables, batch, strict=True):
        codes, factors = split_rows(table[bags.ids], bits)
        if bits == 4:
            codes = torch.stack([codes % 16, codes // 16], dim=2).flatten(1)
        rows = codes * factors[:, :1].double() + factors[:, 1:]
        outputs.append(torch.segment_reduce(rows, "sum", offsets=bags.offsets))
    return torch.cat(outputs, dim=1)


@torch.no_grad()
def _contest(run: Run, bags: torch.nn.Module, bits: int, batches: list[Batch]) -> Contest:
    quantized = dense_emb.quantize(bags, bits)
    tables: list[Tensor] = list(quantized.parameters())
    for table in tables:
        round_factors_to_half(table, bits)
    expected = expected_output(tables, bits, batches[0])

    def checked(name: str, step: Step) -> Step:
        require_close(f"{name}'s output", relative_error(step(0)(), expected, torch.float32))
        return step

    ours, peers = checked(DenseEmb.name, in_one_call(quantized, batches, torch.int64)), {}
    for name in run.options.peers:
        with run.admitting(name):
            make_step = torch_step if name == "torch" else fbgemm_step
            peers[name] = checked(name, make_step(tables, bits, batches))
    beside = {"float32": in_one_call(bags, batches, torch.int64)}
    return Contest(f"{bits} bits", ours, peers, beside, trains=False)


def measure(run: Run, workload: Workload) -> Iterator[Contest]:
    bags, batches = DenseEmb(workload, make_weights(workload, CPU)).module, run.batches()
    for bits in run.options.bits:
        yield _contest(run, bags, bits, batches)
