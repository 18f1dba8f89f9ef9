"""Argument checks for `SparseCS` and the attention masks."""

import torch

from weightpress.errors import InputError
from weightpress.packed import require_tensor
from weightpress.specs import Spec, dtype_name

Device = torch.device | str | int
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def require_rank(tensor: torch.Tensor, caller: str, *ranks: int) -> None:
    if require_tensor(tensor, f"the input of {caller}").ndim not in ranks:
        needed = " or ".join(f"{rank}-D" for rank in ranks)
        raise InputError(f"{caller} needs a {needed} tensor, got {Spec.of(tensor)}")


def require_floats(caller: str, *tensors: torch.Tensor) -> None:
    if len({tensor.dtype for tensor in tensors}) > 1 or tensors[0].dtype not in _FLOATS:
        known = ", ".join(map(dtype_name, _FLOATS))
        found = " and ".join(dtype_name(tensor.dtype) for tensor in tensors)
        raise InputError(f"{caller} needs a single dtype out of {known}, got {found}")


def require_device(device: Device) -> Device:
    if not isinstance(device, Device):
        raise InputError(f"SparseCS needs a device, got {device!r}")
    return device
