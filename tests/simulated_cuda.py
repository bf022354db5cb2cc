"""Run CUDA code on the CPU, and count the calls at which a real host would wait for the GPU.

A tensor is "on the GPU" if its storage is marked. Marks spread through operators, so values stay real.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
BLOCKING_OPERATORS = {"_local_scalar_dense", "nonzero", "equal", "allclose", "masked_select", "is_nonzero"}


def get_device(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "simulated_device", CPU)


def set_device(tensor, device):
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().simulated_device = device
    return tensor


def parse_device(device):
    return GPU if isinstance(device, int) or torch.device(device).type == "cuda" else CPU


class DeviceCalls(TorchFunctionMode):
    """Intercepts the calls that name a device."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def transfer(self, tensor, device, dtype=None, non_blocking=False, memory_format=None):
        device = get_device(tensor) if device is None else parse_device(device)
        moves = device != get_device(tensor)
        self.waits["blocking copy"] += moves and not non_blocking
        result = tensor.to(dtype or tensor.dtype, memory_format=memory_format or torch.preserve_format, copy=moves)
        return set_device(result, device)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__" and function.__self__ in (Tensor.device, Tensor.is_cuda):
            return get_device(args[0]) if function.__self__ is Tensor.device else get_device(args[0]) == GPU
        if name == "to" and len(args) > 1 and isinstance(args[1], Tensor):
            return self.transfer(args[0], get_device(args[1]), args[1].dtype)
        if name == "to":
            return self.transfer(args[0], *torch._C._nn._parse_to(*args[1:], **kwargs))
        if name in ("cpu", "cuda"):
            return self.transfer(args[0], name)
        if name in ("numpy", "tolist") and get_device(args[0]) == GPU:
            assert name == "tolist", "a CUDA tensor cannot be converted to NumPy"
            self.waits[name] += 1
        if name not in ("device", "_parse_to") and kwargs.get("device") is not None:
            self.waits["blocking copy"] += name in ("tensor", "as_tensor") and parse_device(kwargs["device"]) == GPU
            return set_device(function(*args, **{**kwargs, "device": CPU}), parse_device(kwargs["device"]))
        return function(*args, **kwargs)


class DeviceOperators(TorchDispatchMode):
    """Marks the results of operators on marked tensors."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, results = operator.__name__.partition(".")[0], operator(*args, **(kwargs or {}))
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if GPU in map(get_device, inputs):
            mixes_devices = name in ("copy_", "index") and any(get_device(each) == CPU for each in inputs)
            self.waits[name] += name in BLOCKING_OPERATORS or mixes_devices
            for result in (each for each in tree_leaves(results) if isinstance(each, Tensor) and name != "copy_"):
                set_device(result, GPU)
        return results


@contextmanager
def simulate_cuda(capability, free_bytes):
    """Yield a Counter of host waits by cause."""
    waits, autocast, group_tensors = Counter(), torch.autocast, torch._C._group_tensors_by_device_and_dtype

    def group_by_simulated_device(*arguments):
        return {(get_device(group[0][0][0]), dtype): group for (_, dtype), group in group_tensors(*arguments).items()}

    answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_capability": capability}
    answers |= {"mem_get_info": (free_bytes, free_bytes), "manual_seed_all": None, "_lazy_init": None}
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, lambda *_, answer=answer: answer))
        stack.enter_context(patch.object(torch.cuda, "is_initialized", lambda: False))
        stack.enter_context(patch.object(Tensor, "pin_memory", Tensor.clone))
        stack.enter_context(patch.object(torch._C, "_group_tensors_by_device_and_dtype", group_by_simulated_device))
        stack.enter_context(
            patch.object(torch, "autocast", lambda _, *args, **kwargs: autocast("cpu", *args, **kwargs))
        )
        stack.enter_context(DeviceOperators(waits))
        stack.enter_context(DeviceCalls(waits))
        yield waits
