"""What the optimizers share: groups, state and state dicts, and the marks on their tables."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from dense_emb._core.dtypes import FLOAT_DTYPES
from dense_emb._core.rules import Rule, needs_whole_rows
from dense_emb._core.torch_private import is_in_fsdp_flat_parameter, is_step_watched, never_compiled
from dense_emb._files.file_table import FileTable, file_table
from dense_emb._files.tensor_file import TensorFile, all_or_nothing
from dense_emb._lazy import marks
from dense_emb._lazy.dense_warning import DenseWatch
from dense_emb._tables.rows import TableRows
from dense_emb.optim import _file_state, _seeds
from dense_emb.optim._flattening import FlatteningCheck
from dense_emb.optim._options import Group, check_options, read_lr, read_options
from dense_emb.optim._state import State, fits, fitted_state, is_unused, new_state, saved_state
from dense_emb.optim._step import StepPlan, describe


def with_hooks(step: Any) -> Any:
    """torch's wrapper of `step`, only when it is needed: it is a tenth of a small step."""
    watched = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_watched = torch.compiler.is_compiling() or is_step_watched(self)
        return (watched if is_watched else step)(self, *args, **kwargs)

    return wrapper


class RowOptimizer(torch.optim.Optimizer):
    """Applies `_rule` to the rows whose gradient is not all zeros."""

    _rule: ClassVar[Rule]
    _state_names: ClassVar[tuple[str, ...]] = ()  # beside `step`, in the kernels' order
    # Options of torch's optimizer of the same name that we lack, and the values that turn them off.
    _torch_options: ClassVar[Mapping[str, Any]] = MappingProxyType({"maximize": False})
    _plan: StepPlan | None = None

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        check_options(defaults, defaults, self._torch_options)
        self._start_records()
        with all_or_nothing():
            super().__init__(params, defaults)
            self._check_flattening()

    @staticmethod
    def profile_hook_step(step: Any) -> Any:
        return never_compiled(with_hooks(step))

    def _start_records(self) -> None:
        """What is not saved. Each is changed in place, since Lightning's wrappers share them."""
        self._lazy_tables = marks.LazyTables()
        self._dense_watch = DenseWatch()
        self._flattening = FlatteningCheck()
        self._unstepped: list[tuple[Group, int | None]] = []  # with `_seeds.latest` when added

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_lazy_tables"):  # unpickled, not loaded
            self._start_records()
            self._flattening.add(self._parameters())
        self._mark_tables()
        self._unstepped.clear()
        for group in self.param_groups:
            _seeds.leave_on_tables(group)

    @never_compiled
    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, as in torch, and makes its parameters' state."""
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # until it has passed
        parameters = group["params"]
        check_options(group, self.defaults, self._torch_options)
        _check_parameters(parameters)
        for parameter in parameters:
            self._check_columns(parameter, group)
        with all_or_nothing():
            self.state.update({p: self._new_state(p, group) for p in parameters if _is_trained(p)})
        self.param_groups.append(group)
        self._flattening.add(parameters)
        if group["lazy"]:
            self._lazy_tables.add(parameters)
        _seeds.move_on(group)
        self._unstepped.append((group, _seeds.latest(group)))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. If it raises, nothing has changed.

        Returns:
            What `closure` does, which is called first.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            if self._unstepped:
                self._prepare_first_step()
            parameters = self._parameters()
            gradients = [parameter.grad for parameter in parameters]
            plan = self._plan_for(parameters, gradients)
            states = list(map(self.state.get, plan.parameters))
            # The operator checks the state anyway, and a look of our own would slow a small step.
            try:
                made_dense = plan.run(gradients, states, self._state_names)
            except Exception:
                if not (fitted := self._fitted_states()):
                    raise
                states = [fitted.get(p) or self.state[p] for p in plan.parameters]
                plan = self._plan_for(parameters, gradients)  # a seed may have moved on
                made_dense = plan.run(gradients, states, self._state_names)
                for parameter, state in fitted.items():
                    self.state.setdefault(parameter, {}).update(state)
                for group in self.param_groups:
                    _seeds.leave_on_tables(group)
        self._dense_watch.warn(made_dense)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch, less the profiler's label, which a small step would feel."""
        if not set_to_none or torch.compiler.is_compiling():
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                # Freed inside torch's setter, it could be freed again by another thread's.
                _held, parameter.grad = parameter.grad, None

    def _check_flattening(self) -> None:
        """Before any gradient, so that a rank whose shards are empty refuses too."""
        for group in self.param_groups:
            for parameter in [p for p in group["params"] if p.requires_grad]:
                self._flattening.check(
                    self._rule, parameter, group["weight_decay"], self.param_groups
                )

    def _prepare_first_step(self) -> None:
        self._check_flattening()
        self._follow_parameters()
        for group, latest in self._unstepped:
            if _seeds.latest(group) != latest:  # another optimizer has begun meanwhile
                _seeds.move_on(group)
            _seeds.leave_on_tables(group)
        self._unstepped.clear()

    def _plan_for(self, parameters: list[Tensor], gradients: list[Any]) -> StepPlan:
        """The last step's plan, with today's rates, if nothing else has changed."""
        groups, plan = self.param_groups, self._plan
        names = [name for name in (*self.defaults, *self._torch_options) if name != "lr"]
        settings = [(len(group["params"]), *map(group.get, names)) for group in groups]
        description = settings, describe(parameters, gradients)
        if plan is not None and plan.description == description:
            for options, group in zip(plan.options, groups, strict=True):
                options.lr = read_lr(group["lr"])
            return plan
        all_options = [read_options(group, self.defaults, self._torch_options) for group in groups]
        trained = self._with_gradients()
        for parameter, group in trained:
            self._check_columns(parameter, group)
            self._flattening.check(self._rule, parameter, group["weight_decay"], groups)
        if any([marks.is_marked_lazy(p) != group["lazy"] for p, group in trained]):
            self._mark_tables()  # a parameter was replaced, or `lazy` changed
        plan = StepPlan(self._rule, groups, all_options, description)
        # An option that can change in place, such as a list of betas, is read at every step.
        self._plan = plan if all(map(_is_immutable, settings)) else None
        return plan

    def _check_columns(self, parameter: Tensor, group: Group) -> None:
        """Every rank decides alike, whatever it holds."""
        what = needs_whole_rows(self._rule, group["weight_decay"])
        if what and TableRows(parameter).is_column_sharded:
            raise ValueError(
                f"a parameter is sharded by columns, but {what} needs whole rows. Shard it by "
                "rows, or use SGD or Adagrad without weight_decay"
            )

    def _fitted_states(self) -> dict[Tensor, State]:
        """For each parameter whose state a step cannot take as it is. Nothing is stored yet."""
        fitted = {}
        holders = Counter([id(state.get("step")) for state in self.state.values()])
        for parameter, group in self._with_gradients():
            if parameter.grad.shape != parameter.shape:
                raise ValueError(
                    f"a parameter has shape {list(parameter.shape)}, but its gradient has "
                    f"{list(parameter.grad.shape)}. Call zero_grad after changing its shape"
                )
            state = self.state.get(parameter)
            if not state and TableRows(parameter).last_seed == int(group["seed"]):  # it was cleared
                _seeds.move_on(group)
                _seeds.leave_on_tables(group)
            # A wrapper may give all parameters one `step`.
            if not state or not self._fits(state, parameter) or holders[id(state["step"])] > 1:
                fitted[parameter] = self._fresh_state(parameter, group, state)
        if not all(map(self.state.get, fitted)):
            self._drop_replaced_state()
        return fitted

    def _with_gradients(self) -> list[tuple[Any, Group]]:
        return [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _new_state(self, parameter: Tensor, group: Group) -> State:
        if table := file_table(parameter):
            return dict(self._state_file(table, group).tensors)
        return new_state(self._rule, self._state_names, parameter, self._first_value(group))

    def _state_file(self, table: FileTable, group: Group) -> TensorFile:
        if not group["lazy"]:
            raise ValueError(f"lazy is False, but {table.name!r} is in a file. Use lazy=True")
        value = self._first_value(group)
        return _file_state.state_file(self._rule, self._state_names, table, value)

    def _first_value(self, group: Group) -> float:
        return group["initial_accumulator_value"] if "sum" in self._state_names else 0

    def _fits(self, state: State, parameter: Tensor) -> bool:
        return fits(self._rule, self._state_names, parameter, state)

    def _is_unused(self, state: State, group: Group) -> bool:
        return is_unused(self._state_names, state, self._first_value(group))

    def _fresh_state(self, parameter: Tensor, group: Group, old: State | None) -> State:
        """Until its first step a parameter may change in any way, as torch's SparseAdam allows."""
        if old:
            try:
                return fitted_state(self._rule, self._state_names, parameter, old)
            except ValueError:
                if not self._is_unused(old, group):
                    raise
        return self._new_state(parameter, group)

    def _drop_replaced_state(self) -> None:
        """State that has taken steps stays, since DeepSpeed shows us one group at a time."""
        replaced = self._absent_parameters()
        for parameter in replaced:
            if not self.state[parameter].get("step"):
                del self.state[parameter]
        if replaced:
            self._plan = None
            self._mark_tables()

    def _absent_parameters(self) -> set[Tensor]:
        """Those that have state, but are in no group."""
        return {key for key in self.state if isinstance(key, Tensor)} - set(self._parameters())

    def _follow_parameters(self) -> None:
        """Makes the state of parameters that were replaced, unfrozen or reshaped before a step."""
        self._drop_replaced_state()
        for parameter in filter(_is_on_other_ranks, self._parameters()):
            self.state.pop(parameter, None)
        for group in self.param_groups:
            for parameter in filter(_is_trained, group["params"]):
                state = self.state.setdefault(parameter, {})
                if not self._fits(state, parameter) and self._is_unused(state, group):
                    state.update(self._fresh_state(parameter, group, state))

    def _mark_tables(self) -> None:
        """Marks the lazy groups' parameters afresh."""
        self._lazy_tables.clear()
        for group in self.param_groups:
            if group["lazy"]:
                self._lazy_tables.add(group["params"])

    def state_dict(self) -> dict[str, Any]:
        """As in torch. It also loads into torch's optimizer of the same name."""

        def in_torchs_form(_: Any, saved: dict[str, Any]) -> None:
            for group in saved["param_groups"]:
                group.update({**self._torch_options, **group})
                for key in saved["state"].keys() & group["params"]:
                    saved["state"][key] = saved_state(self._rule, saved["state"][key])

        self._follow_parameters()
        absent = {parameter: self.state.pop(parameter) for parameter in self._absent_parameters()}
        try:
            with self.register_state_dict_post_hook(in_torchs_form, prepend=True):
                return super().state_dict()
        finally:
            self.state.update(absent)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes our state dict or torch's. The state stays float32 for a 16-bit parameter."""
        states: dict[Tensor, State] = {}
        files: dict[Tensor, FileTable] = {}

        # torch would round the state to the parameter's dtype, so it goes around torch. These two
        # run inside the user's own hooks.
        def take_state(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups = self._loaded_groups(saved["param_groups"])
            others = dict(saved["state"])  # a key that is no parameter's is the user's own
            for ours, theirs in zip(self.param_groups, groups, strict=True):
                for parameter, key in zip(ours["params"], theirs["params"], strict=True):
                    # torch.distributed.checkpoint loads SparseAdam's step under "0", not 0.
                    if given := {**others.pop(key, {}), **others.pop(str(key), {})}:
                        if table := file_table(parameter):
                            self._state_file(table, theirs)
                            _file_state.check_given(table, given)
                            files[parameter] = table
                        else:
                            given = _file_state.in_memory(given)
                        states[parameter] = fitted_state(
                            self._rule, self._state_names, parameter, given
                        )
                    elif _is_trained(parameter):
                        states[parameter] = self._new_state(parameter, theirs)
            for parameter, table in files.items():  # only now, when nothing can be refused
                states[parameter] = _file_state.loaded_state(table, states[parameter])
            return {**saved, "state": others, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), True),
        ):
            super().load_state_dict(state_dict)

    def _loaded_groups(self, saved_groups: list[Group]) -> list[Group]:
        """Options that a state dict of torch's lacks keep their values."""
        sizes, our_sizes = (
            [len(g["params"]) for g in of] for of in (saved_groups, self.param_groups)
        )
        if sizes != our_sizes:
            raise ValueError(
                f"the state dict has groups of {sizes} parameters, but the optimizer has "
                f"{our_sizes}"
            )
        groups = []
        for ours, saved in zip(self.param_groups, saved_groups, strict=True):
            group = {name: ours[name] for name in self.defaults if name in ours} | saved
            check_options(group, self.defaults, self._torch_options)
            groups.append({k: v for k, v in group.items() if k not in self._torch_options})
        return groups


def _check_parameters(parameters: list[Tensor]) -> None:
    if len(set(parameters)) < len(parameters):
        raise ValueError("params lists a parameter twice, but must list a tied one once")
    for parameter in parameters:
        if parameter.dtype not in FLOAT_DTYPES or parameter.layout != torch.strided:
            raise TypeError(
                f"a parameter is {parameter.dtype} and {parameter.layout}, but must be a dense "
                "tensor of torch.float32, float16, bfloat16 or float64"
            )


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return value is None or isinstance(value, int | float)


def _is_trained(parameter: Tensor) -> bool:
    return parameter.requires_grad and not parameter.is_meta and not _is_on_other_ranks(parameter)


def _is_on_other_ranks(parameter: Tensor) -> bool:
    """It never steps here, and FSDP refuses to save state whose `step` differs between ranks."""
    return is_in_fsdp_flat_parameter(parameter) and parameter.numel() == 0
