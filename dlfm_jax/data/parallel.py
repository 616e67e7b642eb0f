"""Processing the items of a stream in threads, with bounded read-ahead."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

_WORKER_COUNT = min(os.process_cpu_count() or 1, 4)


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Apply a function to each item in a thread pool.

    Unlike `Executor.map`, this reads only one item ahead for each worker, so memory does not grow with the stream.

    Args:
        function: The function. It runs in parallel only while it releases the GIL.
        items: Its arguments, which the calling thread iterates.

    Yields:
        The results, in the order of `items`.
    """
    with ThreadPoolExecutor(_WORKER_COUNT) as executor:
        futures: deque[Future[Result]] = deque()
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > _WORKER_COUNT:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def iterate_in_background[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Produce each item in another thread while the caller processes the previous one.

    Args:
        items: An iterator that never yields None.

    Yields:
        The items, in order.
    """
    with ThreadPoolExecutor(1) as executor:
        next_item = executor.submit(next, items, None)
        while (item := next_item.result()) is not None:
            next_item = executor.submit(next, items, None)
            yield item
