"""Strings as input."""

import keras
import tensorflow as tf
from common import fit, tokens, y
from keras import layers

sentences = tf.constant([" ".join(f"w{token}" for token in row) for row in tokens])
vectorize = layers.TextVectorization(output_sequence_length=5)
vectorize.adapt(sentences)
model = keras.Sequential(
    [keras.Input((), dtype="string"), vectorize, layers.Embedding(14, 3), layers.Reshape((15,)), layers.Dense(1)]
)
results = fit(model, sentences, y, batch_size=25)
