"""Two named inputs, two weighted outputs, and sample weights."""

import keras
import numpy as np
from common import classes, fit, tokens, x, y
from keras import layers

numbers, words = keras.Input((6,), name="numbers"), keras.Input((5,), dtype="int32", name="words")
joined = layers.Concatenate()([numbers, layers.Flatten()(layers.Embedding(12, 2)(words))])
outputs = {"value": layers.Dense(1, name="value")(joined), "kind": layers.Dense(3, "softmax", name="kind")(joined)}
model = keras.Model({"numbers": numbers, "words": words}, outputs)
results = fit(
    model,
    {"numbers": x, "words": tokens},
    {"value": y, "kind": classes},
    loss={"value": "mse", "kind": "sparse_categorical_crossentropy"},
    compiled={"loss_weights": {"value": 0.5, "kind": 2.0}, "metrics": {"kind": "accuracy"}},
    sample_weight=np.abs(x[:, 2]),
)
