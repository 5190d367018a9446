"""Hand-written loops that are stopped on their way."""

import collections
import signal
import threading
import types

import numpy as np
import tensorflow as tf
from common import X, Y, fit_arrays, is_first_run, main, net, note, rows, scenario, stop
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


def stopping_at_3(step):
    note("step", step)
    if step == 3:
        stop()


@scenario
def loop_that_changes_the_scripts_values():
    class Schedule:
        def __init__(self):
            self.calls, self.recent = 0, collections.deque(maxlen=2)

        def advance(self):
            nonlocal advances
            advances += 1
            self.calls += 1
            self.recent.append(self.calls)

    weight, schedule, run, order = tf.Variable(1.0), Schedule(), types.SimpleNamespace(scale=1.0), np.arange(9)
    advances, total, rate, history, first_rows = 0, 0.0, 1.0, collections.defaultdict(list), order[:3]
    for step in tflaunch.steps(6, weight=weight, schedule=schedule):
        schedule.advance()
        run.scale *= 1.3
        np.random.shuffle(order)
        if step == 1:
            rate = np.full(1 << 18, 0.5)
        total += float(weight.assign_add(run.scale * schedule.calls * np.mean(rate)))
        history["rows"].append(first_rows.tolist())
        stopping_at_3(step)
    return total, advances, history, list(schedule.recent), order


@scenario
def loop_whose_handler_sets_a_flag():
    class Flag:
        is_set = False

        def set(self):
            self.is_set = True

    weight, flag = tf.Variable(1.0), Flag()
    signal.signal(signal.SIGTERM, lambda *_: flag.set())
    for step in tflaunch.steps(9, weight=weight):
        weight.assign_add(float(flag.is_set) * (step > 4) + 1)
        stopping_at_3(step)
        if step == 4 and is_first_run():
            stop(signal.SIGUSR1)
    return float(weight)


@scenario
def loop_over_a_compiled_model():
    model, losses = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]), []
    model.compile("adam", "mse")
    for step in tflaunch.steps(6, model=model):
        losses.append(float(model.train_on_batch(X, Y)))
        model.fit(X, Y, verbose=0, shuffle=False)
        stopping_at_3(step)
    return losses, model.get_weights()


@scenario
def loop_that_draws_from_tf_random():
    class Trainer:
        weight = tf.Variable(1.0)

        @tf.function
        def train(self):
            self.weight.assign_add(tf.random.normal([]))

    trainer = Trainer()
    for step in tflaunch.steps(6, weight=trainer.weight):
        trainer.train()
        stopping_at_3(step)
    return float(trainer.weight)


@scenario
def finished_loop_with_state_that_cannot_be_saved():
    weight, run = tf.Variable(1.0), types.SimpleNamespace(lock=None)
    for _ in tflaunch.steps(3, weight=weight):
        run.lock = threading.Lock()
    return run.lock is None, fit_arrays()


def changed():
    """The stopped run has had another value."""
    return 2.0 if is_first_run() else 3.0


@scenario
def finished_loop_with_another_loss():
    model = net(keras.Input((3,)))
    model.compile("sgd", keras.losses.Huber(changed()))
    for _ in tflaunch.steps(2, model=model):
        model.train_on_batch(X, Y)
    return model.get_weights(), stop()


@scenario
def finished_loops_with_other_options():
    class Options:
        def __init__(self):
            self.scale, self.noise = changed(), 0.1

    def noise():
        return options["noise"] + settings.noise

    weights, factor = [tf.Variable(1.0) for _ in range(3)], changed()
    options, settings = {"scale": 1.0, "noise": 0.1}, Options()
    for _ in tflaunch.steps(2, weight=weights[0]):
        weights[0].assign_add(noise() * settings.scale)
    options["scale"], settings.scale = changed(), 1.0
    for _ in tflaunch.steps(2, weight=weights[1]):
        weights[1].assign_add(noise() * options["scale"])
    for _ in tflaunch.steps(2, weight=weights[2]):
        weights[2].assign_add(sum(each * factor for each in (1, 2)))
    return [float(each) for each in weights], stop()


if __name__ == "__main__":
    main()
