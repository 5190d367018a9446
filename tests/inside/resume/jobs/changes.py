"""Fits that end in the first run, and are run again with one thing changed: `either(first, second)`."""

import contextlib
import pathlib
import sys

import numpy as np
import tensorflow as tf
from common import Lambda, Watch, X, Y, fit, is_first_run, main, net, rows, scenario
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
def contents_of_a_file():
    pathlib.Path("rows.txt").write_text(either("1\n2\n", "1\n3\n"))
    numbers = tf.data.TextLineDataset("rows.txt").map(lambda line: tf.strings.to_number([line]))
    return train(data=numbers.map(lambda x: (x, x)).batch(1))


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
def kernels_of_an_unfinished_fit():
    def crash(epoch, logs):
        if epoch == 1 and is_first_run():
            raise InterruptedError

    for _ in range(either(1, 2)):
        model = net(keras.Input((3,)), optimizer="sgd")
        model.set_weights([np.random.default_rng().normal(size=w.shape) * (w.ndim > 1) for w in model.get_weights()])
        with contextlib.suppress(InterruptedError):
            train(model, epochs=2, callbacks=[Lambda(on_epoch_begin=crash)])


if __name__ == "__main__":
    main()
