"""The replicas read a batch ahead, but not past an epoch's end, where a callback may change the input."""

import keras
import tensorflow as tf
from common import network, outcome, x, y

scale = tf.Variable(1.0)
options = tf.data.Options()
options.autotune.enabled = False
batches = tf.data.Dataset.from_tensor_slices((x, y)).repeat().batch(10).map(lambda a, b: (a * scale, b))
model = network()
model.compile("sgd", "mse")
harder = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: scale.assign_add(1))
history = model.fit(batches.with_options(options), steps_per_epoch=4, epochs=3, verbose=0, callbacks=[harder])
results = outcome(model, history)
