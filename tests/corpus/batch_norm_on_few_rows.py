"""Uneven pieces of a few rows, a mean far from zero, and the four axes for which Keras 2 has a fused kernel."""

import keras
from common import fit, named, network, x, y
from keras import layers

images = [layers.Reshape((2, 3, 1)), layers.BatchNormalization(), layers.Flatten()]
fused = keras.Sequential([keras.Input((6,)), *images, layers.Dense(1)])
results = {
    **named("dense", fit(network(layers.BatchNormalization(momentum=0.5)), batch_size=9)),
    **named("fused", fit(fused, x + 30, y, batch_size=9)),
}
