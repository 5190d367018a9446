"""A step that calls a loss with `ignore_class`, of which the first batch has no row."""

import keras
import numpy as np
from common import OwnStep, classes, fit, network, x


class Model(OwnStep):
    def objective(self, rows, targets):
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)(targets, self(rows))


targets = np.where((np.arange(75) >= 25) & (np.arange(75) < 33), -1, classes)
results = fit(Model(network(outputs=3)), x, targets, batch_size=25, shuffle=False)
