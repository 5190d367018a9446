"""Cutting a batch into the replicas' pieces."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from tflaunch.inside.replicas import batches
from tflaunch.inside.replicas.batches import Batch


@pytest.mark.parametrize(("rows", "replicas"), [(8, 2), (11, 2), (7, 3), (3, 3)])
def test_the_pieces_hold_each_row_once_and_weigh_by_their_rows(rows, replicas):
    dense = tf.range(1, rows + 1)[:, None]
    batch = ({"dense": dense, "sparse": tf.sparse.from_dense(dense)}, None)
    group = SimpleNamespace(replicas=replicas, devices=["CPU:0"] * replicas, first=0)
    pieces = [batches.piece_of(group, batches.scatter(group, batch), replica) for replica in range(replicas)]
    inputs = [piece.data[0] for piece in pieces]
    np.testing.assert_array_equal(tf.concat([each["dense"] for each in inputs], 0), dense)
    np.testing.assert_array_equal(tf.concat([tf.sparse.to_dense(each["sparse"]) for each in inputs], 0), dense)
    assert [float(piece.share) for piece in pieces] == pytest.approx([len(each["dense"]) / rows for each in inputs])


def test_rows_are_known_only_where_the_parts_agree():
    four = tf.ones((4, 2))
    assert [Batch((four, other)).rows for other in (four, None, tf.ones(3), tf.ones(()))] == [4, 4, None, None]


def test_the_fingerprint_is_of_the_targets_where_there_are_some():
    ones, zeros = tf.ones(2), tf.zeros(2)
    assert batches.fingerprint((ones, ones)) == batches.fingerprint((zeros, ones)) != batches.fingerprint((ones, zeros))
    assert batches.fingerprint((ones,)) != batches.fingerprint((zeros,))
