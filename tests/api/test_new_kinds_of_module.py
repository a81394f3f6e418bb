"""A kind of module needs only its own handlers: the transforms know none by name."""

import pytest
import torch
from torch import nn

import dense_emb
from dense_emb._modules import registry
from dense_emb._tables.loading import CheckedLoading


class Theirs(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3, 4))


class Ours(Theirs, CheckedLoading):
    pass


class Small(Ours):
    pass


def quantize(module, quantizer):
    quantizer.replace(module, "weight")
    quantizer.finish(module, Small)


@pytest.mark.filterwarnings("ignore:quantize found no table")
def test_convert_quantize_and_to_torch_take_a_kind_that_registers_itself(monkeypatch):
    for handlers in registry.CONVERT, registry.QUANTIZE, registry.TO_TORCH:
        monkeypatch.setattr(handlers, "_by_name", {})
    registry.CONVERT.register(Theirs)(lambda _: registry.to_class(Ours))
    registry.QUANTIZE.register(Ours)(lambda _: quantize)
    registry.TO_TORCH.register(Ours)(lambda _: registry.to_class(Theirs))
    model = dense_emb.convert(nn.Sequential(Theirs()))
    assert type(model[0]) is Ours
    assert type(dense_emb.to_torch(model)[0]) is Theirs
    small = dense_emb.quantize(model)[0]
    assert (type(small), small.weight.dtype) == (Small, torch.uint8)
