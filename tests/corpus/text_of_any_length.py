"""Text that is padded to the longest row of each batch, and read with its padding."""

import keras
import tensorflow as tf
from common import fit, padded, y
from keras import layers

sentences = tf.constant([" ".join(f"w{token}" for token in row if token) for row in padded])
vectorize = layers.TextVectorization(vocabulary=[f"w{token}" for token in range(1, 12)])
middle = [vectorize, layers.Embedding(14, 3), layers.GlobalAveragePooling1D()]
model = keras.Sequential([keras.Input((1,), dtype="string"), *middle, layers.Dense(1)])
results = fit(model, sentences[:, None], y, batch_size=5)
