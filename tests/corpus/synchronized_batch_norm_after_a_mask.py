"""Synchronized batch norm over the positions that a mask leaves, after a layer that adds a loss."""

import keras
from common import fit, padded, y
from keras import layers

embedding = layers.Embedding(12, 4, mask_zero=True, activity_regularizer=keras.regularizers.L2(0.1))
middle = [embedding, layers.BatchNormalization(synchronized=True), layers.GlobalAveragePooling1D()]
results = fit(keras.Sequential([keras.Input((5,)), *middle, layers.Dense(1)]), padded, y, batch_size=25)
