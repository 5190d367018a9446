"""Run in a job: splits many pipelines for each worker, and prints, as JSON, what became of each."""

import collections
import json
import sys

import numpy as np
import tensorflow as tf

from tflaunch.inside.cluster import own_rows
from tflaunch.inside.compat import datasets
from tflaunch.inside.replicas import batches

ROWS = 43
AUTO = tf.data.AUTOTUNE
Pair = collections.namedtuple("Pair", "y x")
decoded = []


def numbers():
    return tf.data.Dataset.from_tensor_slices((np.arange(ROWS), np.arange(ROWS) % 5))


def shuffled():
    return numbers().shuffle(20, seed=1)


def decode(number, label):
    tf.numpy_function(decoded.append, [number], [])
    return tf.sin(tf.cast(number, tf.float32) + tf.range(3.0)), label


def images():
    for number in range(ROWS):
        tf.io.write_file(f"{number}.png", tf.io.encode_png(np.full((4, 4, 3), number, "uint8")))
    return tf.data.Dataset.list_files("*.png", seed=1)


def read_image(path):
    tf.numpy_function(decoded.append, [path], [])
    return tf.image.resize(tf.io.decode_image(tf.io.read_file(path), 3, expand_animations=False), (2, 2)), path


def sentences():
    def rows():
        return ((np.arange(number % 7 + 1) + number, number) for number in range(ROWS))

    specs = (tf.TensorSpec([None], tf.int64), tf.TensorSpec([], tf.int64))
    return tf.data.Dataset.from_generator(rows, output_signature=specs)


def pad(words, label):
    return tf.pad(words, [[0, 8 - tf.size(words)]]), decode(label, label)[1]


def with_options(dataset, **settings):
    options = tf.data.Options()
    for name, value in settings.items():
        setattr(options, name, value)
    return dataset.with_options(options)


def with_lookups():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.arange(5), np.arange(5) * 7), -1)
    scale = tf.constant([2.0, 3.0, 4.0])
    return shuffled().map(decode).map(lambda x, y: (x * scale, table.lookup(y))).shuffle(9, seed=2).batch(8)


def with_changed_closure():
    dataset = shuffled().map(decode)
    for offset in (1.0, 10.0):
        dataset = dataset.map(lambda x, y: (x + offset, y))  # noqa: B023
    return dataset.batch(8)


def with_counter(used):
    count = tf.Variable(0.0)

    def counting(x, y):
        count.assign_add(1.0)
        return (x + count if used else x), y

    return shuffled().map(decode).map(counting).batch(8)


def with_shared_variable():
    count = tf.Variable(0)

    def counting(*row):
        count.assign_add(1)
        return row

    return numbers().filter(lambda *_: count < 10).map(counting).batch(8)


def with_growing_table():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)

    def previous(number, label):
        found = table.lookup(label)
        table.insert(label, number)
        return found

    return numbers().map(previous).batch(8)


def in_python(stateful):
    def call(x):
        return tf.ensure_shape(tf.numpy_function(np.square, [x], tf.float32, stateful=stateful), [3])

    return after_map(lambda x, y: (call(x), y))


def after_map(function):
    return shuffled().map(decode).map(function).batch(8)


def noise(x, y):
    return x + tf.random.uniform([], seed=1), y


def after_batch(function):
    return shuffled().map(decode).batch(8).map(function)


SPLIT = {
    "shuffle, map, batch": lambda: shuffled().map(decode).batch(8),
    "map, shuffle, batch": lambda: numbers().map(decode).shuffle(20, seed=1).batch(8),
    "one order": lambda: numbers().map(decode).shuffle(20, seed=1, reshuffle_each_iteration=False).batch(7),
    "files": lambda: images().map(read_image, AUTO).batch(8, num_parallel_calls=AUTO).prefetch(AUTO),
    "rows of many lengths": lambda: sentences().map(pad).shuffle(9, seed=1).batch(8),
    "repeat": lambda: shuffled().map(decode).repeat(3).skip(5).take(100).prefetch(2).batch(8, drop_remainder=True),
    "for ever": lambda: numbers().map(decode).shuffle(20, seed=1).repeat().batch(8),
    "order of batches": lambda: shuffled().map(decode).batch(8).shuffle(4, seed=3).repeat(2).skip(3).take(7),
    "options": lambda: with_options(with_options(shuffled().map(decode)).batch(8), deterministic=True),
    "structures": lambda: after_map(lambda x, y: {"b": Pair(y, x), "a": tf.strings.as_string(y)}).map(lambda d: d),
    "filter and cache first": lambda: numbers().filter(lambda _, y: y > 0).cache().map(decode).batch(8),
    "shards": lambda: tf.data.Dataset.range(3).interleave(lambda n: numbers().skip(n * 20), 2).map(decode).batch(8),
    "lookups": with_lookups,
    "changed closure": with_changed_closure,
    "counter": lambda: with_counter(used=False),
    "stateless Python": lambda: in_python(stateful=False),
    "rescaled batch": lambda: after_batch(lambda x, y: (x / 255 - [1.0, 2.0, 3.0], tf.one_hot(y, 5))),
}
UNFINISHED = ("repeat", "for ever", "order of batches")
# Only the maps after the random one are moved.
PARTLY = {"random first": lambda: shuffled().map(decode).map(noise).map(lambda x, y: (x * 2, y)).batch(8)}
WHOLE = {
    "array": lambda: np.ones(3),
    "no map": lambda: shuffled().batch(8),
    "random": lambda: after_map(noise),
    "random in a branch": lambda: after_map(
        lambda x, y: tf.cond(y > 2, tf.function(lambda: noise(x, y)), lambda: (x, y))
    ),
    "Python": lambda: in_python(stateful=True),
    "running state": lambda: with_counter(used=True),
    "shared variable": with_shared_variable,
    "growing table": with_growing_table,
    "filter": lambda: shuffled().map(decode).filter(lambda _, y: y > 0).batch(8),
    "ignore_errors": lambda: shuffled().map(decode).apply(tf.data.experimental.ignore_errors()).batch(8),
    "cache": lambda: shuffled().map(decode).cache().batch(8),
    "cached batches": lambda: shuffled().map(decode).batch(8).cache(),
    "padded": lambda: sentences().map(lambda x, y: (x + 1, y)).padded_batch(8),
    "sparse": lambda: after_map(lambda x, y: (tf.sparse.from_dense(x), y)),
    "any order": lambda: shuffled().map(decode, AUTO, deterministic=False).batch(8),
    "any order by option": lambda: with_options(shuffled().map(decode, AUTO).batch(8), deterministic=False),
    "mixup": lambda: after_batch(lambda x, y: (x + x[::-1], y)),
    "centred batch": lambda: after_batch(lambda x, y: (x - tf.reduce_mean(x, 0), y)),
    "broadcast over rows": lambda: shuffled().map(decode).batch(3).map(lambda x, y: x * tf.cast(y, tf.float32)),
    "constant for each row": lambda: after_batch(lambda x, y: (x, y + np.arange(8))),
}


def passes(before, during, after):
    """A script may look at its dataset before a fit, and use it again after."""
    if before.cardinality() == tf.data.INFINITE_CARDINALITY:
        return list(during.take(20)), None, []
    list(before)
    decoded.clear()
    return [*during, *during], len(decoded), list(after)


def as_lists(value):
    return [part.numpy().tolist() for part in tf.nest.flatten(value)]


def pieces(batch, share):
    split = len(tf.nest.flatten(batch)[0]) >= share.replicas
    each = share.replicas // share.workers
    own = range(share.rank * each, (share.rank + 1) * each)
    bounds = (batches.bounds(replica, share.replicas, batches.Batch(batch).rows) for replica in own)
    return [as_lists(batches.cut(batch, *each)) for each in bounds] if split else [as_lists(batch)] * len(own)


def compare(make, workers, replicas, is_counted=True):
    """The largest share of the rows that a worker decodes, after checking its batches against the original's."""
    original = make()
    expected, all_rows, expected_next = passes(original, original, original)
    counts, fingerprints = [], []
    for rank in range(workers):
        share, dataset = own_rows.Share(rank, workers, replicas), make()
        split = own_rows.OwnRows(dataset, share)
        assert int(split.dataset.cardinality()) == int(dataset.cardinality())
        got, count, got_next = passes(dataset, split.dataset, dataset)
        assert [[part.shape for part in tf.nest.flatten(each)] for each in got] == [
            [part.shape for part in tf.nest.flatten(each)] for each in expected
        ]
        assert [pieces(batch, share) for batch in got] == [pieces(batch, share) for batch in expected]
        assert as_lists(got_next) == as_lists(expected_next)
        counts.append(count)
        fingerprints.append([set(split.fingerprints(batch)) for batch in got])
    assert all(set.intersection(*each) for each in zip(*fingerprints))
    # How far a pipeline that is left unfinished has read ahead depends on timing.
    return max(counts) / all_rows if is_counted else None


def other_orders_are_noticed():
    first_batches = []
    for rank in (0, 1):
        split = own_rows.OwnRows(numbers().shuffle(20, seed=rank).map(decode).batch(8), own_rows.Share(rank, 2, 2))
        first_batches.append(set(split.fingerprints(next(iter(split.dataset)))))
    return all(first_batches) and not set.intersection(*first_batches)


def reason(make):
    try:
        own_rows.OwnRows(make(), own_rows.Share(0, 2, 2))
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    outcome = {"missing": [problem for target in datasets.FOR_OWN_ROWS if (problem := target.probe(called=True))]}
    outcome["split"] = {}
    for name, make in {**SPLIT, **PARTLY}.items():
        print(name, file=sys.stderr)
        outcome["split"][name] = compare(make, 2, 2, is_counted=name not in UNFINISHED)
    outcome["three workers"] = compare(SPLIT["shuffle, map, batch"], 3, 6)
    outcome["other orders are noticed"] = other_orders_are_noticed()
    outcome["whole"] = {name: reason(make) for name, make in WHOLE.items()}
    datasets.LARGEST_COPY_MIB = 0
    outcome["whole"]["large arrays"] = reason(SPLIT["map, shuffle, batch"])
    print(json.dumps(outcome))
