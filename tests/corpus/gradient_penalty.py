"""A Wasserstein GAN with a gradient penalty. Its noise comes with the data, so that the numbers can be compared."""

import keras
import tensorflow as tf
from common import network, outcome, x


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = network(outputs=6), network()
        self.for_generator, self.for_critic = keras.optimizers.RMSprop(0.01), keras.optimizers.SGD(0.05)

    def train_step(self, data):
        real, noise = data
        with tf.GradientTape() as tape:
            fake = self.generator(noise)
            between = (real + fake) / 2
            with tf.GradientTape() as inner:
                inner.watch(between)
                score = self.critic(between)
            penalty = tf.reduce_mean((tf.norm(inner.gradient(score, between), axis=1) - 1) ** 2)
            critic_loss = tf.reduce_mean(self.critic(fake)) - tf.reduce_mean(self.critic(real)) + 10 * penalty
        weights = self.critic.trainable_weights
        self.for_critic.apply_gradients(zip(tape.gradient(critic_loss, weights), weights))
        with tf.GradientTape() as tape:
            generator_loss = -tf.reduce_mean(self.critic(self.generator(noise)))
        weights = self.generator.trainable_weights
        self.for_generator.apply_gradients(zip(tape.gradient(generator_loss, weights), weights))
        return {"critic": critic_loss, "generator": generator_loss}


model = Gan()
model.compile()
results = outcome(model, model.fit(x, x[::-1] ** 2, batch_size=25, verbose=0))
