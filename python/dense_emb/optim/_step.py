"""One step: turns parameters of any shape, and gradients of any kind, into tables and sources."""

from dataclasses import replace
from itertools import compress, repeat
from operator import attrgetter
from typing import Any

from torch import Tensor

from dense_emb._core.layout import split_flat
from dense_emb._core.rules import Rule, TableSettings, UpdateOptions
from dense_emb._files.file_table import file_table
from dense_emb._lazy.deferred_sum import TERMS_LOCK, SourceList
from dense_emb._lazy.gradient import LazyGradient, is_lazy, wrap
from dense_emb._lazy.marks import LAZY
from dense_emb._lazy.shard_gradient import local_part
from dense_emb._ops.sources import Backward
from dense_emb._ops.update_tables import StepTensors, UpdatePlan
from dense_emb._tables.rows import MARKS, TableRows, Window, is_dtensor, local_tensor
from dense_emb.optim._file_state import check_step
from dense_emb.optim._options import Group
from dense_emb.optim._state import State, fits

_KIND = attrgetter("__class__", "dtype", "device", "shape")


def describe(parameters: list[Tensor], gradients: list[Any]) -> list[Any]:
    """All that a `StepPlan` goes by, of the parameters. It is compared at every step."""
    marks = [list(map(getattr, parameters, repeat(name), repeat(None))) for name in (LAZY, *MARKS)]
    return [*map(id, parameters), *map(_KIND, parameters), *map(type, gradients), marks]


class StepPlan:
    """Which tables a step updates. It holds no state or gradient, so it keeps none alive."""

    def __init__(
        self, rule: Rule, groups: list[Group], options: list[UpdateOptions], description: Any
    ) -> None:
        self.rule, self.options, self.description = rule, options, description
        self._all = [(p, number) for number, group in enumerate(groups) for p in group["params"]]
        self._has_gradient = [parameter.grad is not None for parameter, _ in self._all]
        self.parameters = [parameter for parameter, _ in compress(self._all, self._has_gradient)]
        self._wants_lazy = [groups[n]["lazy"] for _, n in compress(self._all, self._has_gradient)]
        self._windows: dict[int, list[Window]] = {}  # of those that are not one plain table
        self._in_files = [(n, t) for n, p in enumerate(self.parameters) if (t := file_table(p))]
        settings, like = [], []
        trained = compress(enumerate(self._all, 1), self._has_gradient)
        for number, (place, (parameter, group)) in enumerate(trained):
            rows = TableRows(parameter)
            windows = rows.windows()
            if parameter.ndim != 2 or is_dtensor(parameter) or len(windows) > 1:
                self._windows[number] = windows
            seed = int(groups[group]["seed"]) + (place << 32)  # a resumed run relies on this
            settings += [TableSettings(group, seed, *window[2:]) for window in windows]
            like += [parameter] * len(windows)
        self._update = UpdatePlan(rule, settings, like)

    def run(self, gradients: list[Any], states: list[Any], names: tuple[str, ...]) -> list[Tensor]:
        """Takes every gradient, and the state of `parameters`. Returns those that were not lazy."""
        steps, state = [s["step"] for s in states], [[s[name] for s in states] for name in names]
        if len(set(map(id, steps))) < len(steps):
            raise ValueError("two parameters share their step")
        for number, table in self._in_files:
            check_step(table, self.parameters[number], states[number])
        tensors, sources = StepTensors(self.parameters.copy(), steps, [], state), SourceList()
        copies_back: list[tuple[Tensor, Tensor]] = []
        made_dense = []
        for number, gradient in enumerate(compress(gradients, self._has_gradient)):
            if number in self._windows:
                gradient = self._local_gradient(number, gradient, states[number], names)
                copies_back += self._cut(tensors, self._windows[number])
            with TERMS_LOCK:
                if number in self._windows:
                    _add_cut(sources, tensors.scales, gradient, self._windows[number])
                else:
                    scale = sources.add_gradient(local_part(gradient), len(tensors.scales))
                    tensors.scales.append(scale)
            if sources.summed and self._wants_lazy[number] and not is_lazy(gradient):
                made_dense.append(gradient)
        self._update.run(self.options, sources.finish(), tensors)
        for target, source in copies_back:
            target.copy_(source)
        return made_dense

    def _local_gradient(self, number: int, gradient: Any, state: State, names: Any) -> Tensor:
        """The operator checks a plain table's state and gradient, but would see only views."""
        parameter: Any = self.parameters[number]
        if gradient.shape != parameter.shape or not fits(self.rule, names, parameter, state):
            raise ValueError("a parameter does not fit its gradient or its state")
        if is_dtensor(parameter) and gradient.placements != parameter.placements:
            gradient = gradient.redistribute(placements=parameter.placements)  # a partial sum
        return local_part(local_tensor(gradient))

    def _cut(self, tensors: StepTensors, windows: list[Window]) -> list[tuple[Tensor, Tensor]]:
        """Replaces the next table by its windows. Returns what to copy back after the step."""
        at, copies_back = len(tensors.scales), []
        weight, step = local_tensor(tensors.weights[at]), tensors.steps[at]
        if (weight.ndim > 2 or len(windows) > 1) and not weight.is_contiguous():
            copies_back.append((weight, weight := weight.contiguous()))  # such as channels last
        tensors.weights[at : at + 1] = _pieces(weight, windows)
        for column in tensors.state:
            state = local_tensor(column[at])
            by_row, rows = self.rule == Rule.ROWWISE_ADAGRAD, [window.rows for window in windows]
            column[at : at + 1] = state.split(rows) if by_row else _pieces(state, windows)
        if len(windows) > 1:  # the kernels count for each table
            tensors.steps[at : at + 1] = step.repeat(len(windows)).unbind()
            copies_back.append((step, tensors.steps[at]))
        return copies_back


def _pieces(tensor: Tensor, windows: list[Window]) -> list[Tensor]:
    if len(windows) == 1:
        return [tensor.reshape(windows[0][:2])]
    return split_flat(tensor.reshape(-1), [size for window in windows for size in window[:2]])


def _add_cut(sources: SourceList, scales: list[Any], gradient: Any, windows: list[Window]) -> None:
    sizes = [size for window in windows for size in window[:2]]
    if is_lazy(gradient) and gradient.ndim == 1 and gradient.deferred.fits_flat(sizes):
        scales += [sources.add(gradient.deferred, gradient, len(scales))] * len(windows)
        return
    if type(gradient) is LazyGradient and gradient.ndim == 1:
        gradient = gradient.make_dense()  # its lookups saw other tables than the optimizer does
    if len(windows) == 1 and (gradient.ndim != 1 or sizes[1] == 1):
        parts = [gradient]
    elif is_lazy(gradient):
        parts = [_lazy_rows(gradient, n * w.rows, w.rows) for n, w in enumerate(windows)]
    else:
        parts = _pieces(gradient.to_dense(), windows)
    for part in parts:
        scales.append(sources.add_gradient(part, len(scales)))


def _lazy_rows(gradient: Any, first: int, rows: int) -> Tensor:
    """For reading: as if the lookups had held only these rows of the table, as a row shard."""
    terms = []
    for backward, table, scale in gradient.deferred.terms:
        layout = backward.options.layout
        shapes = list(layout.table_shapes)
        shards = [n for height in shapes[::2] for n in (0, height)]
        shapes[2 * table], shards[2 * table] = rows, first
        layout = layout._replace(table_shapes=shapes, row_shards=shards)
        narrowed: Backward = replace(backward, options=replace(backward.options, layout=layout))
        terms.append((narrowed, table, scale))
    return wrap(gradient, gradient.deferred.with_terms(tuple(terms)))
