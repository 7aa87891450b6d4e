"""Ranks under `torchrun`. Every function also works in a lone process."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

TIMEOUT = timedelta(minutes=30)  # for the slowest rank; what it has fetched or encoded is kept


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    return rank() == 0


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the other processes, if `torchrun` started some."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=TIMEOUT)
    try:
        yield
    finally:
        dist.destroy_process_group()


def share(items: Sequence[T]) -> Sequence[T]:
    """This rank's part of some work. Every item goes to exactly one rank."""
    return items[rank() :: size()]


def local_share(items: Sequence[T]) -> Sequence[T]:
    """This rank's part of some work that every machine has to do."""
    if not dist.is_initialized():
        return items
    return items[int(os.environ["LOCAL_RANK"]) :: int(os.environ["LOCAL_WORLD_SIZE"])]


def gather(item: T) -> list[T]:
    """Every rank's `item`, in the order of the ranks."""
    if size() == 1:
        return [item]
    items: list[Any] = [None] * size()
    dist.all_gather_object(items, item)
    return items


def total(value: Tensor) -> Tensor:
    """The sum over the ranks, outside the graph."""
    value = value.detach().clone()
    if size() > 1:
        dist.all_reduce(value)
    return value


def barrier() -> None:
    total(torch.zeros(1))


def from_main(item: T) -> T:
    """Rank 0's `item`."""
    box = [item]
    if size() > 1:
        dist.broadcast_object_list(box)
    return box[0]
