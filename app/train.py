"""Train a small convolutional network on handwritten digits.

The data is the UCI optical digits set (E. Alpaydin and C. Kaynak), as shipped in scikit-learn.
"""

import argparse
from pathlib import Path

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

parser = argparse.ArgumentParser(description="Train a small convolutional network on handwritten digits.")
parser.add_argument("--epochs", type=int, default=12)
parser.add_argument("--lr", type=float, default=3e-3, help="learning rate")
parser.add_argument("--output", type=Path, default=Path("outputs"), help="folder for model.keras")
args = parser.parse_args()
args.output.mkdir(parents=True, exist_ok=True)

keras.utils.set_random_seed(0)
digits = load_digits()
images = (digits.images[..., None] / 16).astype("float32")
x_train, x_test, y_train, y_test = train_test_split(
    images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
)

model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        keras.layers.Conv2D(16, 3, padding="same", activation="relu"),
        keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Flatten(),
        keras.layers.Dense(10, dtype="float32"),
    ]
)
model.compile(
    keras.optimizers.Adam(args.lr), keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"]
)
model.fit(x_train, y_train, batch_size=32, epochs=args.epochs, verbose=2)

_, accuracy = model.evaluate(x_test, y_test, verbose=0)
model.save(args.output / "model.keras")
print(f"held-out accuracy: {accuracy:.4f}")
