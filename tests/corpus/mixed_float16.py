"""Loss scaling that starts too high, so that the first steps overflow and are skipped."""

import keras
import numpy as np
from common import fit, network

keras.mixed_precision.set_global_policy("mixed_float16")
model = network()
optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**18)
results = fit(model, batch_size=15, optimizer=optimizer)
results["scale"] = np.log2((optimizer.dynamic_scale if keras.__version__ >= "3" else optimizer.loss_scale).numpy())
