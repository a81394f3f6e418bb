"""The most memory that one step holds, beyond its tables, inputs and output gradient."""

import ctypes
import re
from pathlib import Path

import torch

import dense_emb

from .timing import Step


def release_caches(device: torch.device) -> None:
    dense_emb.empty_cache()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def peak_bytes(step: Step, device: torch.device) -> int | None:
    """Outputs, table gradients and workspace together; None where the system cannot tell."""
    release_caches(device)
    work = step(0)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    # dense_emb's CPU memory does not come from torch's allocator, so count resident pages.
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    except (AttributeError, OSError):
        return None
    before = _resident_high_water()
    work()
    return max(_resident_high_water() - before, 0)


def _resident_high_water() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)
