"""A loop, which XLA compiles together with its backward pass."""

import keras
from common import fit, x, y
from keras import layers

model = keras.Sequential([keras.Input((6, 1)), layers.SimpleRNN(3), layers.Dense(1)])
results = fit(model, x[..., None], y, compiled={"jit_compile": True}, batch_size=25)
