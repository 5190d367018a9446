"""Loss scaling that starts too high, so that the first steps overflow and are skipped."""

import keras
import numpy as np
from common import fit, network

keras.mixed_precision.set_global_policy("mixed_float16")
model = network()
is_keras_3 = keras.__version__ >= "3"
# In Keras 2 the scale is itself a float16.
optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0 ** (15 + 3 * is_keras_3))
results = fit(model, batch_size=15, optimizer=optimizer)
results["scale"] = np.log2((optimizer.dynamic_scale if is_keras_3 else optimizer.loss_scale).numpy())
