"""Runs scripts of the corpus with one import of TensorFlow: corpus_runner.py OUTPUT_FOLDER NAME[-SEED]...

For each it records `results`, what tflaunch said, and which replicas really computed a Dense layer, and how often.
"""

import collections
import functools
import importlib
import json
import os
import runpy
import sys
import traceback
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import control_flow_util

if os.environ.get("TF_USE_LEGACY_KERAS"):  # The scripts say `import keras`.
    sys.modules["keras"] = importlib.import_module("tf_keras")
keras = importlib.import_module("keras")
CORPUS = Path(__file__).parent / "corpus"
WORKER = json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {}).get("index")
calls = collections.Counter()
# XLA cannot call Python, so its replicas are noted as they are traced.
compiled = set()
dense_call = keras.layers.Dense.call


@functools.wraps(dense_call)
def witnessed_call(layer, inputs, **_):
    outputs = dense_call(layer, inputs)
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return outputs
    if control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
        compiled.add(f"{tf.get_static_value(context.replica_id_in_sync_group)} of {context.num_replicas_in_sync}")
        return outputs

    def note(replica):
        calls[f"{replica} of {context.num_replicas_in_sync}"] += 1

    # An operation in the graph, so that it counts steps that ran and not traces.
    with tf.control_dependencies([outputs]):
        tf.numpy_function(note, [context.replica_id_in_sync_group], [])
    return outputs


def run(name, folder):
    calls.clear()
    compiled.clear()
    sys.modules.pop("common", None)
    keras.backend.clear_session(**({"free_memory": False} if keras.__version__ >= "3" else {}))
    keras.mixed_precision.set_global_policy("float32")  # In Keras 2, it outlasts the session.
    print(f"==== {name}", file=sys.stderr, flush=True)
    try:
        script, _, seed = name.partition("-")
        results = runpy.run_path(str(CORPUS / f"{script}.py"), {"SEED": int(seed or 0)}, "__main__")["results"]
        record = {"results": {key: np.asarray(value, "float64").tolist() for key, value in results.items()}}
    except Exception:
        record = {"error": traceback.format_exc()}
    Path(folder, f"{name}.{WORKER or 0}.json").write_text(
        json.dumps({**record, "replicas": calls, "compiled": sorted(compiled)})
    )


if os.environ.get("CORPUS_XLA"):
    keras.Model._resolve_auto_jit_compile = lambda model: all(each.supports_jit for each in model._flatten_layers())
keras.layers.Dense.call = tf.autograph.experimental.do_not_convert(witnessed_call)
sys.path.insert(0, str(CORPUS))
for script in sys.argv[2:]:
    if WORKER is not None:  # A cluster is joined once, so its scripts share the process.
        run(script, sys.argv[1])
    elif os.fork():
        os.wait()
    else:
        run(script, sys.argv[1])
        os._exit(0)
