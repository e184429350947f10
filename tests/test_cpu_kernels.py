import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from envs_jax import Discrete
from jaxshield.cpu_kernels import convolve, convolve_native, matmul
from jaxshield.networks import ActorCritic, Conv
from tests.toys import KEY


@pytest.mark.parametrize("seed", range(8))
def test_convolve_and_its_derivatives_match_xla(seed):
    rng = np.random.default_rng(seed)
    height, width, stride = rng.integers(1, 5, 3).tolist()
    image = np.float32(rng.normal(size=(*rng.integers(4, 12, 2) + 36 * (seed == 0), 3)))
    kernel = np.float32(rng.normal(size=(height, width, 3, 2)))

    def compute_derivatives(function, image, kernel):
        reverse = jax.value_and_grad(lambda *x: jnp.sin(function(*x, stride)).sum(), (0, 1))
        forward = jax.jvp(lambda x: function(x, kernel, stride), (image,), (image[::-1],))
        return reverse(image, kernel), forward

    with jax.default_matmul_precision("highest"):
        actual, expected = (
            jax.jit(compute_derivatives, static_argnums=0)(function, image, kernel)
            for function in (convolve, convolve_native)
        )
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=2e-4 if seed else 2e-3)


def test_conv_layer_accepts_flax_parameters():
    image, reference = jax.random.normal(KEY, (9, 7, 3)), nn.Conv(4, (3, 3), 2, "VALID")
    params = jax.jit(reference.init)(KEY, image)
    actual = jax.jit(Conv(4, 3, 2).apply)(params, image)
    np.testing.assert_allclose(actual, reference.apply(params, image), atol=1e-5)


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 3, 5)])
def test_matmul_derivatives_match_jnp(shape):
    rng = np.random.default_rng(0)
    x, kernel = np.float32(rng.normal(size=(2, *shape))), np.float32(rng.normal(size=(5, 4)))

    def compute_gradients(product):
        def compute_loss(x, kernel):
            return jnp.sin(jax.vmap(product, (0, None))(x, kernel)).sum()

        modes = jax.grad, jax.jacfwd
        return jax.jit(lambda *x: [mode(compute_loss, (0, 1))(*x) for mode in modes])(x, kernel)

    with jax.default_matmul_precision("highest"):
        actual, expected = compute_gradients(matmul), compute_gradients(jnp.matmul)
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_optimization_barriers_lower_only_on_cpu(platform):
    network, image = ActorCritic(Discrete(3), ((4, 3, 1),), (8,)), np.zeros((6, 6, 2), np.float32)
    gradient = jax.jit(jax.grad(lambda *inputs: network.apply(*inputs)[1], (0, 1)))
    traced = gradient.trace(jax.eval_shape(network.init, KEY, image), image)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("optimization_barrier" in text) == (platform == "cpu")
