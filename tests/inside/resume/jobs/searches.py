"""A seeded search or k-fold loop: searches.py KIND. It prints a line for each step, and then each trial's score."""

import itertools
import json
import os
import posix
import signal
import sys
import time

import keras
import numpy as np
import tensorflow as tf

X = np.random.default_rng(0).normal(size=(48, 3)).astype("float32")
Y = np.sin(X.sum(axis=1, keepdims=True))
ARRAYS = {"x": X[:32], "y": Y[:32], "validation_data": (X[32:], Y[32:])}
STEPS, MODELS = itertools.count(1), itertools.count(1)


class Progress(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        print("step", flush=True)
        if b"%d" % next(STEPS) == posix.environ.get(b"STOP_AT"):
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.01)


def options(*callbacks):
    return {"epochs": 3, "verbose": 0, "callbacks": [*callbacks, Progress()]}


def build(dropout=0.1, seeds=True):
    """All trials have the same line, shapes, learning rate and starting weights."""
    if b"%d" % next(MODELS) == posix.environ.get(b"STOP_AT_MODEL"):
        os.kill(os.getpid(), signal.SIGTERM)
    if seeds:
        keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4, "tanh"), keras.layers.Dropout(dropout), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse")
    return model


def tuner(seeds=True):
    """It keeps its own record, and so passes over the trials that it has done."""
    import keras_tuner

    search = keras_tuner.RandomSearch(
        lambda hp: build(hp.Float("dropout", 0, 0.8), seeds), "val_loss", max_trials=4, seed=1, directory="tuner"
    )
    search._configure_tensorboard_dir = lambda *_: None  # It imports TensorBoard, which TensorFlow no longer brings.
    search.search(**ARRAYS, batch_size=8, **options())
    trials = sorted(search.oracle.trials.items())
    kept = [search.load_model(trial).evaluate(X, Y, verbose=0) for _, trial in trials]
    return [[trial.hyperparameters.values, trial.score] for _, trial in trials], kept


def tuner_seeded_once():
    keras.utils.set_random_seed(0)
    return tuner(seeds=False)


def optuna_in_memory():
    """Every trial comes again, and the pruner needs the earlier ones' scores of each epoch."""
    import optuna

    def objective(trial):
        def report(epoch, logs):
            trial.report(logs["val_loss"], epoch)
            if trial.should_prune():
                raise optuna.TrialPruned

        model, pruning = (
            build(trial.suggest_float("dropout", 0, 0.8)),
            keras.callbacks.LambdaCallback(on_epoch_end=report),
        )
        return model.fit(**ARRAYS, batch_size=8, **options(pruning)).history["val_loss"][-1]

    pruner = optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=1)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=1), pruner=pruner)
    study.optimize(objective, n_trials=5)
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    return [[trial.params, trial.state.name, trial.value, trial.intermediate_values] for trial in study.trials]


def optuna_in_a_file():
    """Finished trials do not come again, and the one that was stopped need not come next."""
    import optuna

    def objective(trial):
        model, rows = build(trial.suggest_float("dropout", 0, 1)), trial.suggest_int("batch", 1, 8)
        return model.fit(**ARRAYS, batch_size=rows, **options()).history["val_loss"][-1]

    grid = optuna.samplers.GridSampler({"dropout": [0.1, 0.5], "batch": [7, 8]}, seed=1)
    study = optuna.create_study(storage="sqlite:///study.db", study_name="s", sampler=grid, load_if_exists=True)
    while len({str(trial.params) for trial in study.trials if trial.value is not None}) < 4:
        study.optimize(objective, n_trials=1)
    return sorted({(*sorted(trial.params.values()), trial.value) for trial in study.trials if trial.value is not None})


def folds(fit):
    from sklearn.model_selection import KFold

    scores = []
    for train, test in KFold(4, shuffle=True, random_state=0).split(X):
        history = fit(model := build(), train).history
        scores.append([history, model.evaluate(X[test], Y[test], verbose=0)])
    return scores


def folds_of_arrays():
    return folds(lambda model, rows: model.fit(X[rows], Y[rows], batch_size=9, **options()))


def folds_of_a_dataset():
    def dataset(rows):
        numbers = tf.data.Dataset.from_tensor_slices(rows).shuffle(len(rows))
        return numbers.map(lambda row: (tf.gather(X, row), tf.gather(Y, row))).batch(9)

    return folds(lambda model, rows: model.fit(dataset(rows), shuffle=False, **options()))


print(json.dumps({"scores": globals()[sys.argv[1]]()}))
