"""A layer that mixes rows. In the first batch both halves hold the same maximum, so only smaller pieces show it."""

import keras
import tensorflow as tf
from common import fit, x, y
from keras import layers

rows = x.copy()
rows[[0, 24], 0] = 9
scaled = layers.Lambda(lambda batch: batch / tf.reduce_max(batch))
results = fit(keras.Sequential([keras.Input((6,)), scaled, layers.Dense(1)]), rows, y, batch_size=25, shuffle=False)
