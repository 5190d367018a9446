"""Hand-written loops that are stopped on their way."""

import numpy as np
import tensorflow as tf
from common import X, Y, fit_arrays, main, net, note, rows, scenario, stop
from tensorflow import keras

import tflaunch


def tape_loop(model, batches):
    optimizer, losses, mean = keras.optimizers.Adam(0.1), [], keras.metrics.Mean()

    @tf.function
    def train(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))  # noqa: B905
        mean.update_state(loss)
        return loss

    for step in tflaunch.steps(12, model=model, optimizer=optimizer, losses=losses):
        losses.append(float(train(*next(batches))))
        note("step", step)
        if step == 7:
            stop()
    return losses, float(mean.result()), [weight.tolist() for weight in model.get_weights()]


@scenario
def loop_over_a_dataset():
    return tape_loop(net(keras.Input((3,))), iter(rows().shuffle(42).batch(8).repeat()))


@scenario
def loop_over_a_generator_with_an_unbuilt_model():
    chosen = (np.random.choice(42, 8) for _ in range(99))
    return tape_loop(net(), ((X[each], Y[each]) for each in chosen))


@scenario
def loop_without_steps():
    weight = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        loss = weight**2
    return float(tape.gradient(loss, weight))


@scenario
def finished_loop_whose_last_values_are_used():
    weight = tf.Variable(1.0)
    for step in tflaunch.steps(2, 8, 2, weight=weight):
        loss = weight.assign_add(np.random.rand()) ** 2
        note("step", step)
    return step, float(loss.numpy()), fit_arrays()


@scenario
def finished_loop_with_a_running_total():
    weight, total = tf.Variable(1.0), 0.0
    for _ in tflaunch.steps(3, weight=weight):
        total += float(weight.assign_add(1.0))
    return total, fit_arrays()


@scenario
def loop_that_ends_with_a_break():
    weight = tf.Variable(1.0)
    for step in tflaunch.steps(99, weight=weight):
        weight.assign(weight * 2)
        note("step", step)
        if step == 2:
            stop()
        if weight > 50:
            break
    return float(weight)


if __name__ == "__main__":
    main()
