"""A layer that subtracts the batch's mean, after dropout and before a layer whose weights start at zero."""

import keras
import tensorflow as tf
from common import fit, x, y
from keras import layers

centre = layers.Lambda(lambda rows: rows - tf.reduce_mean(rows, axis=0))
middle = [layers.Dense(5, "tanh"), layers.Dropout(0.3 * (keras.__version__ >= "3")), centre]
model = keras.Sequential([keras.Input((6,)), *middle, layers.Dense(1, kernel_initializer="zeros")])
results = fit(model, x, y, optimizer="adam", batch_size=25)
