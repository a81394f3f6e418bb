"""One of everything that a user can store, and the code that wrote tests/data/format-2.

Those files are from commit 56567af, and must never be written again. A later format gets a folder
of its own.
"""

import io
import os
import zipfile
from pathlib import Path

import ranks
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

import dense_emb
from dense_emb import Table, compat, optim

FOLDER = Path(__file__).parents[1] / "data" / "format-2"
IDS, OFFSETS = torch.tensor([0, 1, 1, 2, 4, 6, 3, 5]), torch.tensor([0, 2, 4, 5, 8])
RAW_IDS = {"x": [["ann", "bo"], []], "y": [[2**40, -1], [7]]}


def make_bags(**options):
    tables = {"a": Table(7, 4, "mean", padding_idx=-1), "b": Table(9, 3, "max", init_std=0.5)}
    return dense_emb.EmbeddingBags(tables, {"x": "a", "y": "b"}, **options)


def make_hashed():
    table = Table(11, 4, padding_idx=2, hashed=True)
    return dense_emb.EmbeddingBags({"t": table}, {"x": "t", "y": "t"})


def make_grown():
    bags = make_bags()
    bags.resize("a", 10)
    return bags


def make_fbgemm():
    return compat.DenseTableBatchedEmbeddingBagsCodegen([(7, 4), (9, 3)], use_cpu=True)


def make_collection(**options):
    import torchrec

    from dense_emb.torchrec import EmbeddingBagCollection

    configs = [
        torchrec.EmbeddingBagConfig(7, 4, "a", feature_names=["x"]),
        torchrec.EmbeddingBagConfig(9, 4, "b", feature_names=["y"]),
    ]
    return EmbeddingBagCollection(configs, **options)


def call_flat(module):
    return module(IDS, OFFSETS)


def call_hashed(bags):
    return bags(*bags.pack(RAW_IDS))


def call_one_table(module):
    return module(IDS.view(2, 4))


def call_collection(collection):
    import torchrec

    return collection(torchrec.KeyedJaggedTensor(["x", "y"], IDS, offsets=OFFSETS)).values()


# How to make each module, and how to call it.
QUANTIZABLE = {
    "bags": (make_bags, call_flat),
    "hashed": (make_hashed, call_hashed),
    "bag": (lambda: dense_emb.EmbeddingBag(7, 3, padding_idx=1), call_one_table),
    "embedding": (lambda: dense_emb.Embedding(7, 3, padding_idx=1), call_one_table),
    "torchrec": (make_collection, call_collection),
}
MODULES = QUANTIZABLE | {
    "grown": (make_grown, call_flat),
    "selection": (lambda: make_bags().select(["y", "x"]), call_flat),
    "bfloat16": (lambda: make_bags(dtype=torch.bfloat16, output_dtype=torch.float32), call_flat),
    "float64": (lambda: make_bags(dtype=torch.float64), call_flat),
    "by-frequency": (lambda: dense_emb.Embedding(7, 3, scale_grad_by_freq=True), call_one_table),
    "fbgemm": (make_fbgemm, call_flat),
    "to-torch": (lambda: dense_emb.to_torch(make_bags()), call_flat),
}
MODULES |= {
    f"{name}-{bits}-bits": (lambda make=make, bits=bits: dense_emb.quantize(make(), bits), call)
    for name, (make, call) in QUANTIZABLE.items()
    for bits in (8, 4)
}
EXPORTED = ["bags", "float64", "embedding", "by-frequency", "fbgemm", "bags-8-bits", "bag-4-bits"]
SCRIPTED = ["bag", "embedding", "by-frequency", "fbgemm", "to-torch"]
FX_TRACED = ["bag", "embedding", "bag-8-bits", "embedding-4-bits", "torchrec", "torchrec-8-bits"]

OPTIMIZERS = {
    f"{kind.__name__}-{module}": (kind, module)
    for kind in (optim.SGD, optim.Adagrad, optim.RowwiseAdagrad, optim.SparseAdam)
    for module in ("bags", "bfloat16", "fbgemm")
}


def output_and_gradients(name, module):
    output = MODULES[name][1](module)
    trained = [table for table in module.parameters() if table.requires_grad]
    gradients = torch.autograd.grad(output.square().sum(), trained) if trained else []
    return [output.detach(), *[gradient.clone() for gradient in gradients]]


def take_step(module, optimizer, call=call_flat):
    call(module).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def copy_of_tables(module):
    return [table.detach().clone() for table in module.parameters()]


def write_module(name):
    torch.manual_seed(0)
    module = MODULES[name][0]()
    torch.save(module, f"{name}.pickle.pt")
    torch.save(module.state_dict(), f"{name}.state.pt")
    if name in EXPORTED:
        inputs = (IDS, OFFSETS) if MODULES[name][1] is call_flat else (IDS.view(2, 4),)
        program = torch.export.export(module, inputs)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds local paths
        torch.export.save(program, f"{name}.exported.pt2")
    if name in SCRIPTED:
        save_script_without_source_paths(module, f"{name}.scripted.pt")
    if name in FX_TRACED:
        torch.save(torch.fx.symbolic_trace(module), f"{name}.fx.pt")
    return output_and_gradients(name, module)


def save_script_without_source_paths(module, path):
    saved = io.BytesIO()
    torch.jit.save(torch.jit.script(module), saved)
    with zipfile.ZipFile(saved) as whole, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as bare:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):
                bare.writestr(name, whole.read(name))


def write_optimizer(name):
    torch.manual_seed(0)
    kind, module_name = OPTIMIZERS[name]
    module = MODULES[module_name][0]()
    optimizer = kind(module.parameters(), lr=0.01, weight_decay=0.1, seed=5)
    for _ in range(2):
        take_step(module, optimizer)
    torch.save([module, optimizer], f"{name}.pickle.pt")
    torch.save([module.state_dict(), optimizer.state_dict()], f"{name}.state.pt")
    take_step(module, optimizer)
    return copy_of_tables(module)


def make_sharded_bags(size):
    from dense_emb.distributed import EmbeddingBagsParallel

    style = EmbeddingBagsParallel({"a": "rows"})
    bags = parallelize_module(make_bags(), init_device_mesh("cpu", (size,)), style)
    return bags, optim.RowwiseAdagrad(bags.parameters(), lr=0.1)


def write_sharded_bags():
    os.chdir(FOLDER)  # a checkpoint keeps its path
    bags, optimizer = make_sharded_bags(2)
    take_step(bags, optimizer)
    model, state = get_state_dict(bags, optimizer)
    dcp.save({"model": model, "optimizer": state}, checkpoint_id="sharded-bags")
    torch.save(bags, f"sharded-bags.rank-{torch.distributed.get_rank()}.pickle.pt")
    output = call_flat(bags).detach()
    take_step(bags, optimizer)
    return [output, *[table.full_tensor().detach() for table in bags.parameters()]]


def make_sharded_collection(in_backward):
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan

    from dense_emb.torchrec import EmbeddingBagCollectionSharder

    fused = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1}
    sharder = EmbeddingBagCollectionSharder(fused_params=fused if in_backward else None)
    collection = make_collection()
    tables = {"a": sharding_plan.row_wise(), "b": sharding_plan.table_wise(rank=0)}
    plan = sharding_plan.construct_module_sharding_plan(
        collection, tables, sharder, device_type="cpu"
    )
    model = DistributedModelParallel(collection, plan=ShardingPlan({"": plan}), sharders=[sharder])
    if in_backward:
        return model, model.fused_optimizer
    return model, optim.RowwiseAdagrad(model.parameters(), lr=0.1)


def write_sharded_collection(name):
    from dense_emb.torchrec import optimizer_state_dict

    os.chdir(FOLDER)
    in_backward = name == "torchrec-in-backward"
    model, optimizer = make_sharded_collection(in_backward)
    take_step(model, optimizer, call_collection)
    state = optimizer.state_dict() if in_backward else optimizer_state_dict(model, optimizer)
    dcp.save({"model": model.state_dict(), "optimizer": state}, checkpoint_id=name)
    take_step(model, optimizer, call_collection)
    return [call_collection(model).detach()]


def write_all():
    os.chdir(FOLDER)
    expected = {name: write_module(name) for name in MODULES}
    expected |= {name: write_optimizer(name) for name in OPTIMIZERS}
    expected["sharded-bags"] = ranks.run(2, write_sharded_bags)[0]
    for name in "torchrec-sharded", "torchrec-in-backward":
        expected[name] = ranks.run(2, write_sharded_collection, name)[0]
    pack = make_hashed().pack
    batch = pack(RAW_IDS, {"y": [[0.5, 2.0], [3.0]]}, variable_batch=True)
    torch.save([pack, batch, Table(5, 2, "mean", -1, hashed=True, init_std=0.5)], "pack.pt")
    enums = [compat.PoolingMode.MEAN, compat.SparseType.BF16]
    functions = [dense_emb.embedding_bags, dense_emb.embedding_bag, dense_emb.embedding]
    torch.save([*enums, *functions, dense_emb.convert, dense_emb.quantize], "names.pt")
    torch.save(expected, "expected.pt")
