"""Pooled embedding lookups over many tables at once."""

from dense_emb._runtime import prerequisites as _prerequisites  # noqa: F401 - before _C loads

# isort: split
from dense_emb import compat as compat
from dense_emb import optim
from dense_emb._core import stored_names as _stored_names
from dense_emb._data.packing import Batch
from dense_emb._modules import registry as _registry
from dense_emb._modules import torch_bags as _torch_bags  # noqa: F401 - registers its handler
from dense_emb._modules.embedding import Embedding, embedding
from dense_emb._modules.embedding_bag import EmbeddingBag, embedding_bag
from dense_emb._modules.embedding_bags import EmbeddingBags
from dense_emb._modules.embedding_sequences import EmbeddingSequences
from dense_emb._modules.functional import embedding_bags
from dense_emb._runtime import simulator as _simulator  # noqa: F401 - reads DENSE_EMB_SIMULATE
from dense_emb._runtime.errors import check_errors
from dense_emb._runtime.memory import empty_cache
from dense_emb._tables.table import Table
from dense_emb._transforms import rewrites as _rewrites  # noqa: F401 - for ONNX and AOTInductor
from dense_emb._transforms.changes.apply import apply_changes
from dense_emb._transforms.changes.publish import Changes
from dense_emb._transforms.convert import convert
from dense_emb._transforms.quantize import quantize
from dense_emb._transforms.split_parameters import split_parameters
from dense_emb._transforms.table_files import TableFiles
from dense_emb._transforms.to_torch import to_torch

_stored_names.install()
for _name in "EmbeddingBagCollection", "EmbeddingCollection":
    _registry.PLUGINS[f"torchrec.modules.embedding_modules.{_name}"] = "dense_emb.torchrec"

__version__ = "0.2.0"

__all__ = [
    "Batch",
    "Changes",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBags",
    "EmbeddingSequences",
    "Table",
    "TableFiles",
    "apply_changes",
    "check_errors",
    "convert",
    "embedding",
    "embedding_bag",
    "embedding_bags",
    "empty_cache",
    "optim",
    "quantize",
    "split_parameters",
    "to_torch",
]
