"""Optimizers that touch only the rows that a batch used. See docs/training.md."""

from dense_emb.optim._combined import Combined
from dense_emb.optim._optimizers import SGD, Adagrad, RowwiseAdagrad, SparseAdam

__all__ = ["SGD", "Adagrad", "Combined", "RowwiseAdagrad", "SparseAdam"]
