"""Calls that are large enough to share, with two outputs, an uneven last batch, and a dataset of unknown length."""

import keras
import numpy as np
import tensorflow as tf
from common import x, y
from keras import layers

rows = keras.Input((6,))
model = keras.Model(rows, {"wide": layers.Dense(3)(rows), "narrow": layers.Dense(1)(rows)})
model.compile("sgd", "mse")
many = np.concatenate([x * scale for scale in np.linspace(0.5, 2, 15, dtype="float32")])
targets = {"wide": many[:, :3], "narrow": np.tile(y, (15, 1))}
stream = tf.data.Dataset.from_tensor_slices(many).batch(100).filter(lambda _: True)
predicted = model.predict(many, batch_size=281, verbose=0)
model.set_weights([weight + 0.1 for weight in model.get_weights()])
classifier = keras.Model(rows, layers.Lambda(lambda z: tf.argmax(z, 1, tf.int32), ())(model(rows)["wide"]))
results = {
    **predicted,
    **model.evaluate(many, targets, batch_size=200, return_dict=True, verbose=0),
    "streamed": model.predict(stream, verbose=0)["wide"],
    "few": model.predict(x, verbose=0)["wide"],
    "classes": classifier.predict(many, batch_size=281, verbose=0),
    "is_a_tf_function": hasattr(type(model.predict_function), "get_concrete_function"),
}
