"""Grouping a stream of model inputs into batches of one shape, with results in input order."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from detectron2.structures import Instances

from centernet2.inference.backends.base import Backend, ViewInput
from centernet2.inference.prefetch import BoundedFutureQueue
from centernet2.utils.logging import progress_bar

Item = TypeVar("Item")
Input = TypeVar("Input")
Result = TypeVar("Result")

# Inputs are grouped within a window of this many batches, so shapes need not be consecutive.
BATCHES_PER_WINDOW = 4


def map_split_items(
    process: Callable[[Iterator[Input]], Iterable[Result]],
    items: Iterable[Item],
    split: Callable[[Item], Sequence[Input]],
    progress_label: str | None = None,
) -> Iterator[tuple[Item, list[Result]]]:
    """Split `items` into inputs, stream those through `process`, and yield (item, its results).

    No reference to an item outlives its results, since an image can take gigabytes.

    Args:
        process: yields one result per input, in order. It may read ahead.
        items: for example images, whose inputs are tiles.
        split: returns an item's inputs, at least one.
        progress_label: shows a progress bar over the inputs of an item that takes long.
    """
    pending: deque[tuple[Item, int]] = deque()

    def enqueue(item: Item) -> Sequence[Input]:
        inputs = split(item)
        pending.append((item, len(inputs)))
        return inputs

    def collect(first: Result) -> tuple[Item, list[Result]]:
        item, input_count = pending.popleft()
        others: Iterable[Result] = itertools.islice(results, input_count - 1)
        if progress_label and input_count > 1:
            others = progress_bar(others, progress_label, total=input_count, initial=1)
        return item, [first, *others]

    results = iter(process(itertools.chain.from_iterable(map(enqueue, items))))
    return map(collect, results)


def run_in_batches(
    backend: Backend, inputs: Iterator[ViewInput], batch_size: int
) -> Iterator[Instances]:
    """Yield the detections of each of `inputs`. Above `batch_size` 1, they must share options."""
    if batch_size == 1:
        return itertools.starmap(backend.inference, inputs)
    return _run_windows(backend, inputs, batch_size)


def _run_windows(
    backend: Backend, inputs: Iterator[ViewInput], batch_size: int
) -> Iterator[Instances]:
    """Queue each window before reading the previous one's results, so host and device overlap.

    If `inputs` raises, the results before that point are yielded first.
    """
    previous: Iterable[Instances] = ()
    while True:
        window, error = _read_window(inputs, batch_size * BATCHES_PER_WINDOW)
        current = _launch_window(backend, window, batch_size)
        yield from previous
        if error is not None:
            yield from current
            raise error
        if not window:
            return
        previous = current


def _read_window(
    inputs: Iterator[ViewInput], size: int
) -> tuple[list[ViewInput], Exception | None]:
    window, pixel_count = [], 0
    try:
        for item in itertools.islice(inputs, size):
            window.append(item)
            pixel_count += item.image.size // 3
            if pixel_count > BoundedFutureQueue.MAX_PIXELS:
                break
    except Exception as error:
        return window, error
    return window, None


def _launch_window(
    backend: Backend, window: list[ViewInput], batch_size: int
) -> Iterator[Instances]:
    indices_by_shape = defaultdict(list)
    for index, item in enumerate(window):
        indices_by_shape[backend.get_input_shape(item.view)].append(index)
    slots: dict[int, Any] = {}
    for indices in indices_by_shape.values():
        # Remainders run singly: each new batch size costs a kernel selection and a graph capture.
        end = len(indices) // batch_size * batch_size
        for batch in (*itertools.batched(indices[:end], batch_size), *zip(indices[end:])):
            getters = backend.launch([window[index] for index in batch])
            slots.update(zip(batch, getters, strict=True))
    return (slots.pop(index)() for index in range(len(window)))
