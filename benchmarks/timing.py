"""Clocks, and the taking of turns that shows every contender the same machine."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

# Gets the batch ready whose turn the number says it is, off the clock. Gives the work to time.
Step = Callable[[int], Callable[[], Any]]
# From a first turn, a number of calls and whether to warm up, to the seconds for one call.
Burst = Callable[[int, int, bool], float]

BURST_SECONDS = 0.02
# A longer call does not notice what the contender before it left in the caches.
LONGEST_WARMED_SECONDS = 0.1


def in_turn(work: Callable[..., object], arguments: Sequence[Sequence[Any]] = ((),)) -> Step:
    return lambda turn: partial(work, *arguments[turn % len(arguments)])


@dataclass(frozen=True)
class Stopwatch:
    """Measures for about `budget` seconds, and at least `rounds` rounds."""

    device: torch.device
    budget: float
    rounds: int

    def take_turns(self, bursts: dict[str, Burst]) -> dict[str, float]:
        """Each one's median time in seconds. The order changes from round to round."""
        turn = 0  # one count for all, so that nobody inherits a batch that another left in a cache

        def take(name: str, calls: int, warms_up: bool) -> float:
            nonlocal turn
            first, turn = turn, turn + calls + 1
            return _of_slowest_rank(bursts[name](first, calls, warms_up))

        length = min(BURST_SECONDS, self.budget)
        rough = {name: take(name, 1, True) for name in bursts}
        samples: dict[str, list[float]] = {name: [] for name in bursts}
        order, started, done = random.Random(0), time.perf_counter(), 0
        while done < self.rounds or _of_slowest_rank(time.perf_counter() - started) < self.budget:
            for name in order.sample([*bursts], len(bursts)):
                calls = max(1, int(length / rough[name]))
                samples[name].append(take(name, calls, rough[name] < LONGEST_WARMED_SECONDS))
            done += 1
        return {name: statistics.median(times) for name, times in samples.items()}

    def medians(self, steps: dict[str, Step]) -> dict[str, float]:
        return self.take_turns({name: partial(self.burst, step) for name, step in steps.items()})

    def burst(self, step: Step, first_turn: int, calls: int, warms_up: bool) -> float:
        if warms_up:
            step(first_turn)()  # untimed: pays for what the contender before left behind
        spans = []
        for turn in range(first_turn + 1, first_turn + 1 + calls):
            work = step(turn)
            start = self._now()
            work()
            spans.append((start, self._now()))
        if self.device.type == "cpu":
            return sum(end - start for start, end in spans) / calls
        torch.cuda.synchronize()
        return sum(start.elapsed_time(end) for start, end in spans) / 1e3 / calls

    def graph_replay(self, step: Step, batch_count: int) -> float:
        """A step's time in a CUDA graph of every batch, less that of getting them ready."""

        def captured(step: Step) -> Step:
            def every_batch() -> None:
                for turn in range(batch_count):
                    step(turn)()

            # Capture needs a warm-up away from the default stream.
            stream = torch.cuda.Stream()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # one stream cannot reuse another's cached blocks
            with torch.cuda.stream(stream):
                every_batch()
            torch.cuda.synchronize()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream):
                every_batch()
            return in_turn(graph.replay)

        def getting_ready(turn: int) -> Callable[[], None]:
            step(turn)
            return lambda: None

        steps = {"whole": captured(step)}
        if torch.is_grad_enabled():  # a forward has nothing to get ready
            steps["ready"] = captured(getting_ready)
        seconds = self.medians(steps)
        return (seconds["whole"] - seconds.get("ready", 0)) / batch_count

    def _now(self) -> Any:
        if self.device.type == "cpu":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def _of_slowest_rank(seconds: float) -> float:
    """So that all ranks take the same turns."""
    if not dist.is_initialized():
        return seconds
    slowest = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()
