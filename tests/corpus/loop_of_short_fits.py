"""Many short fits, with the weights changed in between. Only the first may trace."""

from common import fit, network, outcome, x, y
from keras import layers


class Counted(layers.Layer):
    traces = 0

    def call(self, inputs):
        Counted.traces += 1
        return inputs


model = network(Counted())
fit(model, x[:16], y[:16], optimizer="adam")
after_the_first = Counted.traces
for start in range(0, 48, 16):
    model.set_weights([weight * 0.9 for weight in model.get_weights()])
    model.fit(x[start : start + 16], y[start : start + 16], verbose=0)
results = {**outcome(model), "later_traces": Counted.traces - after_the_first}
