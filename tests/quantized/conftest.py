import pytest

from dense_emb._ops.quantized_pool import QUANTIZED_POOL


@pytest.fixture
def backend(backend, monkeypatch):
    """The quantized operator has no portable twin, since it never takes float64 tables."""
    if backend.name == "portable":
        portable = QUANTIZED_POOL.as_kernel(QUANTIZED_POOL.portable)
        monkeypatch.setattr(QUANTIZED_POOL, "overload", portable)
    return backend


@pytest.fixture(params=[8, 4])
def bits(request):
    return request.param
