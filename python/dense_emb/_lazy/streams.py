"""What a lazy gradient must know of a GPU's streams, and of CUDA graphs."""

from collections.abc import Iterable

import torch
from torch import Tensor

from dense_emb import _C
from dense_emb._runtime import libraries, simulator


def keep_for_current_stream(tensors: Iterable[Tensor | None]) -> None:
    """Or, once freed, they could be reused on the stream that made them while this one reads."""
    for tensor in tensors:
        if type(tensor) is Tensor and tensor.is_cuda:
            tensor.record_stream(torch.accelerator.current_stream(tensor.device))


def current_capture(like: Tensor) -> int:
    """0, or a number for the CUDA graph that is being captured on the device of `like`."""
    if like.is_cpu:
        return 0 if simulator.simulated_warp_width is None else _C.current_capture(-1)
    return _C.current_capture(like.device.index) if like.is_cuda and libraries.gpu_in_use else 0
