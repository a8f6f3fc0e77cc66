"""What only a GPU uses."""

from typing import Any

import torch
from torch import Tensor


def to_device(numbers: Any, device: torch.device) -> Tensor:
    """`torch.tensor(numbers, device=device)`, which on a GPU would first wait for all the work that is queued there."""
    return torch.as_tensor(numbers).to(device, non_blocking=True)
