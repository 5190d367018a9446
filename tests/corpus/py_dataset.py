"""A PyDataset that reorders its rows after each epoch."""

import keras
import numpy as np
from common import fit, network, x, y


class Rows(keras.utils.Sequence):
    order = np.arange(75)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        rows = self.order[index * 25 : index * 25 + 25]
        return x[rows], y[rows]

    def on_epoch_end(self):
        self.order = np.roll(self.order, 7)


results = fit(network(), Rows())
