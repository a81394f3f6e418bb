"""The names in stored pickles whose classes and functions have since moved.

Importing one of these modules gives a stand-in, so no file stays behind for a pickle's sake.
"""

import pkgutil
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

# A stored module and name, and the module that has it now. All are within dense_emb.
MOVED = {
    "_convert.convert": "_transforms.convert",
    "_embedding.Embedding": "_modules.embedding",
    "_embedding.embedding": "_modules.embedding",
    "_embedding_bag.EmbeddingBag": "_modules.embedding_bag",
    "_embedding_bag.embedding_bag": "_modules.embedding_bag",
    "_functional.embedding_bags": "_modules.functional",
    "_module.EmbeddingBags": "_modules.embedding_bags",
    "_module.Table": "_tables.table",
    "_packing.Batch": "_data.packing",
    "_packing.Packer": "_data.packing",
    "_quantized.modules.QuantizedEmbedding": "_modules.quantized",
    "_quantized.modules.QuantizedEmbeddingBag": "_modules.quantized",
    "_quantized.modules.QuantizedEmbeddingBags": "_modules.quantized",
    "_quantized.modules._embedding": "_modules.quantized",
    "_quantized.modules._embedding_bag": "_modules.quantized",
    "_quantized.quantize.quantize": "_transforms.quantize",
    "_serving.to_torch.to_torch": "_transforms.to_torch",
    "_serving.torch_bags.TorchEmbeddingBags": "_modules.torch_bags",
}


def _find(stored: str) -> Any:
    return pkgutil.resolve_name(f"dense_emb.{MOVED[stored]}:{stored.rpartition('.')[2]}")


def _stored_in(module: str) -> list[str]:
    return [stored for stored in MOVED if f"dense_emb.{stored}".startswith(f"{module}.")]


class _StandIns(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if _stored_in(name) else None

    def exec_module(self, module: ModuleType) -> None:
        for stored in _stored_in(module.__name__):
            home, _, name = f"dense_emb.{stored}".rpartition(".")
            if home == module.__name__:
                setattr(module, name, _find(stored))


def install() -> None:
    sys.meta_path.append(_StandIns())
    # A user's `safe_globals` knows a class by today's name alone. These three hold only data.
    plain = "_module.Table", "_packing.Batch", "_packing.Packer"
    torch.serialization.add_safe_globals([(_find(name), f"dense_emb.{name}") for name in plain])
