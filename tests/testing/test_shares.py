from collections import Counter

import pytest

from tflaunch.protocol.handoff import Handoff
from tflaunch.testing import shares


def plan(gpus, total=16000, limit=None, **more):
    uuids = [f"GPU-{index}" for index in range(gpus)]
    return Handoff(uuids, dict.fromkeys(uuids, total), dict.fromkeys(uuids, limit) if limit else {}, **more)


@pytest.mark.parametrize("limit", [None, 4000])
def test_workers_get_equal_shares_that_fit_together(limit):
    for gpus in range(1, 9):
        for workers in range(1, 33):
            made = shares.for_workers(plan(gpus, limit=limit), workers)
            assert len(made) == workers
            assert {len(each.uuids) for each in made} == {max(1, gpus // workers)}
            assert len({tuple(each.limits_mib.values()) for each in made}) == 1
            taken = Counter()
            for each in made:
                taken.update({uuid: each.limits_mib.get(uuid, 16000) for uuid in each.uuids})
            assert max(taken.values()) <= (limit or 16000)
            assert len(taken) > gpus - workers


def test_workers_that_share_a_gpu_leave_room_for_their_contexts():
    assert [each.limits_mib for each in shares.for_workers(plan(1), 2)] == [{"GPU-0": 7400}] * 2


@pytest.mark.parametrize(
    ("whole", "count"),
    [
        (plan(4), 4),
        (plan(1, limit=100, split=2), 2),
        (plan(0), 0),
        (plan(0, cpu_devices=3), 3),
        (plan(1, cpu_devices=3), 1),
    ],
)
def test_logical_devices_count(whole, count):
    assert shares.device_count(whole) == count


@pytest.mark.parametrize("whole", [plan(4), plan(2, limit=100, split=2), plan(0, cpu_devices=4)])
def test_a_test_gets_as_many_as_it_asks_for(whole):
    assert shares.device_count(shares.for_count(whole, 2)) == 2
    assert shares.device_count(shares.for_count(whole, 4)) == 4
