"""A hand-written training loop. It gets the same losses and weights on one device, on several, and on workers."""

import json

import keras
import numpy as np
import tensorflow as tf

import tflaunch

# Ask for the strategy before any other use of TensorFlow. With one device, it is TensorFlow's default strategy.
strategy = tflaunch.strategy()
keras.utils.set_random_seed(0)

# Every worker reads the same batches. An epoch's last batch has 3 rows, which replicas cannot share evenly.
x = np.random.default_rng(0).normal(size=(99, 4)).astype("float32")
y = np.sin(x.sum(axis=1, keepdims=True))
dataset = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x), seed=0).batch(32)

with strategy.scope():
    hidden = keras.layers.Dense(16, "tanh", kernel_regularizer=keras.regularizers.L2(0.01))
    model = keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dense(1)])
    optimizer = keras.optimizers.SGD(0.05, momentum=0.9)
    optimizer.build(model.trainable_variables)


def replica_step(inputs, targets):
    """Trains on this replica's rows of a batch, and returns its part of the batch's loss."""
    replica = tf.distribute.get_replica_context().replica_id_in_sync_group
    replicas, rows = strategy.num_replicas_in_sync, tf.shape(inputs)[0]
    own = slice(replica * rows // replicas, (replica + 1) * rows // replicas)
    with tf.GradientTape() as tape:
        row_losses = keras.losses.mean_squared_error(targets[own], model(inputs[own], training=True))
        # The optimizer adds up the replicas' gradients. So divide by the rows of the whole batch, not by this
        # replica's, and let each replica pay only its part of the penalty on the weights.
        loss = tf.reduce_sum(row_losses) / tf.cast(rows, tf.float32) + sum(model.losses) / replicas
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


@tf.function(input_signature=dataset.element_spec)
def train_step(inputs, targets):
    return strategy.reduce("SUM", strategy.run(replica_step, (inputs, targets)), axis=None)


losses = []
for _ in range(5):
    total = sum(float(train_step(inputs, targets)) * len(inputs) for inputs, targets in dataset)
    losses.append(total / len(x))

if tflaunch.is_chief():
    model.save_weights("model.weights.h5")
    print(json.dumps({"replicas": strategy.num_replicas_in_sync, "losses": losses}))
