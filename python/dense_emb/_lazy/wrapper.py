"""What dense_emb's tensor subclasses share. They have no memory, and see only operators."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from dense_emb._core import torch_private
from dense_emb._core.torch_private import make_wrapper, refuse_data_ptr

Kind = TypeVar("Kind", bound="Wrapper")


def _on_plain(name: str) -> Callable[..., Any]:
    def method(self: "GradientWrapper", *args: Any, **kwargs: Any) -> Any:
        return getattr(self.as_plain(name), name)(*args, **kwargs)

    return method


class Wrapper(Tensor):
    __slots__ = ()
    __torch_function__ = torch_private.no_torch_function

    def __init_subclass__(cls) -> None:
        torch_private.allow_in_foreach(cls)  # so that clipping brings all tables at once

    @classmethod
    def empty(cls: type[Kind], shape: Sequence[int], strides: Any, dtype: Any, device: Any) -> Kind:
        # By position, which is quicker. The Nones are the storage offset and the memory format.
        wrapper = make_wrapper(cls, shape, strides, None, None, dtype, torch.strided, device)
        refuse_data_ptr(wrapper)
        return wrapper


class GradientWrapper(Wrapper):
    """One that users see, and whose memory they may reach without calling an operator."""

    __slots__ = ()

    def as_plain(self, cause: object) -> Tensor:
        """The tensor whose memory this stands for. `cause` is what needs it."""
        raise NotImplementedError

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.as_plain("deepcopy").clone()

    @property
    def __cuda_array_interface__(self) -> Any:
        return self.as_plain("__cuda_array_interface__").__cuda_array_interface__

    __reduce_ex__ = _on_plain("__reduce_ex__")
    __array__ = _on_plain("__array__")
    __dlpack__ = _on_plain("__dlpack__")
    apply_ = _on_plain("apply_")
    const_data_ptr = _on_plain("const_data_ptr")
    data_ptr = _on_plain("data_ptr")
    is_shared = _on_plain("is_shared")
    numpy = _on_plain("numpy")
    share_memory_ = _on_plain("share_memory_")
    storage = _on_plain("storage")
    tolist = _on_plain("tolist")
    untyped_storage = _on_plain("untyped_storage")


def _give_memory(target: Tensor, source: Tensor) -> None:
    """`target.data = source` takes the storage of `source`, without calling an operator."""
    if isinstance(source, GradientWrapper) and type(target) is not type(source):
        Tensor.data.__set__(source, source.as_plain("an assignment of .data"))  # type: ignore[attr-defined]


_aten_library = torch.library.Library("aten", "IMPL")  # the hook lasts as long as this
torch_private.before_data_assignment(_aten_library, _give_memory)
