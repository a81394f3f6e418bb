"""From TorchRec's two ways to ask for an optimizer in the backward, to one of `dense_emb.optim`.

TorchRec passes the options on to FBGEMM, so they have FBGEMM's defaults and meaning here too.
"""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torchrec.optim
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch import Tensor

from dense_emb import optim
from dense_emb._core.rules import needs_whole_rows
from dense_emb.optim._base import RowOptimizer

_KINDS: dict[Any, type[RowOptimizer]] = {
    torch.optim.SGD: optim.SGD,
    torchrec.optim.SGD: optim.SGD,
    EmbOptimType.EXACT_SGD: optim.SGD,
    torch.optim.Adagrad: optim.Adagrad,
    torchrec.optim.Adagrad: optim.Adagrad,
    EmbOptimType.EXACT_ADAGRAD: optim.Adagrad,
    torchrec.optim.RowWiseAdagrad: optim.RowwiseAdagrad,
    EmbOptimType.EXACT_ROWWISE_ADAGRAD: optim.RowwiseAdagrad,
    torch.optim.Adam: optim.SparseAdam,
    torchrec.optim.Adam: optim.SparseAdam,
    EmbOptimType.ADAM: optim.SparseAdam,
}


class Recipe(NamedTuple):
    kind: type[RowOptimizer]
    options: dict[str, Any]
    eps_as_in_adam: bool = False

    def needs_whole_rows(self) -> str | None:
        return needs_whole_rows(self.kind._rule, self.options.get("weight_decay", 0))


def recipe_for(name: str, weight: Tensor, fused_params: Mapping[str, Any] | None) -> Recipe | None:
    """None if the table has no optimizer in the backward. Its own options beat `fused_params`."""
    classes = getattr(weight, "_optimizer_classes", [])
    if not classes and not fused_params:
        return None
    if len(classes) > 1:
        raise ValueError(f"table {name!r} has {len(classes)} optimizers in its backward, not one")
    own = dict(weight._optimizer_kwargs[0]) if classes else {}  # type: ignore[attr-defined]
    if classes and classes[0] in _KINDS.values():
        return Recipe(classes[0], own)
    if classes:
        own.setdefault("optimizer", classes[0])
    return _from_fbgemm(name, _with_lr(fused_params or {}) | _with_lr(own))


def _with_lr(options: Mapping[str, Any]) -> dict[str, Any]:
    return {"lr" if key == "learning_rate" else key: value for key, value in options.items()}


def _from_fbgemm(name: str, given: dict[str, Any]) -> Recipe:
    asked = given.pop("optimizer", EmbOptimType.EXACT_SGD)
    kind = _KINDS.get(asked)
    if kind is None:
        raise ValueError(
            f"table {name!r} has {getattr(asked, '__name__', asked)} in its backward, but "
            "dense_emb has only SGD, Adagrad, RowWiseAdagrad and Adam"
        )
    options: dict[str, Any] = {"lr": given.pop("lr", 0.01)}
    eps, betas = given.pop("eps", 1e-8), (given.pop("beta1", 0.9), given.pop("beta2", 0.999))
    if kind is not optim.SGD:
        options["eps"] = eps
    if kind is optim.SparseAdam:
        options["betas"] = betas

    mode = given.pop("weight_decay_mode", WeightDecayMode.NONE)
    if decay := given.pop("weight_decay", 0):
        has_mode = kind is optim.RowwiseAdagrad
        if kind is not optim.SparseAdam and not (
            has_mode and mode in (WeightDecayMode.L2, WeightDecayMode.DECOUPLE)
        ):
            raise ValueError(
                f"table {name!r} has weight_decay={decay}, which TorchRec's sharder applies only "
                "with Adam, or with RowWiseAdagrad and a weight_decay_mode, of which dense_emb has "
                f"L2 and DECOUPLE. Leave it out, or apply dense_emb.optim.{kind.__name__} instead"
            )
        options["weight_decay"] = decay
        options["decoupled_weight_decay"] = not has_mode or mode == WeightDecayMode.DECOUPLE

    known = inspect.signature(kind).parameters.keys() - {"params"}
    for key, value in given.items():
        if key in known:
            options[key] = value
        elif key not in kind._torch_options or value != kind._torch_options[key]:
            raise ValueError(
                f"the optimizer in the backward of table {name!r} has {key}={value!r}, but "
                f"dense_emb.optim.{kind.__name__} has no such option"
            )
    return Recipe(kind, options, eps_as_in_adam=kind is optim.SparseAdam)
