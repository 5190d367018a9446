"""float32 beside float64 and bfloat16 weights."""

from common import fit, network
from keras import layers

results = fit(network(layers.Dense(4, dtype="float64"), layers.Dense(4, dtype="bfloat16")), batch_size=25)
