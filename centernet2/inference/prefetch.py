"""Order-preserving prefetching on threads, in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# The queue's limits throttle these threads to the model's rate.
DECODER_THREADS = min(max((os.cpu_count() or 1) // 2, 2), 6)


class BoundedFutureQueue(Generic[Result]):
    """A FIFO queue of futures, with limits on their number and on the pixels that they hold."""

    # Five 12-megapixel photographs. Larger images are processed one at a time.
    MAX_PIXELS = 64_000_000

    def __init__(self, max_length: int) -> None:
        self._max_length = max_length
        self._entries: deque[tuple[Future[Result], int]] = deque()

    def add(self, future: Future[Result], pixel_count: int = 0) -> None:
        self._entries.append((future, pixel_count))

    def pop_excess(self) -> Iterator[Result]:
        """Wait for and yield the oldest results, until the queue is within its limits."""
        entries = self._entries
        while len(entries) > self._max_length or sum(size for _, size in entries) > self.MAX_PIXELS:
            yield entries.popleft()[0].result()

    def drain(self) -> Iterator[Result]:
        """Wait for and yield all remaining results."""
        while self._entries:
            yield self._entries.popleft()[0].result()


def map_with_prefetch(
    load: Callable[[Item], Result],
    items: Iterable[Item],
    prefetch_count: int = 2,
    thread_count: int | None = None,
    get_pixel_count: Callable[[Item], int] = lambda item: 0,
) -> Generator[Result, None, None]:
    """`map(load, items)` on a thread pool, with a bounded number of items loaded in advance.

    Args:
        thread_count: by default `prefetch_count`. A single thread loads items in order.
        get_pixel_count: the size of an item once it is loaded.
    """
    pool = ThreadPoolExecutor(thread_count or prefetch_count)
    queue = BoundedFutureQueue[Result](prefetch_count)
    try:
        for item in _defer_error(items, queue):
            queue.add(pool.submit(load, item), get_pixel_count(item))
            yield from queue.pop_excess()
        yield from queue.drain()
    finally:
        pool.shutdown(cancel_futures=True)


def _defer_error(items: Iterable[Item], queue: BoundedFutureQueue[Result]) -> Iterator[Item]:
    """Yield `items`. If that raises, queue the error behind the results before it."""
    try:
        yield from items
    except Exception as error:
        failure: Future[Result] = Future()
        failure.set_exception(error)
        queue.add(failure)
