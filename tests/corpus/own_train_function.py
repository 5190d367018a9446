"""A script that puts a training function of its own in the place of Keras's."""

from common import network, outcome, x, y

model = network()
model.compile("sgd", "mse")
model.train_function = lambda iterator: model.train_step(next(iterator))
results = outcome(model, model.fit(x, y, epochs=2, verbose=0))
