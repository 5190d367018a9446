"""Whatever else uses the model during a `predict` finds its weights as they were. Its biases are still zero."""

import numpy as np
import tensorflow as tf
from common import network, x
from keras import layers

seen = []


def look(rows):
    seen.append(np.abs(model.get_weights()[1]).max())
    return rows


model = network(layers.Lambda(lambda z: tf.ensure_shape(tf.numpy_function(look, [z], z.dtype), z.shape), (5,)))
results = {"predicted": model.predict(np.tile(x, (14, 1)), batch_size=350, verbose=0), "largest bias": max(seen)}
