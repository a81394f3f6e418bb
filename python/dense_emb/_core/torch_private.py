"""Every private name of torch that dense_emb uses. Any release of torch may rename one.

Importing this file never fails. If a name that the fast path needs is gone, `missing` lists it, and
the fast path is off. The few other names are looked up when they are used.
"""

import pkgutil
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

missing: list[str] = []
_optimizers: Any = sys.modules["torch.optim.optimizer"]


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        missing.append(name)
        return None


_functorch_is_active = _find("torch._C:_are_functorch_transforms_active")
_jit_is_tracing = _find("torch._C:_is_tracing")
_dispatch_mode_count = _find("torch._C:_len_torch_dispatch_stack")
_function_modes_are_enabled = _find("torch._C:_is_torch_function_mode_enabled")
_function_mode_count = _find("torch._C:_len_torch_function_stack")
_function_mode_at = _find("torch._C:_get_function_stack_at")
_DefaultDeviceMode = _find("torch.utils._device:DeviceContext")
_find("torch.autograd.forward_ad:_current_level")

# For a tensor that has outlived a `torch.func` transform. `Function.apply` does this to each input.
unwrap_if_dead: Callable[[Tensor], Tensor] = _find("torch._C:_functorch.unwrap_if_dead")

# For a tensor subclass that has no memory and sees only operators. Without them, nothing is lazy.
make_wrapper: Any = getattr(Tensor, "_make_wrapper_subclass", None)
no_torch_function: Any = getattr(torch._C, "_disabled_torch_function_impl", None)
# Without this, `to_dlpack` of such a tensor would hand out a null pointer.
refuse_data_ptr: Any = getattr(torch._C, "_set_throw_on_mutable_data_ptr", None)
has_wrappers = None not in (make_wrapper, no_torch_function, refuse_data_ptr)

# For `owners_of` and `tensors_sharing_memory`. Without them, output gradients are copied.
_storage_use_count: Any = getattr(torch._C, "_storage_Use_Count", None)
can_count_owners = _storage_use_count is not None and hasattr(Tensor, "_use_count")

_unsafe_view: Any = getattr(getattr(torch.ops.aten, "_unsafe_view", None), "default", Tensor.view)


def is_traced() -> bool:
    """Whether a compiler, tracer, transform or mode may be watching operator calls."""
    return (
        is_dynamo_compiling()
        or is_transformed()
        or _dispatch_mode_count() > 0
        or _jit_is_tracing()
        or (_function_modes_are_enabled() and not _only_sets_default_device())
    )


def is_recorded() -> bool:
    """`is_traced`, less the modes that only look on, such as a FLOP counter."""
    if is_dynamo_compiling() or is_transformed() or _jit_is_tracing():
        return True
    if _dispatch_mode_count() == 0:
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD may be active."""
    return bool(missing) or _functorch_is_active() or forward_ad._current_level >= 0


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which in torch 2.11 is also true under `torch.compile`."""
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return torch.compiler._is_exporting_flag
    return torch.compiler.is_exporting()


def _only_sets_default_device() -> bool:
    return _function_mode_count() == 1 and type(_function_mode_at(0)) is _DefaultDeviceMode


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which costs as much as a small lookup.

    Not under `is_transformed`. The caller applies `unwrap_if_dead` to the inputs.
    """
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def bare_operator(overload: Any) -> Callable[..., Any]:
    """`overload` without its Python wrapper."""
    return getattr(overload, "_op", overload)


def parameter_of(module: Any, name: str) -> Tensor:
    """`getattr(module, name)`, which for a parameter first fails and so costs a microsecond."""
    found = module._parameters.get(name)
    return getattr(module, name) if found is None else found  # a parametrized one is not there


def parameters_of(module: Any, names: Sequence[str]) -> list[Tensor]:
    held = module._parameters
    return [held[name] if name in held else getattr(module, name) for name in names]


def children_of(module: Any, names: Sequence[str]) -> list[Any]:
    """Quicker than `getattr`."""
    return [module._modules[name] for name in names]


def buffers_of_children(module: Any, names: Sequence[str], buffer: str) -> list[Tensor]:
    return [module._modules[name]._buffers[buffer] for name in names]


def uncoalesced_parts(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """A COO tensor's indices and values. The public ones demand a `coalesce`, which waits."""
    return sparse._indices(), sparse._values()


def registered_tensor(module: Any, name: str) -> Tensor | None:
    """The parameter or buffer of this name. Unlike `getattr`, it computes no parametrization."""
    return module._parameters.get(name, module._buffers.get(name))


def tensor_dicts(module: Any) -> list[dict[str, Tensor | None]]:
    """The dicts in which a module keeps its own parameters and buffers."""
    return [module._parameters, module._buffers]


def submodules_of(module: Any) -> list[tuple[str, Any]]:
    """Unlike `named_children`, it lists a module under each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


WRAPPED_NAMES = "_orig_mod", "_checkpoint_wrapped_module"  # by `torch.compile`, and checkpointing


def name_of_wrapped(module: Any) -> str | None:
    """For a wrapper that only changes how a module runs, the attribute that holds the module."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return "module"
    return next((name for name in WRAPPED_NAMES if name in module._modules), None)


def has_forward_hooks(module: Any) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether it is of a subclass that decides for itself what its operators do."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def replace_tensor(module: Any, name: str, tensor: Tensor) -> None:
    """Replaces a parameter or buffer, past the module's `__setattr__`."""
    (module._parameters if name in module._parameters else module._buffers)[name] = tensor


def saved_metadata(state_dict: Any, prefix: str) -> dict[str, Any]:
    """What the module will get as `local_metadata` when it loads. A plain dict has none."""
    return getattr(state_dict, "_metadata", {}).get(prefix[:-1], {})


def has_hooks(leaf: Tensor) -> bool:
    """Whether a backward calls hooks that were registered on this tensor."""
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def intercept_ddp_forward(ddp: Any, parameter: Tensor, function: Callable[..., Any]) -> None:
    """If `ddp` replicates `parameter`, `function` replaces the first step of its forward."""
    if any(held is parameter for held in vars(ddp).get("_module_parameters", [])):
        ddp._pre_forward = function


def view_as_new_tensor(result: Tensor, shape: list[int]) -> Tensor:
    """A view that autograd takes for a new tensor. Nothing else may use `result`.

    After a change in place, a true view has a slower backward and loses its hooks, FSDP's too.
    """
    return _unsafe_view(result, shape)


def aten(name: str) -> Any:
    """The operator "add.Tensor", or for "neg" the default overload. None if this torch lacks it."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


UNSCALE = aten("_amp_foreach_non_finite_check_and_unscale_")  # of `GradScaler`


def scripted_version_of(tensor: Tensor) -> int:
    """Grows with each change in place. An inference tensor has none, and gives 0."""
    return 0 if tensor.is_inference() else torch.ops.aten._version(tensor)


def only_reads(operator: Any, place: int | str | None = None) -> bool:
    """Whether it neither writes nor returns a view of this argument; by default, of any."""
    return all(
        argument.alias_info is None
        for position, argument in enumerate(operator._schema.arguments)
        if place in (None, position, argument.name)
    )


def arguments_of(operator: Any) -> str:
    """As its schema spells them."""
    return str(operator._schema).partition("(")[2].partition(") ->")[0]


def mark_waits_for_device(operator: Any) -> None:
    """Keeps it out of the compiler's CUDA graphs. The stable ABI of 2.11 defines no tags."""
    operator.tags.append(torch.Tag.cudagraph_unsafe)


def compiler_may_use_cuda_graphs() -> bool:
    return "torch._inductor.cudagraph_trees" in sys.modules


def before_data_assignment(library: Any, hook: Callable[[Tensor, Tensor], None]) -> None:
    """Calls `hook(target, source)` in `target.data = source`, if either is a Python subclass.

    The assignment asks one operator, which autograd answers before `__torch_dispatch__` could.
    """
    if asked := aten("_has_compatible_shallow_copy_type"):

        def kernel(target: Tensor, source: Tensor) -> bool:
            hook(target, source)
            return asked.decompose(target, source)

        library.impl(asked, kernel, "PythonTLSSnapshot")


def intercept_sharing(storage: Any, function: Callable[..., Any]) -> None:
    """`function` replaces both ways in which torch moves this storage to shared memory."""
    storage._share_fd_cpu_ = storage._share_filename_cpu_ = function


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor of which this is a view."""
    return tensor._base


def owners_of(tensor: Tensor) -> int:
    """How many places in C++ hold this very tensor."""
    return tensor._use_count()  # type: ignore[attr-defined]


def tensors_sharing_memory(tensor: Tensor) -> int:
    """Itself included."""
    storage = tensor.untyped_storage()
    return _storage_use_count(storage._cdata) - 1  # `storage` counts too


def after_backward(function: Callable[[], None]) -> None:
    """Calls `function` when the backward pass that is running has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def outputs_of_running_backward() -> list[Any]:
    """What `backward` was called on. Only its frame knows, which on a GPU is another thread's."""
    return [
        output
        for top in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(top)
        if frame.f_code.co_name == "_engine_run_backward"
        for output in frame.f_locals.get("t_outputs", ())
    ]


def allow_in_foreach(kind: type) -> None:
    """Without this, torch's clipping hands over tensors of this type one by one."""
    with suppress(ImportError, AttributeError):
        pkgutil.resolve_name("torch.utils._foreach_utils:_foreach_supported_types").append(kind)


def is_step_watched(optimizer: Any) -> bool:
    """Whether a hook or a profiler needs the wrapper that torch puts around `step`."""
    try:
        own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        shared = _optimizers._global_optimizer_pre_hooks or _optimizers._global_optimizer_post_hooks
        return bool(own or shared) or torch._C._autograd._profiler_enabled()
    except AttributeError:
        return True


def optimizer_hooks(optimizer: Any, kind: str) -> list[Callable[..., Any]]:
    """Those that `register_<kind>_hook` was given."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())


def checkpoints_state_maker() -> Callable[[Any], None] | None:
    """The function with which a distributed checkpoint makes an optimizer's state, if that is what
    called the caller."""
    maker = getattr(
        sys.modules.get("torch.distributed.checkpoint.state_dict"), "_init_optim_state", None
    )
    return maker if maker and sys._getframe(2).f_code is maker.__code__ else None


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, which would import the compiler, and that takes seconds."""
    return getattr(torch, "_disable_dynamo", torch.compiler.disable)(function)


def run_while_compiling(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True
    return function


def below_autograd() -> AbstractContextManager[Any]:
    """Inside it, a call of an operator skips that operator's autograd kernel."""
    return torch._C._AutoDispatchBelowAutograd()


def intercept_functionalization(operator: Any, rule: Callable[..., Any]) -> None:
    """Calls `rule` in place of `operator` whenever a tracer is removing mutations."""
    with suppress(ImportError, AttributeError):  # only export to other runtimes needs it
        mode = pkgutil.resolve_name("torch._subclasses.functional_tensor:FunctionalTensorMode")
        torch.library.register_torch_dispatch(operator, mode, rule)


def is_aot_inductor_compiling() -> bool:
    inductor = sys.modules.get("torch._inductor.virtualized")  # importing it takes seconds
    return inductor is not None and getattr(inductor.V, "aot_compilation", False) is True


def local_shape_and_offset(dtensor: Any) -> tuple[Sequence[int], Sequence[int]]:
    """The shape of this rank's shard, and where it starts in the whole tensor."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(
        dtensor.shape, dtensor.device_mesh, dtensor.placements
    )


def is_in_fsdp_flat_parameter(parameter: Tensor) -> bool:
    """Whether it is a flat parameter of `FullyShardedDataParallel`, or a part of one."""
    return getattr(parameter, "_fsdp_flattened", False)


LISTS_SHARDED_TENSORS = "_flatten_sharded_tensors"  # in the checkpoints' `default_planner`


def dtensor_handlers() -> dict[Any, Callable[..., Any]]:
    """The operators that `DTensor` hands to a function of their own."""
    from torch.distributed.tensor import DTensor

    return DTensor._op_dispatcher._custom_op_handlers


def assert_on_device(condition: Tensor, message: str) -> None:
    """On a GPU the host does not wait, and a failure ends the process's use of the device."""
    torch._assert_async(condition, message)


def running_backward() -> int:
    """A number for the backward pass that is running, which no other pass has; or -1."""
    return torch._C._current_graph_task_id()


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes."""
    return torch._C._autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """Of the node whose backward is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_managed_by_fsdp(module: Any) -> bool:
    return "_is_fsdp_managed_module" in vars(module)


def will_accumulate(accumulator: Any) -> bool | None:
    """Whether the running backward adds to this leaf's `.grad`. None under `autograd.grad`."""
    try:
        return torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:
        return None


def version_of(tensor: Tensor) -> int:
    return tensor._version


def remove_module_hooks(module: Any, hook: Callable[..., Any]) -> None:
    """Of those that run before its forward."""
    for key in [key for key, given in module._forward_pre_hooks.items() if given is hook]:
        del module._forward_pre_hooks[key]


def have_ddp_ignore(module: Any, names: list[str]) -> None:
    """DDP spells the module's own parameters with a dot too, and a compiled one's with a prefix."""
    spellings = [prefix + name for name in names for prefix in ("", ".", "_orig_mod.")]
    earlier = getattr(module, "_ddp_params_and_buffers_to_ignore", [])
    module._ddp_params_and_buffers_to_ignore = [*earlier, *spellings]


def running_ddp() -> Any:
    """The `DistributedDataParallel` whose forward is running, or None."""
    return getattr(torch.nn.parallel.DistributedDataParallel, "_active_ddp_module", None)


def is_joining(ddp: Any) -> bool:
    """Whether it is inside its `join()`."""
    return ddp._join_config.enable


def expects_sparse_gradient(ddp: Any) -> dict[Tensor, bool]:
    """For each parameter whose gradient `ddp` reduces."""
    return dict(zip(*ddp._build_params_for_reducer(), strict=True))
