import pytest
import torch

from bregma import devices


@pytest.mark.parametrize(
    ("device_type", "has_nccl", "expected"),
    [("cuda", True, "nccl"), ("cuda", False, "gloo"), ("cpu", True, "gloo")],
)
def test_get_distributed_backend_by_platform(monkeypatch, device_type, has_nccl, expected):
    monkeypatch.setattr(devices, "get_device", lambda: torch.device(device_type))
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    assert devices.get_distributed_backend() == expected
