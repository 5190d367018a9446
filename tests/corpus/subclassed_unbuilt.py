"""A subclassed model that fit itself builds, with a regularizer and a constraint."""

import keras
from common import fit
from keras import layers


class Model(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden = layers.Dense(4, "tanh", kernel_regularizer="l2", kernel_constraint=keras.constraints.MaxNorm(0.5))
        self.head = layers.Dense(1)

    def call(self, inputs):
        return self.head(self.hidden(inputs))


results = fit(Model())
