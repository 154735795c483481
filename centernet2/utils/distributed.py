"""Sharding a sequence across ranks, merging their results, and acting on rank 0 for all."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import islice
from typing import Any, TypeVar

from detectron2.utils import comm

from centernet2.errors import CenterNet2Error

Item = TypeVar("Item")
Result = TypeVar("Result")

# Per batch: enough that ranks seldom wait for the slowest, and few enough to fit in memory.
_ITEMS_PER_RANK = 32


@contextmanager
def enter_on_main_process(
    get_context: Callable[[], AbstractContextManager[Result]],
) -> Iterator[Result]:
    """Enter `get_context()` on rank 0, and yield its picklable value or raise its error on all."""
    with ExitStack() as stack:
        outcome: Any = None
        if comm.is_main_process():
            try:
                outcome = stack.enter_context(get_context())
            except (CenterNet2Error, OSError) as error:
                outcome = error
        outcome = comm.all_gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        yield outcome


def get_local_shard(items: Sequence[Item]) -> Sequence[Item]:
    """Return this rank's strided shard of `items`."""
    return items[comm.get_rank() :: comm.get_world_size()]


def merge_shards(shards: Sequence[Sequence[Item]]) -> list[Item]:
    """Invert `get_local_shard`, given the `shards` of all ranks in rank order."""
    world_size = len(shards)
    return [
        shards[index % world_size][index // world_size] for index in range(sum(map(len, shards)))
    ]


def map_distributed(
    function: Callable[[Iterable[Item]], Iterable[Result]], items: Iterable[Item]
) -> Iterator[Result]:
    """Stream `items` through `function` on all ranks, each of which must exhaust this iterator.

    Only rank 0's `items` are read, and only rank 0 yields the results, in order.
    """
    if comm.get_world_size() == 1:
        yield from function(items)
        return
    remaining = iter(items if comm.is_main_process() else ())
    batch_size = _ITEMS_PER_RANK * comm.get_world_size()
    while batch := comm.all_gather(list(islice(remaining, batch_size)))[0]:
        yield from merge_shards(comm.gather(list(function(get_local_shard(batch)))))
