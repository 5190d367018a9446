"""Hand-written loops that are stopped on their way."""

import collections
import datetime
import inspect
import signal
import threading
import time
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
def loop_that_takes_several_items_in_a_step():
    numbers = (number for number in range(99))
    doubles, beside = map((2).__mul__, numbers), (number for number in range(99))
    weight, seen = tf.Variable(1.0), []
    for step, number in zip(tflaunch.steps(6, weight=weight), beside):  # noqa: B905
        seen += [number, *(next(doubles) for _ in range(1 + step % 3))]
        note("step", step)
        if step == 3:
            stop()
    return seen, type(doubles).__name__, next(numbers)


@scenario
def loop_whose_generators_feed_one_another():
    def pairs():
        while True:
            yield next(a_source), next(z_source)

    a_source, z_source = (number for number in range(99)), map(abs, range(99))
    batches, weight, seen = pairs(), tf.Variable(1.0), []
    for step in tflaunch.steps(6, weight=weight):
        seen += [*next(batches), *next(batches), inspect.isgenerator(batches)]
        note("step", step)
        if step == 3:
            stop()
    return seen


@scenario
def loop_that_shares_random_numbers_with_its_generator():
    batches = (row for _ in range(9) for row in np.random.permutation(100).reshape(4, 25))
    weight, seen = tf.Variable(1.0), []
    for step in tflaunch.steps(8, weight=weight):
        seen.append(float(next(batches)[0] + np.random.rand()))
        note("step", step)
        if step == 5:
            stop()
    return seen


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
    return run.lock.locked(), fit_arrays()


@scenario
def loop_whose_position_is_a_time():
    start = int(time.time()) // 86400 * 86400
    cursor, total = start, tf.Variable(0)
    for step in tflaunch.steps(10, total=total):
        total.assign_add((cursor - start) // 3600)
        cursor += 3600
        stopping_at_3(step)
    return int(total)


Sample = collections.namedtuple("Sample", "step value")


@scenario
def loop_with_a_scaler_a_large_array_and_objects():
    from sklearn.preprocessing import StandardScaler

    scaler, visits, samples, rarely_used = StandardScaler(), np.zeros(3_000_000), [], iter(range(9))
    words, last = collections.Counter(), None
    for step in tflaunch.steps(6):
        scaler.partial_fit(X[step::6])
        visits[step * 7 + 1] += next(rarely_used) + 1 if step % 3 == 0 else 1
        samples.append(Sample(step, tf.constant(step)))
        words[step % 2] += 1
        last = (last or datetime.date(2020, 1, 1)) + datetime.timedelta(days=1)
        stopping_at_3(step)
    values = [int(each.value + each.step) for each in samples]
    return scaler.mean_, visits.nonzero()[0], values, words.most_common(), str(last), next(rarely_used)


@scenario
def loop_that_changes_what_its_trace_has_read():
    weight, rate = tf.Variable(1.0), 1.0

    @tf.function
    def train():
        weight.assign_add(rate)

    for step in tflaunch.steps(8, weight=weight):
        train()
        rate /= 2
        stopping_at_3(step)
    return float(weight), rate


@scenario
def loop_that_draws_with_a_seed():
    weight = tf.Variable(1.0)
    for step in tflaunch.steps(6, weight=weight):
        weight.assign_add(tf.random.normal([], seed=1))
        stopping_at_3(step)
    return float(weight)


@scenario
def loop_that_makes_generators_without_a_seed():
    draws = set()
    for step in tflaunch.steps(8):
        draws.add(np.random.default_rng().random())
        stopping_at_3(step)
    return len(draws)


@scenario
def loop_over_epochs():
    shuffled, seen = rows().shuffle(42), []
    batched = shuffled.batch(21)
    for epoch in tflaunch.steps(6):
        seen += [float(y[0, 0]) for _, y in batched] + [float(y[0]) for _, y in shuffled.take(1)]
        stopping_at_3(epoch)
    return seen


if __name__ == "__main__":
    main()
