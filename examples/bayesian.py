"""Samples a normalized network's posterior with BlackJAX's stochastic-gradient Langevin dynamics.

With no batch statistics, a sample's likelihood does not depend on the rest of its batch. So a
minibatch gives an unbiased gradient of the log-posterior, which is what the sampler assumes.

Needs the `bayes` extra.
"""

import blackjax
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from ogive.flax import MLP, scale_prior

BATCH, ADAM_STEPS = 64, 2000
STEP_SIZE, THINNING, BURN_IN, SAMPLES = 1e-4, 100, 20, 80

images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(images, labels, stratify=labels, random_state=0)
mean, std = x.mean(axis=0), (x - x.mean(axis=0)).std()
x, x_test, y = jnp.asarray((x - mean) / std), jnp.asarray((x_test - mean) / std), jnp.asarray(y)

graph, start = nnx.split(MLP(64, 10, width=64, depth=4, rngs=nnx.Rngs(0)))


def loss(params, rows):
    """The negative log-posterior over the number of training images, estimated on some rows."""
    model = nnx.merge(graph, params)
    fit = optax.softmax_cross_entropy_with_integer_labels(model(x[rows]), y[rows]).mean()
    # A standard normal prior on the weights and biases. The scales have their own, around 1.
    weights = nnx.state(model, nnx.Not(nnx.PathContains("scale")))
    weight_prior = 0.5 * sum(jnp.sum(w**2) for w in jax.tree.leaves(weights)) / len(y)
    return fit + weight_prior + scale_prior(model, strength=1.0, train_size=len(y))


def draw_rows(key):
    return jax.random.randint(key, (BATCH,), 0, len(y))


@jax.jit
def point_estimate(params, key):
    adam = optax.adam(optax.cosine_decay_schedule(1e-2, ADAM_STEPS))

    def step(carry, key):
        params, state = carry
        updates, state = adam.update(jax.grad(loss)(params, draw_rows(key)), state)
        return (optax.apply_updates(params, updates), state), None

    keys = jax.random.split(key, ADAM_STEPS)
    return jax.lax.scan(step, (params, adam.init(params)), keys)[0][0]


@jax.jit
def posterior_predictions(params, key):
    """The test images' log-probabilities under each sample of one chain."""
    sgld = blackjax.sgld(jax.grad(lambda params, rows: -len(y) * loss(params, rows)))

    def step(params, key):
        noise_key, rows_key = jax.random.split(key)
        return sgld.step(noise_key, params, draw_rows(rows_key), STEP_SIZE), None

    def sample(params, keys):
        params, _ = jax.lax.scan(step, params, keys)
        return params, predict(params)

    keys = jax.random.split(key, (BURN_IN + SAMPLES, THINNING))
    return jax.lax.scan(sample, params, keys)[1][BURN_IN:]


@jax.jit
def predict(params):
    return jax.nn.log_softmax(nnx.merge(graph, params)(x_test))


def report(name, log_probabilities):
    accuracy = 100 * jnp.mean(log_probabilities.argmax(axis=1) == y_test)
    log_likelihood = log_probabilities[jnp.arange(len(y_test)), y_test].mean()
    print(f"{name:20} test accuracy {accuracy:.1f}%   log-likelihood {log_likelihood:.3f}")


point = point_estimate(start, jax.random.key(1))
report("point estimate", predict(point))
samples = posterior_predictions(point, jax.random.key(2))
report("posterior average", jax.nn.logsumexp(samples, axis=0) - jnp.log(SAMPLES))
