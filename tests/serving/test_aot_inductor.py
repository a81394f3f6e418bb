"""AOTInductor packages and scripts, run from Python and from a C++ program that has no Python.

Compiling a package or the program takes many seconds, so there is one of each.
"""

import functools
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from lookups import Lookup
from models import lookup_of, make_bags, make_batch
from processes import python
from quantized import decode
from sequences import make_sequences, rows_of
from serving import ANY, BAD_IDS, BAD_OFFSETS, assert_output_is_right, quick_compiles, spoiled
from torch import nn

import dense_emb
from dense_emb import _C
from dense_emb._runtime import libraries

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*LeafSpec:FutureWarning", "ignore:`torch.jit:DeprecationWarning"
)
ROOT = Path(__file__).parents[2]
KERNELS = pytest.mark.backends("cpu", "sim", "gpu")
WITHOUT_PYTHON = pytest.mark.backends("cpu-baseline", "gpu")
GRAD_MODES = pytest.mark.parametrize(
    "grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode], ids=lambda m: m.__name__
)
MODES = "max", "mean"


class Model(nn.Module):
    """A fixed batch; a variable, weighted one; the drop-ins; quantized tables; sequences."""

    def __init__(self, device):
        super().__init__()
        self.fixed = make_bags(device, MODES)
        self.variable = make_bags(device, output_dtype=torch.bfloat16)
        self.bag = dense_emb.EmbeddingBag(11, 3, include_last_offset=True, device=device)
        self.rows = dense_emb.Embedding(
            11, 3, padding_idx=2, scale_grad_by_freq=True, device=device
        )
        nn.init.normal_(self.rows.weight)  # the padding row is returned as it is stored
        self.eight = dense_emb.quantize(self.fixed)
        self.four = dense_emb.quantize(self.variable, bits=4)
        self.sequences = make_sequences(device, padding_idx=None, width=4)
        self.four_sequences = dense_emb.quantize(self.sequences, bits=4)
        self.register_buffer("scales", torch.randn(1000, device=device))

    def variable_batch(self, indices, offsets):
        size = (offsets.size(0) - 1) // 3
        weights = self.scales.as_strided([indices.size(0)], [1])
        return dense_emb.Batch(indices, offsets, weights, [2 * size, 0, size])

    def forward(self, indices, offsets):
        variable = self.variable(*self.variable_batch(indices, offsets))
        return (
            self.fixed(indices, offsets),
            variable,
            self.bag(indices, offsets),
            self.rows(indices),
            self.eight(indices, offsets),
            self.four(*self.variable_batch(indices, offsets)),
            self.sequences(indices, offsets),
            self.four_sequences(indices, offsets),
        )

    def lookups(self, batch):
        def decoded(bags):
            return [decode(table, 4, bags.bits) for table in bags.parameters()]

        def of_each_id(tables):
            rows = rows_of(dict(zip("ab", tables, strict=True)), batch, padding_idx=None)
            ids = torch.arange(len(rows) + 1)
            return Lookup(ids[:-1], [rows], ids, output_dtype=torch.float32)

        fixed = lookup_of(self.fixed, batch, MODES, output_dtype=torch.float32)
        variable = self.variable_batch(*batch[:2])
        variable = lookup_of(self.variable, variable, output_dtype=torch.bfloat16)
        return (
            fixed,
            variable,
            Lookup(batch.indices, [self.bag.weight], batch.offsets, mode="mean"),
            Lookup(batch.indices, [self.rows.weight], torch.arange(len(batch.indices) + 1)),
            fixed.but(weights=decoded(self.eight)),
            variable.but(weights=decoded(self.four)),
            of_each_id(list(self.sequences.parameters())),
            of_each_id(decoded(self.four_sequences)),
        )


def export(model, device="cpu"):
    return torch.export.export(model, make_batch(device)[:2], dynamic_shapes=([ANY], [ANY]))


@pytest.fixture(scope="module")
def packaged(tmp_path_factory):
    """For a device: a model, and its package's path."""

    @functools.cache
    def package(device):
        model, path = Model(device), tmp_path_factory.mktemp("package") / "model.pt2"
        with torch.no_grad(), quick_compiles():
            torch._inductor.aoti_compile_and_package(export(model, device), package_path=str(path))
        return model, str(path)

    return package


@KERNELS
@GRAD_MODES
def test_a_package_takes_any_batch_size(backend, packaged, grad_mode):
    model, path = packaged(backend.device)
    loaded = torch._inductor.aoti_load_package(path)
    for size in 0, 1, 30:
        with grad_mode():
            batch = make_batch(backend.device, size)
            outputs = loaded(*batch[:2])
        copy = dense_emb.Batch(batch.indices.clone(), batch.offsets.clone(), None, None)
        for output, lookup in zip(outputs, model.lookups(copy), strict=True):
            assert_output_is_right(output, lookup)


MESSAGES = {
    "an id past the end": "id 11 at position 5",
    "a negative id": "id -1 at position 0",
    "an id that wraps in 32 bits": "id 4294967296 at position 3",
    "offsets that start late": "offsets[0] is 1",
    "offsets that fall": "offsets[2] is 2 after 3",
    "a negative offset": "offsets[1] is -1",
    "offsets that end early": "offsets[6] is 5",
    "offsets that end late": "offsets[6] is 7",
    "a bag too many": "offsets has 8 entries",
}


@KERNELS
def test_a_package_raises_bad_input(backend, packaged, capfd):
    loaded = torch._inductor.aoti_load_package(packaged(backend.device)[1])
    only_logs = torch.__version__ < "2.13"
    for fault, change in (BAD_IDS | BAD_OFFSETS).items():
        capfd.readouterr()
        try:
            outputs = loaded(*spoiled(change).to(backend.device)[:2])
        except RuntimeError as error:
            message = str(error)
        else:
            if only_logs and any(output is None for output in outputs):
                message = ""
            else:
                assert backend.name == "gpu", "only a GPU can find the fault after the last lookup"
                with pytest.raises(IndexError if fault in BAD_IDS else ValueError) as late:
                    dense_emb.check_errors()
                message = str(late.value)
        if only_logs:
            message += capfd.readouterr().err
        assert MESSAGES[fault] in message
        dense_emb.check_errors()


def operators_compiled(program):
    """Those of dense_emb that reach Inductor. Stops there, before the slow part."""
    targets = []

    def stop(graph):
        targets.extend(str(node.target) for node in graph.nodes)
        raise RuntimeError("far enough")

    with pytest.raises(RuntimeError, match="far enough"), quick_compiles():
        torch._inductor.aoti_compile_and_package(
            program, inductor_configs={"post_grad_custom_pre_pass": stop}
        )
    return {target for target in targets if target.startswith("dense_emb")}


@GRAD_MODES
def test_every_grad_mode_compiles_to_the_same_operator(grad_mode):
    with grad_mode():
        operators = operators_compiled(export(Model("cpu")))
    assert operators == {"dense_emb.aot_pool.default", "dense_emb.quantized_pool.default"}


def test_a_released_program_compiles_to_it_too():
    program = torch.export.load(ROOT / "tests/data/format-1/exported.pt2")
    assert operators_compiled(program) == {"dense_emb.aot_pool.default"}


def test_float64_is_refused_with_the_way_out():
    with pytest.raises(NotImplementedError, match=r"float64.*to_torch"), quick_compiles():
        torch._inductor.aoti_compile_and_package(export(make_bags("cpu", dtype=torch.float64)))


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """examples/serve.cpp, built by the command that the guide gives."""
    folder = tmp_path_factory.mktemp("serve")
    guide = (ROOT / "docs/serving.md").read_text()
    (command,) = re.findall(r"^c\+\+ (?:.*\\\n)*.*", guide, flags=re.MULTILINE)
    (folder / "examples").symlink_to(ROOT / "examples")
    folders = {"TORCH": Path(torch.__file__).parent, "DENSE_EMB": Path(dense_emb.__file__).parent}
    environment = os.environ | {name: str(path) for name, path in folders.items()}
    subprocess.run(command, shell=True, cwd=folder, env=environment, check=True)
    return folder / "serve"


def serve(program, model, batch, *more, **texts):
    lists = texts.values() or [",".join(map(str, tensor.tolist())) for tensor in batch[:2]]
    if batch.indices.is_cuda:
        more = libraries.library_path(libraries.gpu_in_use), *more
    command = [program, model, *lists, *more]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def printed_rows(process):
    assert process.returncode == 0, process.stderr
    return torch.tensor([[float(x) for x in line.split()] for line in process.stdout.splitlines()])


@WITHOUT_PYTHON
def test_a_cpp_program_runs_a_package(backend, packaged, program):
    (model, path), batch = packaged(backend.device), make_batch(backend.device, 5)
    assert_output_is_right(printed_rows(serve(program, path, batch)), model.lookups(batch)[0])
    failed = serve(program, path, spoiled(BAD_IDS["a negative id"]).to(backend.device))
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "id -1" in failed.stderr


@WITHOUT_PYTHON
def test_a_cpp_program_takes_raw_ids(backend, program, tmp_path):
    tables = {"t": dense_emb.Table(2, 4, "mean", dynamic=True)}
    bags = dense_emb.EmbeddingBags(tables, device=backend.device)
    for ids in ["ann", "zoë"], [-7, 2**62]:
        bags.admit(batch := bags.pack({"t": [ids, []]}).to(backend.device))
    exported = torch.export.export(
        dense_emb.quantize(bags), batch[:2], dynamic_shapes=([ANY], [ANY])
    )
    with quick_compiles():
        torch._inductor.aoti_compile_and_package(exported, package_path=str(tmp_path / "model.pt2"))
    process = serve(
        program,
        tmp_path / "model.pt2",
        batch,
        indices='"ann","zoë","new",-7,8',
        offsets="0,1,3,4,5",
    )
    rows = bags.t_weight.detach().cpu()  # in the order of the ids' values, call by call
    first = int(bags.pack({"t": ["ann", "zoë"]}).indices.argmax() == 0)
    expected = torch.stack([rows[first], rows[1 - first], rows[2], torch.zeros(4)])
    torch.testing.assert_close(printed_rows(process), expected, rtol=0, atol=0.02)


@WITHOUT_PYTHON
def test_a_cpp_program_runs_a_script(backend, program, tmp_path):
    model, batch = Model(backend.device), make_batch(backend.device, 5)
    torch.jit.script(model.bag).save(tmp_path / "model.pt")
    output = printed_rows(serve(program, tmp_path / "model.pt", batch))
    assert_output_is_right(output, model.lookups(batch)[2])


def test_a_cpp_program_is_told_why_a_gpu_library_does_not_load(program, tmp_path):
    failed = serve(program, "model.pt", make_batch("cpu"), tmp_path / "libdense_emb_cuda.so")
    assert failed.returncode == 1
    assert "cannot load" in failed.stderr


def test_the_cpp_program_loads_no_python(program):
    listing = subprocess.check_output(["ldd", "-r", program], text=True, stderr=subprocess.STDOUT)
    names = [line.split()[0] for line in listing.splitlines()]
    assert "libdense_emb.so" in names
    assert not [name for name in names if "python" in name or name == "undefined"]


def test_loading_the_python_module_by_its_path_registers_the_operators():
    script = f"import torch; torch.ops.load_library({_C.__file__!r}); torch.ops.dense_emb.pool"
    process = python("-c", script)
    assert process.returncode == 0, process.stderr
