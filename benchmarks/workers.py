"""What one of two workers spends on a pass over its input, beside reading all of it."""

import contextlib
import json

from benchmarks.pairs import report
from tests.support import Machine

PASSES = """
import json, time
import numpy as np, tensorflow as tf
from tflaunch.inside.cluster.own_rows import OwnRows, Share

decoded = tf.Variable(0)
smooth = tf.image.resize(np.random.rand(60, 80, 3) * 255, (375, 500))
tf.io.write_file("photo.jpg", tf.io.encode_jpeg(tf.cast(smooth, tf.uint8)))

def photo(path):
    decoded.assign_add(1)
    return tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), (224, 224))

def one_pass(dataset):
    decoded.assign(0)
    start = time.process_time()
    for _ in dataset:
        pass
    return time.process_time() - start, int(decoded)

def pairs(rows, decode):
    whole = tf.data.Dataset.from_tensor_slices(rows).shuffle(1000).map(decode, tf.data.AUTOTUNE).batch(32)
    sides = OwnRows(whole, Share(rank=1, workers=2, replicas=2)).dataset, whole
    return [[one_pass(side) for side in sides[::order]][::order] for order in (1, -1) * 5][1:]

table = np.random.rand(10_000, 20)
print(json.dumps([pairs(["photo.jpg"] * 500, photo), pairs(table, lambda row: row * 2)]))
"""


def own_rows(scratch):
    with contextlib.closing(Machine(scratch, None, None)) as machine:
        photos, table = json.loads(machine.tflaunch("run", machine.write("passes.py", PASSES), check=True).stdout)
    report("photos decoded / all", 0.55, [(ours[1], whole[1]) for ours, whole in photos], "rows")
    for name, measured in (("photos", photos), ("rows of a table", table)):
        report(f"CPU time for {name} / reading all", None, [(ours[0], whole[0]) for ours, whole in measured], "s")
