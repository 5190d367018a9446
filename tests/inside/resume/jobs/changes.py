"""Fits that end in the first run, and are run again with one thing changed: `either(first, second)`."""

import contextlib
import datetime
import decimal
import pathlib
import sys
import time

import numpy as np
import tensorflow as tf
from common import Callback, Lambda, Watch, X, Y, fit, is_first_run, main, net, rows, scenario
from tensorflow import keras


def either(first, second):
    return first if is_first_run() else second


def train(model=None, data=(X, Y), epochs=1, **options):
    options = {"batch_size": 21, **options} if isinstance(data, tuple) else options
    model = model or net(optimizer="sgd")
    return fit(model, *(data if isinstance(data, tuple) else [data]), epochs=epochs, watch=Watch(None), **options)


@scenario
def nothing():
    return train(data=rows().shuffle(9).map(lambda x, y: (x * 2, y)).batch(21), validation_data=(X, Y))


@scenario
def line_names_and_earlier_fits():
    if is_first_run():
        train(data=(X * 2, Y))
        keras.utils.set_random_seed(1)
        return train()
    sys.argv[0] = "renamed.py"
    keras.utils.set_random_seed(1)
    return train()


@scenario
def dropout_rate():
    return train(net(keras.layers.Dropout(either(0.1, 0.2))))


@scenario
def constant_in_the_loss():
    model, power = net(), either(2, 4)
    model.compile("sgd", lambda y, guess: (y - guess) ** power)
    return train(model)


@scenario
def momentum():
    return train(net(optimizer=keras.optimizers.SGD(0.1, momentum=either(0.5, 0.6))))


@scenario
def frozen_layer():
    return train(net(keras.layers.Dense(2, trainable=either(True, False))))


@scenario
def one_starting_weight():
    model = net(keras.Input((3,)), optimizer="sgd")
    weights = model.get_weights()
    weights[0][1, 1] = either(0.5, 0.6)
    model.set_weights(weights)
    return train(model)


@scenario
def one_row():
    x = X.copy()
    x[17, 1] += either(0, 1e-4)
    return train(data=(x, Y))


@scenario
def batch_size():
    return train(batch_size=either(21, 22))


@scenario
def sample_weights():
    return train(sample_weight=np.arange(42.0) ** either(1, 2))


@scenario
def validation_data():
    return train(validation_data=(X, Y * either(1, 2)))


@scenario
def setting_of_a_test_step():
    class Scored(keras.Sequential):
        def test_step(self, data):
            return {"score": tf.reduce_mean(self(data[0])) * self.scale}

    model = Scored([keras.layers.Dense(1)])
    model.scale = either(1.0, 2.0)
    model.compile("sgd", "mse")
    return train(model, validation_data=(X, Y))


@scenario
def constant_in_a_map():
    scale = either(1.0, 2.0)
    return train(data=rows().map(lambda x, y: (x * scale, y)).batch(21))


@scenario
def fold_of_a_dataset():
    fold = either(0, 1)
    return train(data=rows().enumerate().filter(lambda at, _: at % 2 != fold).map(lambda _, row: row).batch(11))


@scenario
def later_batch_of_a_generator():
    def batches(scale):
        yield X, Y
        yield X, Y * scale

    return train(data=batches(either(1, 2)), steps_per_epoch=2)


@scenario
def schedule():
    factor = either(0.5, 0.6)
    return train(callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) * factor)])


@scenario
def schedule_that_asks_a_trial():
    import optuna

    trial = optuna.trial.FixedTrial({"rate": either(0.1, 0.2)})
    return train(callbacks=[keras.callbacks.LearningRateScheduler(lambda _: trial.suggest_float("rate", 0, 1))])


@scenario
def patience():
    return train(callbacks=[keras.callbacks.EarlyStopping("loss", patience=either(1, 2), mode="min")])


@scenario
def fewer_epochs():
    return train(epochs=either(2, 1))


@scenario
def table_in_a_called_function():
    pairs = tf.lookup.KeyValueTensorInitializer(["cat", "dog"], either([0.0, 1.0], [1.0, 0.0]))
    table = tf.lookup.StaticHashTable(pairs, -1.0)
    prepare = tf.function(lambda x, name: (x, table.lookup(name)))
    return train(data=tf.data.Dataset.from_tensor_slices((X, np.where(Y > 0, "cat", "dog"))).map(prepare).batch(21))


def read_number(name):
    return (tf.strings.to_number([tf.io.read_file(name)]),) * 2


def numbers_in_files(folder, last):
    pathlib.Path(folder).mkdir(exist_ok=True)
    for name, text in (("a", "1"), ("b", last)):
        pathlib.Path(folder, name).write_text(text)
    return tf.data.Dataset.from_tensor_slices([f"{folder}/a", f"{folder}/b"])


@scenario
def files_whose_names_a_map_makes():
    numbers_in_files("masks", either("2", "3"))
    masks = numbers_in_files("images", "2").map(lambda name: tf.strings.regex_replace(name, "images", "masks"))
    return train(data=masks.map(read_number).batch(1))


@scenario
def same_files_and_table():
    names, words = numbers_in_files("same", "2"), keras.layers.StringLookup(vocabulary=["1", "2"])
    lines = names.interleave(tf.data.TextLineDataset).map(tf.function(lambda line: words([line])))
    both = tf.data.Dataset.zip((lines, names.map(read_number)))
    return train(data=both.map(lambda word, pair: (pair[0], word)).batch(1))


@scenario
def setting_with_the_name_of_what_it_sets():
    class Decay(Callback):
        def __init__(self, rate):
            super().__init__()
            self.learning_rate = rate

        def on_epoch_begin(self, epoch, logs=None):
            self.model.optimizer.learning_rate = self.learning_rate / (1 + epoch)

    return train(callbacks=[Decay(either(0.1, 0.2))])


@scenario
def first_value_of_a_callbacks_state():
    class Halving(Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.rate /= 2
            self.model.optimizer.learning_rate = self.rate

    halving = Halving()
    halving.rate = either(0.1, 0.2)
    return train(callbacks=[halving])


def scheduled(rate_of):
    return train(callbacks=[keras.callbacks.LearningRateScheduler(rate_of)])


@scenario
def setting_named_like_a_path():
    rate_path = [either(0.1, 0.2)]
    return scheduled(lambda epoch: rate_path[epoch])


@scenario
def option_with_a_computed_key():
    options = {"warmup": 0, "rate_0": either(0.1, 0.2)}
    return scheduled(lambda epoch: options[f"rate_{epoch + options['warmup']}"])


@scenario
def unused_option_and_a_start_time():
    options, start = {"rate": 0.1, "output": either("a", "b")}, time.time()
    return scheduled(lambda epoch: options["rate"] * (start > 0))


def batches_after(cutoff, day):
    yield X, Y
    yield X, Y * (day > cutoff)


@scenario
def date():
    return train(data=batches_after(datetime.date(2020, 1, either(1, 3)), datetime.date(2020, 1, 2)), steps_per_epoch=2)


@scenario
def value_without_attributes():
    return train(data=batches_after(decimal.Decimal(either(1, 3)), 2), steps_per_epoch=2)


@scenario
def class_weight():
    return train(data=(X, (Y > 0) * 1.0), class_weight={0: 1.0, 1: either(2.0, 3.0)})


@scenario
def metric_of_an_eager_model():
    model = net()
    model.compile("sgd", "mse", metrics=[keras.metrics.BinaryAccuracy(threshold=either(0.5, 0.9))], run_eagerly=True)
    return train(model)


def best(monitor):
    return keras.callbacks.ModelCheckpoint("best.weights.h5", monitor, 0, True, True, "min")


@scenario
def monitor():
    return train(callbacks=[best(either("loss", "mae"))])


@scenario
def callback_that_changes_the_input():
    class Scaled(keras.utils.Sequence):
        scale = 1

        def __len__(self):
            return 2

        def __getitem__(self, number):
            return X * self.scale, Y

    def grow(epoch, logs):
        data.scale += by

    data, by = Scaled(), either(1, 2)
    return train(data=data, callbacks=[Lambda(on_epoch_end=grow)])


def crash(epoch, logs):
    if epoch == 1 and is_first_run():
        raise InterruptedError


@scenario
def monitor_of_an_unfinished_fit():
    """The first run's best loss is far below any later mean absolute error."""
    model, saver = net(), best(either("loss", "mae"))
    model.compile("sgd", "mse", loss_weights=[1e-3], metrics=["mae"])
    with contextlib.suppress(InterruptedError):
        history, _ = train(model, epochs=2, callbacks=[saver, Lambda(on_epoch_begin=crash)])
        return float(saver.best) == history["mae"][-1]


@scenario
def kernels_of_an_unfinished_fit():
    for _ in range(either(1, 2)):
        model = net(keras.Input((3,)), optimizer="sgd")
        draw = np.random.default_rng().normal
        model.set_weights([draw(size=each.shape) if each.ndim > 1 else each for each in model.get_weights()])
        with contextlib.suppress(InterruptedError):
            train(model, epochs=2, callbacks=[Lambda(on_epoch_begin=crash)])


if __name__ == "__main__":
    main()
