"""Fits that are stopped on their way, with each kind of input, state and signal handler."""

import collections
import pathlib
import signal
import sys
import threading
import time

import numpy as np
import tensorflow as tf
from common import Callback, Lambda, Watch, X, Y, fit, fit_arrays, is_first_run, main, net, note, rows, scenario, stop
from tensorflow import keras


def decode(x, y):
    with tf.control_dependencies([tf.numpy_function(lambda x: note("decoded", x.size // 3), [x], [])]):
        return x * 2, tf.identity(y)


@scenario
def arrays_with_validation():
    return fit_arrays(validation_split=0.2)


@scenario
def last_step_of_an_epoch():
    return fit_arrays(validation_data=rows().shuffle(9).batch(8), watch=Watch((1, 5), signal.SIGUSR2))


@scenario
def last_step_of_the_fit():
    return fit_arrays(watch=Watch((2, 5)))


@scenario
def several_steps_in_a_call():
    return fit_arrays(net(steps_per_execution=2), watch=Watch((1, 3)))


@scenario
def decoded_in_the_first_epoch():
    return fit(net(), rows().shuffle(42).map(decode).batch(4), watch=Watch((0, 8)), epochs=2)


@scenario
def decoded_before_the_shuffle():
    return fit(net(), rows().map(decode, tf.data.AUTOTUNE).shuffle(9).batch(8).prefetch(1), watch=Watch((2, 2)))


@scenario
def decoded_by_the_batch():
    return fit(net(), rows().shuffle(42).batch(8).map(decode), watch=Watch((2, 2)))


@scenario
def decoded_and_repeated():
    return fit(net(), rows().shuffle(42).map(decode).batch(8).repeat(), steps_per_epoch=5, watch=Watch((2, 3)))


@scenario
def unknown_length_with_a_cache():
    return fit(net(), rows().shuffle(42).cache().filter(lambda x, y: y[0] < 3).batch(8))


@scenario
def random_augmentation():
    return fit(net(), rows().map(lambda x, y: (x + tf.random.normal([3]), y)).batch(8))


@scenario
def generator():
    def batches():
        while True:
            chosen = np.random.choice(42, 8)
            yield X[chosen], Y[chosen]

    return fit(net(), batches(), steps_per_epoch=4)


@scenario
def sequence_beside_a_callback_that_draws():
    class Shuffled(keras.utils.Sequence):
        def __init__(self):
            super().__init__()
            self.order = np.arange(40)

        def __len__(self):
            return 4

        def __getitem__(self, number):
            return X[self.order[number::4]], Y[self.order[number::4]]

        def on_epoch_end(self):
            np.random.shuffle(self.order)

    draws = Lambda(on_epoch_end=lambda *_: np.random.rand())
    return fit(net(), Shuffled(), validation_data=(X, Y), callbacks=[draws], watch=Watch((2, 1)), shuffle=False)


@scenario
def eager():
    class Eager(keras.layers.Layer):
        def call(self, x):
            return x + 0 * x.numpy().sum()

        def compute_output_shape(self, shape):
            return shape

    return fit_arrays(
        net(keras.Input((3,)), Eager(), run_eagerly=True) if hasattr(keras, "ops") else net(run_eagerly=True)
    )


@scenario
def dropout():
    return fit_arrays(net(keras.layers.Dropout(0.3)))


@scenario
def dropout_with_a_generator():
    if not hasattr(keras, "ops"):
        keras.backend.experimental.enable_tf_random_generator()
    return dropout()


@scenario
def text_in_mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_float16")
    words = keras.layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=2)
    model = net(keras.Input((1,), dtype="string"), words, keras.layers.Embedding(4, 2), keras.layers.Flatten())
    return fit(model, tf.data.Dataset.from_tensor_slices(([["a b"], ["b c"]] * 21, Y)).batch(8))


@scenario
def own_strategy():
    processor = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(processor, [tf.config.LogicalDeviceConfiguration()] * 2)
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = net(keras.Input((3,)))
    history, weights = fit(model, X[:40], Y[:40], batch_size=8)
    # The replicas' running losses are saved as one sum, which rounds in another place.
    return [[round(loss, 3) for loss in history["loss"]], weights]


@scenario
def text_and_outside_variables():
    weight = tf.Variable(1.0, trainable=False)
    model = net()
    model.label, model.labels = tf.Variable("é", trainable=False), tf.Variable(["a", "b"], trainable=False)
    model.compile("adam", lambda y, guess: weight * (y - guess) ** 2)

    def anneal(epoch, logs):
        weight.assign(weight / 2)
        model.label.assign(model.label + "!")

    return fit_arrays(model, callbacks=[Lambda(on_epoch_end=anneal)]), model.label.numpy().decode()


@scenario
def callbacks_with_state():
    class Best:
        loss = 99.0

    class Keeper(Callback):
        def on_train_begin(self, logs=None):
            self.started, self.best, self.recent = time.time(), Best(), collections.deque(maxlen=2)
            self.ticked, self.seen, self.chance = time.time(), set(), np.random.default_rng(1)

        def on_train_batch_end(self, batch, logs=None):
            assert self.started >= began
            self.ticked, self.best.loss = time.time(), min(self.best.loss, logs["loss"] + self.chance.random())
            self.recent.append(batch)
            self.seen.add(round(logs["loss"], 2))
            self.lock = threading.Lock()

    began, keeper = time.time(), Keeper()
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2)
    return fit_arrays(callbacks=[halve, keeper]), keeper.best.loss, list(keeper.recent), sorted(keeper.seen)


@scenario
def long_validation():
    def slowly(batch, logs):
        if batch == 0 and model.optimizer.iterations == 12 and is_first_run():
            stop()
        time.sleep(0.5 * (is_first_run() and int(model.optimizer.iterations) == 12))

    model, slow = net(), Callback()
    slow.on_test_batch_end = slowly
    return fit_arrays(model, validation_data=(X, Y), validation_batch_size=1, callbacks=[slow], watch=Watch(None))


@scenario
def in_a_thread():
    def wait_for_the_handler(batch, logs):
        time.sleep(0.05)

    results, pause = [], Lambda(on_batch_end=wait_for_the_handler)
    thread = threading.Thread(target=lambda: results.append(fit_arrays(callbacks=[pause])))
    thread.start()
    thread.join()
    return results


@scenario
def handler_that_exits():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    return fit_arrays()


@scenario
def handler_that_ends_the_fit_at_once():
    model = net()
    signal.signal(signal.SIGTERM, lambda *_: setattr(model, "stop_training", True))
    return fit_arrays(model)


@scenario
def handler_that_ends_the_fit_after_its_epoch():
    model, warned = net(), []
    signal.signal(signal.SIGUSR1, lambda *_: warned.append(True))
    leave = Lambda(on_epoch_end=lambda *_: setattr(model, "stop_training", bool(warned)))
    return fit_arrays(model, callbacks=[leave], watch=Watch(number=signal.SIGUSR1))


@scenario
def step_that_hangs():
    def hang_in_the_second_epoch(x):
        if is_first_run() and calls.append(1) is None and len(calls) == 9:
            stop()
            time.sleep(1000)
        return x

    class Hanging(keras.layers.Layer):
        def call(self, x):
            return tf.ensure_shape(tf.numpy_function(hang_in_the_second_epoch, [x], x.dtype), x.shape)

    calls = []
    return fit_arrays(net(Hanging(), jit_compile=False), watch=Watch(None))


@scenario
def more_epochs_after_the_best_weights_were_put_back():
    best = keras.callbacks.EarlyStopping("loss", mode="max", patience=9, restore_best_weights=True)
    model = net(optimizer=keras.optimizers.SGD(0.1))
    return fit_arrays(model, callbacks=[best], epochs=2 if is_first_run() else 4, watch=Watch(None))


@scenario
def stopped_early_in_mid_epoch_and_then_another_fit():
    model = net()
    early = Lambda(
        on_batch_end=lambda batch, logs: setattr(model, "stop_training", int(model.optimizer.iterations) == 8)
    )
    data = rows().shuffle(42).batch(8)
    return fit(model, data, callbacks=[early], epochs=9, watch=Watch(None)), fit(model, data)


@scenario
def folds_that_load_their_best_weights_from_one_file():
    scores = []
    for fold in range(2):
        # The highest loss is the first epoch's, so the resumed fold does not write the file again.
        best = keras.callbacks.ModelCheckpoint("best.weights.h5", "loss", 0, True, True, "max")
        fit_arrays(model := net(), callbacks=[best], epochs=2, watch=Watch((1, 2) if fold else None))
        model.load_weights("best.weights.h5")
        scores.append(model.get_weights()[0].tolist())
    return scores


@scenario
def own_backup():
    def crash(epoch, logs):
        if epoch == 2 and is_first_run():
            sys.exit(1)

    backup = keras.callbacks.BackupAndRestore("backup")
    model = net(keras.Input((3,)))
    return fit_arrays(model, callbacks=[backup, Lambda(on_epoch_begin=crash)], watch=Watch(None), shuffle=False)[1]


@scenario
def callback_that_changes_a_variable_outside():
    history = {"loss": []}
    return fit_arrays(callbacks=[Lambda(on_epoch_end=lambda _, logs: history["loss"].append(logs["loss"]))])


@scenario
def older_optimizer_with_a_plateau():
    optimizer = getattr(keras.optimizers, "legacy" if not hasattr(keras, "ops") else "", keras.optimizers).Adam(0.1)
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=9)
    return str(fit_arrays(net(optimizer=optimizer), callbacks=[plateau], epochs=4, watch=Watch((2, 2))))


@scenario
def callback_that_changes_its_sequence():
    class Noisy(keras.utils.Sequence):
        def __init__(self):
            super().__init__()
            self.scale = 1.0

        def __len__(self):
            return 4

        def __getitem__(self, number):
            return X[number:40:4] * self.scale, Y[number:40:4]

        def harden(self):
            self.scale *= 1.5

    class Curriculum(Callback):
        def __init__(self, data):
            super().__init__()
            self.data = data

        def on_epoch_end(self, epoch, logs=None):
            self.data.harden()

    data = Noisy()
    return fit(net(), data, callbacks=[Curriculum(data)], watch=Watch((2, 1)), epochs=4, shuffle=False), data.scale


@scenario
def callback_that_changes_a_variable_of_a_map():
    strength = tf.Variable(1.0, trainable=False)
    ramp = Lambda(on_epoch_end=lambda *_: strength.assign_add(0.5))
    return fit(net(), rows().batch(8).map(lambda x, y: (x * strength, y)), callbacks=[ramp])


@scenario
def callback_that_freezes_a_layer():
    class Freeze(Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                self.model.layers[0].trainable = False
                self.model.make_train_function(force=True)

    return fit_arrays(callbacks=[Freeze()], watch=Watch((2, 2)))


@scenario
def callback_that_changes_what_the_step_has_read():
    def halve(epoch, logs):
        nonlocal scale
        scale /= 2

    model, scale = net(), 1.0
    model.compile("sgd", lambda y, guess: scale * (y - guess) ** 2)
    return fit_arrays(model, callbacks=[Lambda(on_epoch_end=halve)])


@scenario
def two_fits_with_start_times_in_their_callbacks():
    def rate(epoch):
        return 0.1 / (1 + epoch) * (began > 0)

    began, model = time.time(), net()
    callbacks = [keras.callbacks.LearningRateScheduler(rate), keras.callbacks.CSVLogger(f"{began}.csv")]
    return fit_arrays(model, callbacks=callbacks, watch=Watch(None)), fit_arrays(model, callbacks=callbacks)


@scenario
def files_in_a_new_folder_for_each_run():
    (folder := pathlib.Path(f"run-{time.time()}")).mkdir()
    best = keras.callbacks.ModelCheckpoint(f"{folder}/best.weights.h5", "loss", 0, True, True, "max")
    fit_arrays(model := net(), callbacks=[best, keras.callbacks.CSVLogger(folder / "log.csv")])
    model.load_weights(f"{folder}/best.weights.h5")
    return model.get_weights(), (folder / "log.csv").read_text()


if __name__ == "__main__":
    main()
