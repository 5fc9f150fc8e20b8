"""The ordered, bounded map in threads."""

import itertools
import threading

import pytest

from meltline_core.parallel import map_in_threads


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 2)


def test_results_are_in_order_when_a_later_task_ends_first():
    second_has_ended = threading.Event()

    def double_number(number):
        if number == 0:
            assert second_has_ended.wait(30)
        second_has_ended.set()
        return 2 * number

    with map_in_threads(double_number, range(20)) as results:
        assert list(results) == list(range(0, 40, 2))


def test_read_ahead_is_bounded_and_an_error_ends_the_threads():
    numbers = itertools.count()
    threads = set()

    def invert_number(number):
        threads.add(threading.current_thread())
        return 1 / (number - 10)

    with pytest.raises(ZeroDivisionError), map_in_threads(invert_number, numbers) as results:
        list(results)
    assert next(numbers) <= 14
    assert not any(thread.is_alive() for thread in threads)
