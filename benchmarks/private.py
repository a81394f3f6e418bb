"""The only file of the benchmarks that uses private names, of dense_emb or of torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dense_emb._runtime import libraries, simulator

make_wrapper: Any = torch.Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl


def has_simulator() -> bool:
    return "sim" in libraries.built()


def simulated_warp_width() -> int | None:
    return simulator.simulated_warp_width


@contextmanager
def counting(warp_width: int) -> Iterator[Callable[[], list[Any]]]:
    """Simulates the GPU. Gives a function that takes the events since its last call."""
    before = simulated_warp_width()
    simulator.simulate(warp_width, counting=True)
    try:
        simulator.take_simulator_events()
        yield simulator.take_simulator_events
    finally:
        simulator.simulate(before)
