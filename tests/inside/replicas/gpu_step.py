"""Prints each GPU's peak MiB, and the operations that it launches in a step, for twelve blocks with batch norm.

The simulated driver has no cuDNN, so a layer that XLA cannot fuse takes the place of each convolution.
"""

import json
import sys

import keras
import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import optimization_barrier
from tensorflow.python.eager import context

NOT_LAUNCHED = {"_Arg", "_DeviceArg", "_Retval", "_DeviceRetval", "NoOp", "Const", "HostConst"}
SHAPE = (64, 32, 48)


def unfused(tensor):
    return tf.ensure_shape(optimization_barrier(tensor)[0], tensor.shape)


tf.RegisterGradient("XlaOptimizationBarrier")(lambda _, gradient: [unfused(gradient)])


class InPlaceOfAConvolution(keras.layers.Layer):
    def build(self, shape):
        self.factor = self.add_weight(shape[-1:], "ones")

    def call(self, x):
        return unfused(unfused(x) * self.factor)


keras.mixed_precision.set_global_policy(sys.argv[1])
kinds = (InPlaceOfAConvolution, keras.layers.BatchNormalization, keras.layers.ReLU)
blocks = [kind() for _ in range(12) for kind in kinds]
model = keras.Sequential([keras.Input(SHAPE), *blocks, keras.layers.GlobalAveragePooling2D(dtype="float32")])
model.compile("adam", "mse")
batch = np.ones((64, *SHAPE), "float32"), np.ones((64, SHAPE[-1]), "float32")
context.enable_graph_collection()
model.fit(tf.data.Dataset.from_tensors(batch), verbose=0, shuffle=False)
functions = context.export_run_metadata().function_graphs
graphs = [
    graph
    for each in functions
    if "tflaunch_step" in str(each.pre_optimization_graph.node)
    for graph in each.partition_graphs
]
devices = [node.device for graph in graphs for node in graph.node if node.op not in NOT_LAUNCHED]
gpus = [gpu.name for gpu in tf.config.list_logical_devices("GPU")]
peaks = [tf.config.experimental.get_memory_info(gpu)["peak"] >> 20 for gpu in gpus]
print(json.dumps({"peaks": peaks, "launched": [sum(each.endswith(gpu) for each in devices) for gpu in gpus]}))
