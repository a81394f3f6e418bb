"""Warnings for tools that know torch's modules by their exact class, and so miss the drop-ins.

Such a tool offers no hook, but gives itself away by what it does to each module.
"""

import warnings

from torch import nn
from torch.fx import Proxy

_QUANTIZER = (
    "torch.ao.quantization leaves dense_emb's {} in floating point. To quantize it, call "
    "dense_emb.quantize(model), or give torch's quantizer dense_emb.to_torch(model)"
)
_OPACUS = (
    "Opacus has no rule for dense_emb's {}, and its fallback fails on a call with offsets. Give it "
    "dense_emb.to_torch(model, share=True), which holds the model's parameters"
)


def notice_attribute(module: nn.Module, name: str) -> None:
    """torch's eager quantizers give every module a `qconfig`, if only None."""
    if name == "qconfig":
        warnings.warn(_QUANTIZER.format(type(module).__name__), stacklevel=3)
    elif name == "ft_compute_sample_grad" and isinstance(module, nn.EmbeddingBag):
        warnings.warn(_OPACUS.format(type(module).__name__), stacklevel=3)


def notice_tracer(module: nn.Module, input: Proxy) -> None:
    if type(input.tracer).__module__.startswith("torch.ao."):
        warnings.warn(_QUANTIZER.format(type(module).__name__), stacklevel=2)
