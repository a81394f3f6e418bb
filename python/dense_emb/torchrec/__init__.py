"""Drop-ins for TorchRec's `EmbeddingBagCollection` and its sharder."""

try:
    import torchrec  # noqa: F401
except (ImportError, OSError) as error:
    raise ImportError(
        f"dense_emb.torchrec needs TorchRec and the FBGEMM build that goes with it ({error}). "
        "Install them with: pip install 'dense_emb[torchrec]'"
    ) from error

from dense_emb.torchrec import _quantized, _sequences  # noqa: F401 - they register handlers
from dense_emb.torchrec._checkpoint import load_optimizer_state, optimizer_state_dict
from dense_emb.torchrec._clipping import clip_grad_norm_
from dense_emb.torchrec._collection import EmbeddingBagCollection
from dense_emb.torchrec._sharder import EmbeddingBagCollectionSharder

__all__ = [
    "EmbeddingBagCollection",
    "EmbeddingBagCollectionSharder",
    "clip_grad_norm_",
    "load_optimizer_state",
    "optimizer_state_dict",
]
