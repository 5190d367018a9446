"""The data format of checkpoints and of what workers send each other."""

import ml_dtypes
import numpy as np
import pytest

from tflaunch.inside import snapshot


@pytest.mark.parametrize(
    "value",
    [
        {1: (2, [3.5, None]), "dict": {"array": "text"}, (0, 1): True},
        [float("inf"), np.float32(0.1), np.int64(7), np.bool_(True)],
        [np.arange(6).reshape(2, 3).T, np.zeros((0, 2), "float16"), np.array(["a", "bc"]), np.array(1.5)],
        np.ones(2, ml_dtypes.bfloat16),
    ],
    ids=["containers", "scalars", "arrays", "bfloat16"],
)
def test_data_comes_back_with_its_types(value):
    assert snapshot.is_plain(value)
    assert repr(snapshot.from_bytes(snapshot.to_bytes(value))) == repr(value)


def test_what_cannot_come_back_is_not_plain():
    endless = []
    endless.append(endless)
    assert not any(map(snapshot.is_plain, [endless, {"a": object()}, np.array([None]), {1}, print]))
