"""What keeps a model on one device, and what its step needs on several."""

import keras
import pytest
import tensorflow as tf

from tflaunch.inside.compat import tensorflow as compat
from tflaunch.inside.compat.keras3 import Keras3Model
from tflaunch.inside.compat.model import Mode
from tflaunch.inside.replicas import safety, tracing
from tflaunch.inside.replicas.batches import Batch
from tflaunch.inside.replicas.distribution import summary_of


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


class Counter(keras.layers.Layer):
    def __init__(self, **options):
        super().__init__()
        self.count = self.add_weight((), "zeros", trainable=False, **options)

    def call(self, rows):
        self.count.assign_add(1)
        return rows


class Penalty(keras.layers.Layer):
    def call(self, rows):
        self.add_loss(keras.ops.mean(rows))
        return rows


def adapted(*middle, kind=keras.Sequential, loss="mse", **compiled):
    model = kind([keras.Input((2,)), keras.layers.Dense(2), *middle])
    model.compile("sgd", loss, **compiled)
    return Keras3Model(model)


def traced(adapter):
    graph = tracing.one_device_graph(adapter, Mode.TRAIN, Batch((tf.ones((4, 2)), tf.ones((4, 2)))))
    first = adapter.storage(adapter.model.weights[0]).device
    return list(safety.after_tracing(adapter, graph, compat.written_variables(graph), first))


def test_own_code_is_a_doubt_and_running_eagerly_is_certain():
    assert list(safety.before_tracing(adapted())) == []
    assert [each.doubt for each in safety.before_tracing(adapted(kind=OwnStep))] == [True]
    assert [each.doubt for each in safety.before_tracing(adapted(kind=OwnStep, run_eagerly=True))] == [False, True]


@pytest.mark.parametrize(
    ("layer", "causes"),
    [
        (keras.layers.BatchNormalization, []),
        (lambda: Counter(aggregation="sum"), []),
        (Counter, ["declares no aggregation"]),
        (Penalty, ["may be a mean or a sum"]),
    ],
)
def test_the_trace_shows_state_that_replicas_could_not_merge(layer, causes):
    obstacles = traced(adapted(layer()))
    assert all(cause in each.cause and each.doubt for cause, each in zip(causes, obstacles, strict=True))


@pytest.mark.parametrize(
    ("compiled", "whole"),
    [
        ({"metrics": ["mae"]}, False),
        ({"loss": keras.losses.Huber()}, False),
        ({"loss": keras.losses.Dice()}, True),
        ({"loss": keras.losses.MeanSquaredError(reduction="sum")}, True),
        ({"loss": lambda true, predicted: keras.ops.mean(true - predicted)}, True),
        ({"metrics": [lambda true, predicted: keras.ops.max(predicted)]}, True),
    ],
)
def test_only_kerass_row_by_row_losses_and_metrics_do_without_the_whole_batch(compiled, whole):
    adapter = adapted(**compiled)
    traced(adapter)
    assert safety.needs_whole_batch(adapter) is whole


def test_layers_that_act_per_replica():
    layers = keras.layers
    quiet = (
        layers.Dropout(0.0),
        layers.BatchNormalization(synchronized=True),
        layers.BatchNormalization(trainable=False),
    )
    assert safety.per_replica_layers(adapted(*quiet)) == []
    noisy = layers.GaussianNoise(1.0), layers.BatchNormalization()
    assert safety.per_replica_layers(adapted(*noisy)) == ["BatchNormalization", "GaussianNoise"]


def test_a_metric_that_a_layer_updates_is_named():
    class Watcher(Penalty):
        def __init__(self):
            super().__init__()
            self.mean = keras.metrics.Mean(name="activity")

    assert safety.metrics_fed_by_layers(adapted(adapted(metrics=["mae"]).model, metrics=["mae"])) == []
    assert safety.metrics_fed_by_layers(adapted(Watcher())) == ["activity"]


def test_an_error_is_summed_up_by_its_cause():
    error = ValueError(
        "Exception encountered when calling Reshape.call().\n\n\x1b[1mCannot reshape\x1b[0m\n\nArguments"
    )
    assert summary_of(error) == "ValueError: Cannot reshape"
