"""After each step, weights are written through an old handle, a traced function, a raw operation and a thread."""

import threading

import keras
import tensorflow as tf
from common import fit, network, storage

model = network()
first, second, third, fourth = map(storage, model.weights)
shrink = tf.function(lambda: second.assign(second * 0.5)).get_concrete_function()


def write(*_, **__):
    first.assign(first * 0.8)
    shrink()
    tf.raw_ops.AssignVariableOp(resource=third.handle, value=third * 0.7)
    thread = threading.Thread(target=lambda: fourth.assign_add([0.3]))
    thread.start()
    thread.join()


results = fit(model, batch_size=25, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=write)])
