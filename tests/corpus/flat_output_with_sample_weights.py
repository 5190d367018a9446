"""An output with no last axis, so that Keras takes the mean over the batch before it weighs the rows."""

import keras
import numpy as np
from common import fit, x, y
from keras import layers

rows = keras.Input((6,))
model = keras.Model(rows, layers.Dense(1)(rows)[:, 0])
results = fit(model, x, y[:, 0], sample_weight=np.abs(x[:, 1]), batch_size=25)
