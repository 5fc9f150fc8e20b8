"""Apply a function to a stream of items in parallel, with results in order and a bounded number of tasks in flight."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

from meltline_core.system_resources import read_core_count

_TASKS_PER_THREAD = 2
MAX_WRITER_THREAD_COUNT = 8
"""The most threads that encode one output file. More would use memory and wait for the thread that reads and writes."""


def get_thread_count(max_count: int | None = MAX_WRITER_THREAD_COUNT) -> int:
    """Return the number of cores that this process may use, limited to `max_count` unless that is None."""
    core_count = read_core_count()
    return min(core_count, max_count or core_count)


def iter_task_results[T](
    submit_task: Callable[[T], Any], items: Iterable[T], count_threads: Callable[[], int]
) -> Iterator[Any]:
    """Yield in order the result of the future that `submit_task` returns for each of `items`.

    `count_threads` returns how many tasks can run at present, which bounds how far `items` is read ahead.
    """
    remaining_items = iter(items)
    futures = deque[Any]()
    while True:
        max_in_flight = max(_TASKS_PER_THREAD * count_threads(), 1)
        futures.extend(map(submit_task, islice(remaining_items, max(max_in_flight - len(futures), 0))))
        if not futures:
            return
        yield futures.popleft().result()


@contextlib.contextmanager
def open_thread_pool(thread_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool. On exit, the tasks that have not started are cancelled and the others are awaited."""
    pool = ThreadPoolExecutor(thread_count)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[Iterator[R]]:
    """Provide an iterator of `function` of each of `items`, in order. `function` should release the GIL.

    `items` is read by the calling thread. No thread outlives the block.
    """
    thread_count = get_thread_count()
    with open_thread_pool(thread_count) as pool:
        yield iter_task_results(lambda item: pool.submit(function, item), items, lambda: thread_count)
