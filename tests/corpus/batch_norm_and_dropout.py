"""Layers that act per replica, and a last batch of one row."""

from common import learnt, network, x, y
from keras import layers

model = network(layers.BatchNormalization(), layers.Dropout(0.05))
model.compile("sgd", "mse")
# On these few rows batch norm is synchronized, so the notice has to come with the next fit.
model.fit(x[:8], y[:8], verbose=0)
results = learnt(model, lambda: model.fit(x[:65], y[:65], batch_size=64, epochs=4, shuffle=False, verbose=0))
