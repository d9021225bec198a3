import threading

import pytest

from gpufleet.parallel import in_parallel


def test_parallel_calls_overlap_and_all_end_before_an_error():
    together, ended = threading.Barrier(3, timeout=10), []

    def work(item):
        together.wait()
        ended.append(1 / item)

    with pytest.raises(ZeroDivisionError):
        in_parallel(work, [0, 1, 2])
    assert sorted(ended) == [0.5, 1]
