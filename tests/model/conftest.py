import pytest
import torch


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return request.param


@pytest.fixture
def build(tiny_model, device):
    """`tiny_model`, on each device that there is."""
    return lambda *given, **settings: tiny_model(*given, **settings).to(device)
