import pytest
import torch


@pytest.fixture
def each_backend(backend, monkeypatch):
    """Triton's interpreter scans every entry of a tile in Python, so there the tiles are small."""
    if backend == "triton" and not torch.cuda.is_available():
        monkeypatch.setattr("lmcredit.backends.triton_backend.SMALLEST_TILE", 32)
