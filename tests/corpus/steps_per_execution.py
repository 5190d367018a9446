"""Three steps for each execution, which divide neither the epoch nor the accumulation of gradients."""

import keras
from common import fit, network

optimizer = keras.optimizers.SGD(0.05, **({"gradient_accumulation_steps": 2} if keras.__version__ >= "3" else {}))
results = fit(network(), optimizer=optimizer, compiled={"steps_per_execution": 3}, batch_size=15)
