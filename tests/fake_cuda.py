"""A stand-in for a GPU, so that the CUDA path runs on any machine.

Inside `fake_cuda()` the code finds one GPU and takes its CUDA branches. It fails where a real GPU
would: on tensors of two devices in one operation, and on `.numpy()` without `.cpu()`.

A `CudaTensor` tells Python that it is on cuda:0. To torch's C++ it is on cpu:0, which differs from
the plain cpu and needs no driver, so autograd and autocast work. The kernels and autocast's rules
are therefore the CPU's: this says nothing of cuDNN, NCCL, streams, memory or speed.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import captioning
from captioning.training.objective import Objective

aten = torch.ops.aten
CPU, CUDA, STAND_IN = torch.device("cpu"), torch.device("cuda:0"), torch.device("cpu:0")
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
FROM_DATA = torch.tensor, torch.as_tensor, torch.Tensor.new_tensor  # they move it unseen by a mode
READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal}
counts = Counter()  # "operations" that a GPU would launch, and "waits" of the processor for it
_pinned = set()  # the addresses of tensors in pinned memory


class CudaTensor(torch.Tensor):
    """Its numbers are in `held`, a CPU tensor."""

    device, is_cuda, is_cpu = CUDA, True, False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=STAND_IN
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})

    def __tensor_flatten__(self):  # with this pair, `Module.to` keeps the subclass
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return CudaTensor(tensors["held"])

    def __repr__(self):
        return f"CudaTensor({self.held})"

    def tolist(self):
        counts["waits"] += 1
        return self.held.tolist()

    def numpy(self):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")


def _refuse_mixed_devices(operation, args, kwargs):
    """As in CUDA, a copy may cross devices, and indices and 0-d tensors may stay on the CPU."""
    if operation.overloadpacket is aten.copy_:
        return
    if operation.overloadpacket in INDEXING and args[0].is_cuda:
        args = args[0], args[2:]
    if operation.overloadpacket is aten._pack_padded_sequence:  # its lengths are always there
        return
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if len({x.device for x in tensors if x.ndim or x.is_cuda}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")


def _count(operation, args, kwargs, device):
    """A real GPU is waited for when a value is read, and by any copy but a pinned one to it."""
    packet = operation.overloadpacket
    counts["operations"] += not (operation.is_view or "empty" in packet.__name__)
    counts["waits"] += packet in READS
    if packet in (aten._to_copy, aten.copy_):
        source, to_gpu = (
            (args[1], args[0].is_cuda) if packet is aten.copy_ else (args[0], device == STAND_IN)
        )
        if isinstance(source, torch.Tensor) and source.is_cuda != to_gpu:
            queued = to_gpu and kwargs.get("non_blocking") and source.data_ptr() in _pinned
            counts["waits"] += not queued
            _pinned.discard(source.data_ptr() if to_gpu else None)
    elif packet in INDEXING:  # a mask is counted first, and an index on the CPU is copied over
        counts["waits"] += any(
            x is not None and (x.is_cpu or x.dtype == torch.bool) for x in args[1]
        )


def _pin(tensor):
    _pinned.add(tensor.data_ptr())
    return tensor


def _run(operation, args, kwargs):
    """Runs one of torch's operations on the held tensors, and puts the result on its device."""
    any_on_gpu = any(isinstance(x, CudaTensor) for x in tree_leaves((args, kwargs)))
    device = kwargs.get("device") or (STAND_IN if any_on_gpu else CPU)
    if not any_on_gpu and device != STAND_IN:
        return operation(*args, **kwargs)
    _refuse_mixed_devices(operation, args, kwargs)
    _count(operation, args, kwargs, device)
    held_args, held_kwargs = tree_map_only(CudaTensor, lambda x: x.held, (args, kwargs))
    if "device" in kwargs:
        held_kwargs["device"] = CPU
    result = operation(*held_args, **held_kwargs)
    if device != STAND_IN or (operation is aten.copy_.default and args[0].is_cpu):
        return result
    result = tree_map_only(torch.Tensor, CudaTensor, result)
    return return_and_correct_aliasing(operation, args, kwargs, result)


class _Operations(TorchDispatchMode):
    """Sees the operations that make a tensor from nothing, as well as all others."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


class _DeviceNames(TorchFunctionMode):
    """Turns cuda into cpu:0 on its way from Python to C++."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def renamed(x):
            is_cuda = isinstance(x, str | torch.device) and str(x) in ("cuda", "cuda:0")
            return STAND_IN if is_cuda else x

        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor:
            kwargs = {"device": args[0].device} | kwargs
        if function is not torch.device:
            args, kwargs = map(renamed, args), {k: renamed(x) for k, x in kwargs.items()}
        if function in FROM_DATA and kwargs.get("device") == STAND_IN:
            return function(*args, **kwargs | {"device": CPU}).to(STAND_IN)
        return function(*args, **kwargs)


def _on_cpu(function):
    """For autocast's functions, which name a kind of device."""

    def call(*args, **kwargs):
        args, kwargs = tree_map(lambda x: "cpu" if x == "cuda" else x, (args, kwargs))
        return function(*args, **kwargs)

    return call


@contextmanager
def fake_cuda(free_bytes=2**30):
    """One GPU with bf16, and that much free memory."""
    replacements = {
        "torch.cuda.device_count": lambda: 1,
        "torch.cuda.get_device_capability": lambda device=None: (9, 0),
        "torch.cuda.mem_get_info": lambda device=None: (free_bytes, free_bytes),
        "torch.cuda.device": lambda device: nullcontext(),
        "torch.cuda.get_rng_state": lambda device: torch.get_rng_state(),
        "torch.cuda.set_rng_state": lambda state, device: torch.set_rng_state(state),
        "torch.Generator": lambda device, real=torch.Generator: real(),
        "torch.Tensor.pin_memory": _pin,
        "torch.backends.cudnn.is_acceptable": lambda tensor: False,
        "torch.autocast.__init__": _on_cpu(torch.autocast.__init__),
        "torch.is_autocast_enabled": _on_cpu(torch.is_autocast_enabled),
        "torch.get_autocast_dtype": _on_cpu(torch.get_autocast_dtype),
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement))
        stack.enter_context(_Operations())
        stack.enter_context(_DeviceNames())
        yield


def counts_per_step(config):
    """Trains on the stand-in, and returns the operations and the waits of the second step.

    The run needs three steps in its first epoch. Views do not count as operations.
    """
    at_each_step = []

    def note(module, inputs):
        if isinstance(module, Objective) and module.training:
            at_each_step.append(counts.copy())

    with fake_cuda(), register_module_forward_pre_hook(note):
        captioning.train(config)
    second = at_each_step[2] - at_each_step[1]
    return second["operations"], second["waits"]
