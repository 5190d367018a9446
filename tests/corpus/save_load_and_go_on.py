"""After fit the model is an ordinary one: it saves, exports, loads, and trains on."""

import tempfile

import keras
import tensorflow as tf
from common import fit, network, outcome, x, y

model = network()
fit(model, optimizer="adam", batch_size=25)
with tempfile.TemporaryDirectory() as folder:
    model.save(f"{folder}/model.keras")
    model.export(f"{folder}/exported")
    exported = tf.saved_model.load(f"{folder}/exported")
    loaded = keras.saving.load_model(f"{folder}/model.keras")
results = {**outcome(loaded, loaded.fit(x, y, batch_size=25, verbose=0)), "served": exported.serve(x[:3])}
results["ordinary"] = [
    not isinstance(each.value, tf.distribute.DistributedValues)
    for each in [*loaded.variables, *loaded.optimizer.variables]
]
