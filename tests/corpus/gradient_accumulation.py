"""Gradient accumulation."""

import keras
from common import fit, network

optimizer = keras.optimizers.SGD(0.05, gradient_accumulation_steps=2, clipnorm=0.5)
results = fit(network(), optimizer=optimizer, batch_size=15)
