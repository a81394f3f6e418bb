"""Tells a model's tables from its other parameters, since they want different optimizers."""

from torch import nn

from dense_emb._tables.loading import CheckedLoading
from dense_emb._transforms.copying import require_module


def split_parameters(model: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The tables of the dense_emb modules in `model`, and all its other parameters.

    Both lists are in the order of `model.parameters()`, and hold each parameter once. A table that
    is tied to a layer counts as a table. For torch's modules, call `convert(model)` first.
    """
    require_module(model)
    tables = set()
    for module in model.modules():
        if isinstance(module, CheckedLoading):
            own = dict(module.named_parameters(remove_duplicate=False))
            tables |= {own[key] for key in module._table_options() if key in own}
    tables = {table for table in tables if table.is_floating_point()}  # not quantized
    parameters = list(model.parameters())
    return [p for p in parameters if p in tables], [p for p in parameters if p not in tables]
