"""Controls for the GPU simulator."""

import os

from dense_emb import _C
from dense_emb._runtime.libraries import built, library_path

simulated_warp_width: int | None = None


def simulate(
    warp_width: int | None,
    *,
    seed: int = 0,
    max_grid: int = 0,
    capturing: int = 0,
    counting: bool = False,
) -> None:
    """Sends CPU tensors through the GPU code, or with None back to the CPU kernels.

    csrc/core/simulator.h describes the settings.
    """
    global simulated_warp_width
    if warp_width is not None:
        if "sim" not in built():
            raise RuntimeError(
                "DENSE_EMB_SIMULATE needs the simulator, which was not built. "
                "Reinstall with DENSE_EMB_BUILD=cpu,sim"
            )
        path = str(library_path("sim"))
        _C.configure_simulator(path, warp_width, seed, max_grid, capturing, counting)
    _C.send_cpu_tensors_to_simulator(warp_width is not None)
    simulated_warp_width = warp_width


def take_simulator_events() -> list[_C.SimulatorEvent]:
    return _C.take_simulator_events(str(library_path("sim")))


if _width := os.environ.get("DENSE_EMB_SIMULATE"):
    if _width not in ("32", "64"):
        raise ValueError(f"DENSE_EMB_SIMULATE is {_width!r}, but must be 32 or 64")
    simulate(int(_width))
