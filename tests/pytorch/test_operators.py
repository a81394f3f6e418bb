"""The operators as torch sees them: `opcheck`, and the schemas that saved programs hold."""

import pytest
import torch
from models import ONE_OF_EACH_BACKEND, make_batch

from dense_emb._core.layout import MAX, MEAN, SUM, Layout

COMMON = (
    "(Tensor indices, Tensor offsets, SymInt[] table_shapes, int[] feature_tables, "
    "int[] feature_modes, SymInt[] feature_padding, SymInt[] batch_sizes, int[] row_shards, "
    "bool flat, bool spare_indices, "
)
OF_TABLES = "Tensor? sample_weights, Tensor winners, int[] wanted, ScalarType dtype)"
RELEASED = {
    "pool": "Tensor[] weights, Tensor? sample_weights, ScalarType output_dtype, bool sparse, "
    "bool report_faults, str feature_names) -> (Tensor, Tensor)",
    "table_gradient": f"Tensor output_gradient, {OF_TABLES} -> Tensor[]",
    "sparse_table_gradient": f"Tensor output_gradient, {OF_TABLES} -> (Tensor[], Tensor[])",
    "sample_weight_gradient": "Tensor output_gradient, Tensor[] weights, ScalarType dtype) "
    "-> Tensor",
}
WITH_TWINS = list(RELEASED)
RELEASED |= {f"portable_{name}": schema for name, schema in RELEASED.items()}
RELEASED["pool_scaled_by_frequency"] = RELEASED["pool"]
RELEASED["check_arguments"] = "Tensor[] weights, Tensor? sample_weights) -> ()"
AOT_POOL = (
    "(Tensor indices, Tensor offsets, SymInt[]? table_shapes, int[]? feature_tables, "
    "int[]? feature_modes, SymInt[]? feature_padding, SymInt[]? batch_sizes, int[]? row_shards, "
    "bool flat, bool spare_indices, Tensor[] weights, Tensor? sample_weights, str output_dtype, "
    "bool report_faults, str feature_names) -> Tensor"
)
OF_QUANTIZED = (
    "(Tensor indices, Tensor offsets, SymInt[] table_shapes, int[] feature_tables, "
    "int[] feature_modes, SymInt[] feature_padding, SymInt[]? batch_sizes, bool spare_indices, "
    "Tensor[] weights, int bits, Tensor? sample_weights"
)
QUANTIZED = {
    "quantized_pool": f"{OF_QUANTIZED}, str output_dtype, bool report_faults, str feature_names) "
    "-> Tensor",
    "check_quantized_arguments": f"{OF_QUANTIZED}) -> ()",
}
FIND_ROWS = (
    "(Tensor indices, Tensor offsets, int[] feature_vocabularies, SymInt[]? batch_sizes, "
    "bool spare_indices, Tensor[] vocabularies) -> Tensor"
)


def operator(name):
    return getattr(torch.ops.dense_emb, name).default


def test_saved_programs_can_still_call_every_operator():
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("dense_emb::")]
    never_stored = ".planned", "::lazy_pool", "::check_readable"
    # These compare the ranks' batches, and exist once `dense_emb.distributed` is imported.
    never_stored += "::batch_checksums", "::require_equal_checksums", "::require_close_gradients"
    never_stored += (
        "::row_checksums",
        "::require_",
        "::find_rows_to_train",
        "::find_entries",
    )
    never_stored += "mark_ids", "::insert_ids", "::draw_rows", "::check_search"  # of `admit`
    names = [name for name in names if not any(part in name for part in never_stored)]
    schemas = {name: COMMON + rest for name, rest in RELEASED.items()} | {"aot_pool": AOT_POOL}
    schemas |= QUANTIZED | {"find_rows": FIND_ROWS}
    assert sorted(names) == sorted(f"dense_emb::{name}" for name in schemas)
    for name, schema in schemas.items():
        released = torch._C.parse_schema(f"dense_emb::{name}{schema}")
        assert operator(name)._schema.is_backward_compatible_with(released)


def opcheck(name, device, modes, size, dtype=torch.float32, flat=False):
    ids, offsets, sample_weights, _ = make_batch(device, size, weighted=MAX not in modes)
    sizes = [] if isinstance(size, int) else torch.tensor(size).flatten().tolist()
    layout = Layout([11, 4, 11, 6], [0, 1, 1], modes, [3, -1, -1], sizes, [], flat, False)
    wanted = [0] if flat else [0, 1]
    tables = [
        torch.randn(layout.weight_shape(w), dtype=dtype, device=device, requires_grad=True)
        for w in wanted
    ]
    common = ids, offsets, *layout
    rest = tables, sample_weights, dtype, False, True, ""
    output, max_indices = operator("portable_pool")(*common, *rest)
    # MAX's second derivative waits for the device, so it cannot be traced; a sparse one is refused.
    twice = MAX not in modes and "sparse" not in name
    gradient = torch.randn_like(output, requires_grad=twice)
    if name.endswith("table_gradient"):
        if sample_weights is not None:
            sample_weights = sample_weights.detach().requires_grad_(twice)
        rest = gradient, sample_weights, max_indices, wanted, dtype
    elif name.endswith("sample_weight_gradient"):
        rest = gradient, tables, torch.float32
    elif name == "check_arguments":
        rest = tables, sample_weights
    results = torch.library.opcheck(operator(name), (*common, *rest))
    assert set(results.values()) == {"SUCCESS"}


VARIABLE = [[1, 0], [2, 3], [0, 2]]


@ONE_OF_EACH_BACKEND
@pytest.mark.parametrize("size", [2, VARIABLE], ids=["fixed", "variable"])
@pytest.mark.parametrize(
    ("name", "modes"),
    [
        *((name, [SUM, MEAN, MEAN]) for name in WITH_TWINS),
        *((name, [MAX, SUM, MEAN]) for name in WITH_TWINS if name != "sample_weight_gradient"),
    ],
    ids=str,
)
def test_opcheck(backend, name, modes, size):
    opcheck(name, backend.device, modes, size)


@ONE_OF_EACH_BACKEND
def test_opcheck_with_flat_tables(backend):
    opcheck("pool", backend.device, [SUM, MEAN, MEAN], 2, flat=True)


@pytest.mark.parametrize("name", [name for name in RELEASED if name not in WITH_TWINS])
def test_opcheck_on_the_portable_path(name):
    opcheck(name, "cpu", [SUM, MEAN, MEAN], VARIABLE, torch.float64)


def test_opcheck_of_max_on_the_portable_path():
    opcheck("portable_pool", "cpu", [MAX, SUM, MEAN], 2, torch.float64)
