"""Working together under `torchrun`, where each process is a rank.

Every function also works in a lone process, and then imports no torch. That lets `captioning data`
start in a fraction of the time.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

TIMEOUT = timedelta(minutes=30)  # for the slowest rank; what it has fetched or encoded is kept


def _joined() -> Any:
    """`torch.distributed` if this process has joined others, and otherwise None."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_initialized() else None


def rank() -> int:
    return _joined().get_rank() if _joined() else 0


def size() -> int:
    return _joined().get_world_size() if _joined() else 1


def is_main() -> bool:
    return rank() == 0


@contextmanager
def process_group(device: "torch.device") -> Iterator[None]:
    """Joins the other processes for the length of the block, if `torchrun` started some."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or _joined():
        yield
        return
    import torch

    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, timeout=TIMEOUT)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def share(items: Sequence[T]) -> Sequence[T]:
    """Returns this rank's part of some work. Every item goes to exactly one rank."""
    return items[rank() :: size()]


def local_share(items: Sequence[T]) -> Sequence[T]:
    """Returns this rank's part of some work that every machine has to do."""
    if not _joined():
        return items
    return items[int(os.environ["LOCAL_RANK"]) :: int(os.environ["LOCAL_WORLD_SIZE"])]


def gather(item: T) -> list[T]:
    """Returns every rank's `item`, in the order of the ranks."""
    if size() == 1:
        return [item]
    items: list[Any] = [None] * size()
    _joined().all_gather_object(items, item)
    return items


def total(value: "torch.Tensor") -> "torch.Tensor":
    """Returns the sum of `value` over the ranks, without a gradient."""
    value = value.detach().clone()
    if size() > 1:
        _joined().all_reduce(value)
    return value


def barrier() -> None:
    """Waits until every rank has come this far."""
    if size() > 1:
        import torch

        total(torch.zeros(1))


def from_main(item: T) -> T:
    """Returns rank 0's `item`."""
    box = [item]
    if size() > 1:
        _joined().broadcast_object_list(box)
    return box[0]
