"""What keeps a model on one device, and what its step needs on several."""

import keras
import pytest
import tensorflow as tf

from tflaunch.inside.compat.keras3 import Keras3Model
from tflaunch.inside.compat.model import Mode
from tflaunch.inside.replicas import batch_norm, safety, tracing, whole_batch
from tflaunch.inside.replicas.batches import Batch
from tflaunch.inside.replicas.failures import summary_of


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


def adapted(*middle, kind=keras.Sequential, loss="mse", **compiled):
    model = kind([keras.Input((2,)), keras.layers.Dense(2), *middle])
    model.compile("sgd", loss, **compiled)
    return Keras3Model(model)


def traced(adapter):
    tracing.one_device_graph(adapter, Mode.TRAIN, Batch((tf.ones((4, 2)), tf.ones((4, 2)))))
    return adapter


def test_an_own_step_is_left_to_the_check_and_running_eagerly_is_not():
    assert list(safety.before_tracing(adapted(kind=OwnStep), Mode.TRAIN)) == []
    (obstacle,) = safety.before_tracing(adapted(run_eagerly=True), Mode.TRAIN)
    assert "runs eagerly" in obstacle.cause


@pytest.mark.parametrize(
    ("model", "is_own"),
    [
        (lambda: adapted(keras.layers.BatchNormalization(), metrics=["mae"]), False),
        (lambda: adapted(kind=OwnStep), True),
        (lambda: adapted(keras.layers.Lambda(lambda rows: rows)), True),
        (lambda: adapted(loss=lambda true, predicted: true - predicted), True),
    ],
)
def test_which_steps_have_the_scripts_own_code(model, is_own):
    assert safety.has_own_code(traced(model()), Mode.TRAIN) is is_own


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
    assert whole_batch.ways(traced(adapted(**compiled)), Mode.TRAIN)[0] is whole


def test_layers_that_draw_noise():
    layers = keras.layers
    assert safety.noisy_layers(adapted(layers.Dropout(0.0), layers.GaussianNoise(1.0))) == ["GaussianNoise"]


@pytest.mark.parametrize(
    ("choice", "rows", "together"),
    [("auto", 255, True), ("auto", 256, False), ("synchronized", 1024, True), ("per_replica", 8, False)],
)
def test_when_batch_norm_is_synchronized_on_eight_replicas(choice, rows, together):
    assert batch_norm.is_synchronized(choice, rows, 8) is together


def test_an_error_is_summed_up_by_its_cause():
    error = ValueError(
        "Exception encountered when calling Reshape.call().\n\n\x1b[1mCannot reshape\x1b[0m\n\nArguments"
    )
    assert summary_of(error) == "ValueError: Cannot reshape"
