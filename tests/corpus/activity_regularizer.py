"""A penalty on a layer's outputs."""

from common import fit, network
from keras import layers

results = fit(network(layers.Dense(4, "tanh", activity_regularizer="l1")))
