"""Train a small convolutional network on handwritten digits with JAX, in parallel over its devices.

The loader is given a Sharding, and yields arrays whose rows are split over the GPUs, if there are any. To try
that on the CPU, set JAX_NUM_CPU_DEVICES=4. The exit status is 1 if the accuracy is too low.
"""

import math

import digits
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import stoker

Weights = dict[str, jax.Array]

SHAPES = {
    "first": (3, 3, 1, 16),
    "second": (3, 3, 16, 32),
    "dense": (32 * (digits.SIDE // 2) ** 2, digits.CLASSES),
}


def initial_state() -> tuple[Weights, Weights]:
    """The weights, and their momentum."""
    rng = np.random.default_rng(0)
    weights = {
        name: rng.normal(0, math.sqrt(2 / math.prod(shape[:-1])), shape).astype(np.float32)
        for name, shape in SHAPES.items()
    }
    return weights, jax.tree.map(np.zeros_like, weights)


def predict(weights: Weights, images: jax.Array) -> jax.Array:
    features = images[..., None] * 2 - 1
    for name, stride in (("first", 1), ("second", 2)):
        features = jax.lax.conv_general_dilated(
            features, weights[name], (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        features = jax.nn.relu(features)
    return features.reshape(len(images), -1) @ weights["dense"]


def cross_entropy(weights: Weights, images: jax.Array, labels: jax.Array) -> jax.Array:
    chances = jax.nn.log_softmax(predict(weights, images))
    return -(chances * jax.nn.one_hot(labels, digits.CLASSES)).sum(1).mean()


@jax.jit
def step(
    state: tuple[Weights, Weights], images: jax.Array, labels: jax.Array
) -> tuple[tuple[Weights, Weights], jax.Array]:
    weights, momentum = state
    loss, gradients = jax.value_and_grad(cross_entropy)(weights, images, labels)
    momentum = jax.tree.map(lambda old, new: 0.9 * old + new, momentum, gradients)
    return (jax.tree.map(lambda weight, move: weight - 0.03 * move, weights, momentum), momentum), loss


@jax.jit
def count_correct(weights: Weights, images: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.sum(predict(weights, images).argmax(1) == labels)


def main() -> None:
    args = digits.parse_arguments(__doc__)
    devices = jax.devices()[: math.gcd(jax.device_count(), digits.BATCH_SIZE)]  # each gets as many rows
    mesh = Mesh(devices, "data")
    by_rows, everywhere = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())
    options = {"batch_size": digits.BATCH_SIZE, "to": "jax", "device": by_rows, "workers": args.workers}

    with stoker.Loader(digits.Digits(train=True), shuffle=True, drop_last=True, **options) as loader:
        loader.start_async_prefetch()
        state = jax.device_put(initial_state(), everywhere)
        for epoch in range(args.epochs):
            losses = []
            for images, labels in loader:
                state, loss = step(state, images, labels)
                losses.append(loss)
            print(f"epoch {epoch}: loss {np.mean(jax.device_get(losses)):.4f}")

    with stoker.Loader(digits.Digits(train=False), **options) as held_out:
        correct = 0
        for images, labels in held_out:
            correct += int(count_correct(state[0], images, labels))
    parts = images.addressable_shards
    print(f"each batch lay on {len(parts)} {devices[0].platform} devices, {len(parts[0].data)} rows on each")
    digits.judge(correct, args.accuracy)


if __name__ == "__main__":
    main()
