"""A script that wraps the model's training function, to clip the weights after each step."""

import numpy as np
from common import network, outcome, x, y

model = network()
model.compile("sgd", "mse")
model.make_train_function()
train = model.train_function


def train_and_clip(iterator):
    logs = train(iterator)
    model.set_weights([np.clip(weight, -0.3, 0.3) for weight in model.get_weights()])
    return logs


model.train_function = train_and_clip
results = outcome(model, model.fit(x, y, epochs=2, verbose=0))
