"""Threads that finish the urgent half of each step first."""

import threading

import pytest

from ggtools.pipeline.crew import Crew


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_first_halves_end_with_run_and_few_second_halves_wait(threads):
    first = []
    second = []

    def step(number):
        first.append(number)
        return lambda: second.append(number)

    with Crew(threads) as crew:
        for start in range(0, 2000, 100):
            crew.run([lambda n=n: step(n) for n in range(start, start + 100)])
            assert len(first) == start + 100
            assert len(first) - len(second) <= 4 * (threads - 1)
    assert sorted(second) == list(range(2000))


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("half", ["first", "second"])
def test_a_failure_reaches_the_caller_and_leaves_no_thread(threads, half):
    def work(number, which):
        if (number, which) == (37, half):
            raise OSError("disk full")
        return lambda: work(number, "second")

    before = threading.active_count()
    with pytest.raises(OSError, match="disk full"), Crew(threads) as crew:
        crew.run([lambda n=n: work(n, "first") for n in range(50)])
    assert threading.active_count() == before
