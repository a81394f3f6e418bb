"""Training on several ranks. See docs/distributed.md."""

from dense_emb.distributed._checkpoint_sizes import resize_for_checkpoint
from dense_emb.distributed._distribute import distribute_tables
from dense_emb.distributed._style import EmbeddingBagsParallel

__all__ = ["EmbeddingBagsParallel", "distribute_tables", "resize_for_checkpoint"]
