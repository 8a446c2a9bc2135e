"""A GPU that computes on the CPU, so that a tensor on the wrong device or a wait for the host shows on any machine.

It marks the storages that would be on `cuda:0`. It cannot show autocast, cuDNN, NCCL or CUDA graphs.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
MAY_MIX_DEVICES = {"copy_", "_foreach_copy_", "__set__", "_has_compatible_shallow_copy_type"}
INDEXING = {"__getitem__", "__setitem__"}
aten = torch.ops.aten
READS_VALUES = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.bincount, aten.equal}


def tensors_in(*values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and not value.is_meta]


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def put_on_gpu(result):
    for tensor in tensors_in(result):
        tensor.untyped_storage().on_gpu = True
    return result


class PretendedGpu(TorchFunctionMode):
    """Sees the calls that Python makes. `syncs` names each that would have made the host wait."""

    def __init__(self):
        super().__init__()
        self.syncs = []
        self.launches = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.__name__
        tensors = tensors_in(args, kwargs)
        on_gpu = any(map(is_on_gpu, tensors))
        if name == "__get__" and on_gpu and function.__self__.__name__ in ("device", "is_cuda"):
            return GPU if function.__self__.__name__ == "device" else True
        if name in ("numpy", "__array__") and on_gpu:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in ("to", "cpu", "cuda") and tensors:
            return self._move(name, args, kwargs)
        if name == "tolist" and on_gpu:
            self.syncs.append(name)
        if name != "_parse_to" and torch.device(kwargs.get("device") or "cpu").type == "cuda":
            return put_on_gpu(function(*args, **kwargs | {"device": "cpu"}))
        if name in INDEXING and is_on_gpu(args[0]):
            tensors = tensors_in(args[0], args[2:])  # the index itself may be on the host
        on_host = [tensor for tensor in tensors if tensor.ndim and not is_on_gpu(tensor)]
        if on_gpu and on_host and name not in MAY_MIX_DEVICES:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        result = function(*args, **kwargs)
        is_new = on_gpu and name not in MAY_MIX_DEVICES and not kwargs.get("device")
        return put_on_gpu(result) if is_new else result

    def _move(self, name, args, kwargs):
        tensor, *options = args
        copy = kwargs.pop("copy", False)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(
            *(options if name == "to" else [name]), **kwargs
        )
        if options and isinstance(options[0], Tensor):
            device = GPU if is_on_gpu(options[0]) else device
        to_gpu = device.type == "cuda" if device else is_on_gpu(tensor)
        crosses = to_gpu != is_on_gpu(tensor)
        if crosses and not non_blocking:
            self.syncs.append(name)
        moved = tensor.to(
            dtype or tensor.dtype, copy=copy or crosses, memory_format=layout or torch.preserve_format
        )
        moved.untyped_storage().on_gpu = to_gpu
        return moved


class _Kernels(TorchDispatchMode):
    """Sees the kernels, among them the backward pass's."""

    def __init__(self, syncs, launches):
        super().__init__()
        self.syncs = syncs
        self.launches = launches

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        result = kernel(*args, **kwargs or {})
        if not any(map(is_on_gpu, tensors_in(args, kwargs))):
            return result
        if not kernel.is_view:
            self.launches.append(kernel.__name__)
        has_mask = kernel is aten.index.Tensor and any(
            index.dtype == torch.bool for index in tensors_in(args[1])
        )
        if has_mask or kernel.overloadpacket in READS_VALUES:
            self.syncs.append(kernel.__name__)
        return result if kernel._schema.is_mutable else put_on_gpu(result)


@contextmanager
def pretending(monkeypatch):
    """Make torch report one GPU, which has bf16, and yield it."""
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "current_device": 0,
        "get_device_name": "pretended",
        "get_device_properties": SimpleNamespace(L2_cache_size=1 << 24),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    monkeypatch.setattr(torch.cuda, "default_generators", (torch.default_generator,))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)  # so that loaders pin no memory
    group = torch._C._group_tensors_by_device_and_dtype

    def group_on_gpu(*arguments):
        return {(GPU, dtype): tensors for (_, dtype), tensors in group(*arguments).items()}

    monkeypatch.setattr(torch._C, "_group_tensors_by_device_and_dtype", group_on_gpu)
    with PretendedGpu() as gpu, _Kernels(gpu.syncs, gpu.launches):
        yield gpu
