"""What the tests of `Changes` share."""

import copy
import functools

import torch

import dense_emb

COPIERS = {
    "float": copy.deepcopy,
    "8 bits": dense_emb.quantize,
    "4 bits": functools.partial(dense_emb.quantize, bits=4),
}


def bits_of(model):
    """Every parameter and buffer. Of a vocabulary only its ids and rows, which a copy shares."""
    found = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if name.endswith("_vocabulary"):
            rows = module.has_id().nonzero().squeeze(1)
            found[name] = len(module.ids), rows.tolist(), module.ids[rows].tolist()
            continue
        for key, tensor in *module.named_parameters(recurse=False), *module._buffers.items():
            if tensor is not None:
                flat = tensor.new_empty(tensor.numel()).copy_(tensor.detach().flatten())
                found[name, key] = tensor.dtype, tensor.shape, flat.view(torch.uint8).tolist()
    return found


class Copies:
    """Copies of each kind, which must equal fresh ones after each `publish`."""

    def __init__(self, model, copiers=COPIERS):
        self.model, self.copiers, self.changes = model, copiers, dense_emb.Changes(model)
        self.served = {kind: copier(model) for kind, copier in copiers.items()}
        self.version = self.changes.version

    def publish(self, use=None):
        """`use` gives a model's output."""
        taken = self.changes.take()
        for kind, served in self.served.items():
            assert dense_emb.apply_changes(served, taken, self.version) == self.changes.version
            fresh = self.copiers[kind](self.model)
            assert bits_of(served) == bits_of(fresh), kind
            assert use is None or use(served).equal(use(fresh)), kind
        self.version = self.changes.version
        assert self.version == dense_emb.Changes(self.model).version
        return taken
