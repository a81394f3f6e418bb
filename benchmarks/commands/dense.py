"""The forward, the dense backward and torch's SGD, beside the peers."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..bare_loop import bare_loop
from ..contenders import CONTENDERS, DROP_INS, Call, Contender, DenseEmb
from ..floor import least_traffic
from ..harness import Contest, Run
from ..inputs import Batch, make_weights, split_tables
from ..reference import TOLERANCE, Expected, expected_results, require_close, worst_error
from ..skeleton import autograd_alone
from ..timing import Step, in_turn
from ..workloads import Workload

TITLES = {
    "forward": "Forward",
    "backward": "Forward and backward",
    "step": "Forward, backward and SGD step",
}


def measure(run: Run, workload: Workload) -> Iterator[Contest]:
    options = run.options
    weights, batches = make_weights(workload, run.device), run.batches()
    entrants = _qualify(run, weights, batches)
    traffic = least_traffic(workload, batches[0])
    for phase in options.phases:
        steps = {c.name: make_step(c, calls, phase) for c, calls in entrants.items()}
        # Apart, or each of ours would empty the others' cache of freed memory.
        for ours in (contender for contender in entrants if contender.rivals):
            yield Contest(
                TITLES[phase] + ("" if ours.name == DenseEmb.name else f": {ours.name}"),
                steps[ours.name],
                {name: steps[name] for name in ours.rivals if name in steps},
                _floors(ours, entrants[ours][0], batches, phase) if options.floor else {},
                name=ours.name,
                trains=phase != "forward",
                traffic=traffic[phase],
            )


def make_step(contender: Contender, calls: list[Call], phase: str) -> Step:
    if phase == "forward":
        return in_turn(contender.forward, [[call] for call in calls])
    if phase == "backward":
        return contender.training(calls, contender.zero_grad)
    optimizer = torch.optim.SGD(contender.parameters, lr=1e-6)
    return contender.training(calls, optimizer.step, contender.zero_grad)


def _floors(ours: Contender, call: Call, batches: list[Batch], phase: str) -> dict[str, Step]:
    if phase == "forward":
        output = in_turn(torch.zeros_like, [call.output_gradients])
        return {"bare loop": bare_loop(ours.tables(), batches), "output alone": output}
    return {"autograd alone": autograd_alone(ours, call, torch.empty_like)}


def _qualify(run: Run, weights: Tensor, batches: list[Batch]) -> dict[Contender, list[Call]]:
    workload, options, entrants = run.workload, run.options, {}
    expected = expected_results(workload, split_tables(workload, weights), batches[0])
    kinds = [kind for kind in CONTENDERS if kind.rivals or kind.name in options.peers]
    for kind in kinds + (DROP_INS if options.drop_ins else []):
        with run.admitting(kind.name, is_peer=not kind.rivals):
            contender = kind(workload, weights)
            entrants[contender] = _checked_calls(run, contender, batches, expected)
    return entrants


def _checked_calls(
    run: Run, contender: Contender, batches: list[Batch], expected: list[Expected]
) -> list[Call]:
    calls = [contender.prepare(batch) for batch in batches]
    try:
        error, result = worst_error(contender, calls[0], expected)
    except RuntimeError:
        if contender.rivals or not run.workload.weighted:
            raise
        # torch 2.11 has no such gradient for bfloat16 on CUDA.
        contender.drop_gradients(calls[0])
        calls = [call.with_frozen_sample_weights() for call in calls]
        error, result = worst_error(contender, calls[0], expected)
        run.note(f"{contender.name} is timed without the sample weights' gradient")
    require_close(f"{contender.name}'s {result}", error, contender)
    if error > TOLERANCE:
        run.note(f"{contender.name} is timed, though its {result} is off by {error:.2g}")
    return calls
