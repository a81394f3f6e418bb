"""What the operators share: the choice of an overload, and their kernels in torch's dispatcher."""

from collections.abc import Callable
from typing import Any

import torch

from dense_emb._core import torch_private
from dense_emb._core.dtypes import KERNEL_DTYPES
from dense_emb._core.layout import Layout
from dense_emb._core.options import LookupOptions
from dense_emb._ops import fast_path
from dense_emb._ops.inputs import Inputs, explicit_inputs
from dense_emb._runtime import libraries

Kernel = Callable[..., Any]


class Operator:
    """Every method takes `(options, inputs, *own)`, where `own` are this operator's arguments.

    A subclass defines these, and may leave out the last two:
        to_schema, from_schema: to and from what follows the layout in its released schema.
        fake: gives the shapes of its results, for tracing.
        portable: plain torch, for float64 and for devices without kernels.
        fast: calls its `planned` overload.
        traced: calls its released overload, which tracers, modes and tensor subclasses see.
    """

    to_schema: Kernel
    from_schema: Kernel
    fake: Kernel
    portable: Kernel

    def __init__(self, name: str, planned: str = "planned") -> None:
        self.overload = getattr(torch.ops.dense_emb, name).default
        self.planned = fast_path.planned_overload(name, planned) if planned else self.overload
        # float64 has an overload of its own, which is portable on every device.
        twin = getattr(torch.ops.dense_emb, f"portable_{name}", None)
        self.float64_overload = self.overload if twin is None else twin.default
        self.overloads = list(dict.fromkeys([self.overload, self.float64_overload]))
        lacks_kernels = libraries.gpu_backend_of_torch() and not libraries.gpu_in_use
        for overload in self.overloads:
            self.register(overload, self.portable)
            if lacks_kernels or overload is not self.overload:
                torch_private.mark_waits_for_device(overload)

    def register(self, overload: Any, fallback: Kernel) -> None:
        fast_path.library.impl(overload, self.as_kernel(fallback), "CompositeExplicitAutograd")
        torch.library.register_fake(overload, self.as_kernel(self.fake))

    def register_autograd(self, function: Kernel) -> None:
        for overload in self.overloads:
            fast_path.library.impl(overload, self.as_kernel(function), "Autograd")

    def as_kernel(self, method: Kernel) -> Kernel:
        """The dispatcher passes every argument by position, and the layout field by field."""

        def kernel(indices: Any, offsets: Any, *rest: Any) -> Any:
            options, sample_weights, *own = self.from_schema(*self.take_layout(rest))
            return method(options, Inputs(indices, offsets, sample_weights), *own)

        return kernel

    def take_layout(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return Layout(*arguments[: len(Layout._fields)]), *arguments[len(Layout._fields) :]

    def __call__(self, options: LookupOptions, inputs: Inputs, *own: Any) -> Any:
        has_kernels = options.output_dtype in KERNEL_DTYPES
        if has_kernels and fast_path.can_use_fast_path(options.table_dtype, (*inputs, *own)):
            return self.fast(options, inputs, *own)
        if torch.compiler.is_dynamo_compiling():  # compiled autograd, which cannot trace the guard
            return self.traced(options, inputs, *own)
        with torch_private.below_autograd():
            return self.traced(options, inputs, *own)

    def fast(self, options: LookupOptions, inputs: Inputs, *own: Any) -> Any:
        return self.planned(options.plan, *inputs, *own)

    def traced(self, options: LookupOptions, inputs: Inputs, *own: Any) -> Any:
        is_float64 = options.table_dtype == torch.float64
        overload = self.float64_overload if is_float64 else self.overload
        return overload(*self.schema_arguments(options, inputs, *own))

    def schema_arguments(self, options: LookupOptions, inputs: Inputs, *own: Any) -> Any:
        indices, offsets, sample_weights = explicit_inputs(inputs, options.include_last_offset)
        rest = self.to_schema(options, Inputs(indices, offsets, sample_weights), *own)
        return indices, offsets, *options.layout, *rest
