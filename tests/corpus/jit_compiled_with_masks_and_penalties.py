"""Under XLA, a mask, the logits behind a softmax and an added loss all have to reach the loss."""

import keras
from common import fit, padded, tokens
from keras import layers

scaled = layers.Dense(
    8, kernel_initializer=keras.initializers.RandomNormal(0, 60), activity_regularizer=keras.regularizers.L2(1e-5)
)
model = keras.Sequential(
    [keras.Input((5,)), layers.Embedding(12, 4, mask_zero=True), scaled, layers.Dense(12, "softmax")]
)
results = fit(
    model,
    padded,
    tokens,
    optimizer=keras.optimizers.SGD(1e-5),
    loss="sparse_categorical_crossentropy",
    compiled={"jit_compile": True},
    batch_size=25,
)
