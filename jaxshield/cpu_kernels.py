"""Matrix products and convolutions, with gradients that XLA computes fast on a CPU.

Inside a loop, XLA has a fast CPU routine for a convolution in only one layout, and the gradients of
`lax.conv` use others. So each gradient is written here as an operation that is fast itself.
`matmul` and `convolve` lower to these forms on a CPU only, and to XLA's own operations elsewhere.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

Inputs = Float[Array, "*batch in"]
Weights = Float[Array, "in out"]
Outputs = Float[Array, "*batch out"]
Image = Float[Array, "height width in"]
Kernel = Float[Array, "kh kw in out"]
Features = Float[Array, "rows columns out"]

_LARGE_IMAGE_SIZE = 4096  # From this many values, XLA's own forward pass is faster on a CPU.


def _multiply_transposed(x: Inputs, kernel: Weights) -> Outputs:
    """Store the kernel transposed, so that the gradient of `x` is a plain matrix product."""
    return jnp.einsum("...i,oi->...o", x, optimization_barrier(kernel.T))


@jax.custom_jvp
def _cpu_matmul(x: Inputs, kernel: Weights) -> Outputs:
    return x @ kernel


def _cpu_matmul_jvp(primals: tuple, tangents: tuple) -> tuple[Outputs, Outputs]:
    """The kernel's term is computed transposed, so that its gradient is a plain matrix product."""
    (x, kernel), (d_x, d_kernel), terms = primals, tangents, []
    if not isinstance(d_x, SymbolicZero):
        terms.append(_multiply_transposed(d_x, kernel))
    if not isinstance(d_kernel, SymbolicZero):
        # The inner barrier transposes the gradient once, instead of in each of Adam's updates.
        d_transposed = optimization_barrier(optimization_barrier(d_kernel).T)
        term = optimization_barrier(jnp.tensordot(d_transposed, x, (1, -1)))
        terms.append(jnp.moveaxis(term, 0, -1))
    return _cpu_matmul(x, kernel), functools.reduce(jnp.add, terms)


_cpu_matmul.defjvp(_cpu_matmul_jvp, symbolic_zeros=True)


def matmul(x: Inputs, kernel: Weights, *_: Any, **__: Any) -> Outputs:
    """Return `x @ kernel`. It also serves as the `dot_general` of a Flax `Dense` layer."""
    return jax.lax.platform_dependent(x, kernel, cpu=_cpu_matmul, default=jnp.matmul)


def convolve_native(image: Image, kernel: Kernel, stride: int, padding: Any = "VALID") -> Features:
    """Convolve with XLA's own operation."""
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        image[None], kernel, (stride, stride), padding, dimension_numbers=layout
    )[0]


def _convolve_im2col(image: Image, kernel: Kernel, stride: int) -> Features:
    """Gather every patch, one kernel row at a time, and take one matrix product."""
    (height, width, depth), (kernel_height, kernel_width, _, out) = image.shape, kernel.shape
    rows = np.arange(0, height - kernel_height + 1, stride)
    columns = np.arange(0, width - kernel_width + 1, stride)
    starts = ((rows[:, None, None] + np.arange(kernel_height)) * width + columns[:, None]) * depth
    flat = optimization_barrier(image).ravel()  # Otherwise it is recomputed for each patch.
    patches = jax.vmap(
        lambda start: jax.lax.dynamic_slice(flat, (start,), (kernel_width * depth,))
    )(starts.ravel())
    return _cpu_matmul(patches.reshape(len(rows), len(columns), -1), kernel.reshape(-1, out))


def _compute_image_gradient(
    shape: tuple[int, ...], kernel: Kernel, stride: int, cotangent: Features
) -> Image:
    """A forward convolution, which gives each block of `stride` by `stride` pixels as channels."""
    height, width = (math.ceil(size / stride) for size in kernel.shape[:2])
    padding = (0, height * stride - kernel.shape[0]), (0, width * stride - kernel.shape[1])
    kernel = jnp.pad(kernel, (*padding, (0, 0), (0, 0)))
    kernel = kernel.reshape(height, stride, width, -1, kernel.shape[3])
    flipped = kernel[::-1, :, ::-1].transpose(0, 2, 4, 1, 3)
    flipped = flipped.reshape(height, width, cotangent.shape[2], -1)
    blocks = convolve_native(cotangent, flipped, 1, [(height - 1,) * 2, (width - 1,) * 2])
    rows, columns, _ = blocks.shape
    image = blocks.reshape(rows, columns, stride, -1).swapaxes(1, 2)
    image = image.reshape(rows * stride, columns * stride, -1)
    edges = [(0, target - size, 0) for target, size in zip(shape, image.shape, strict=True)]
    return optimization_barrier(jax.lax.pad(image, 0.0, edges))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _cpu_convolve(image: Image, kernel: Kernel, stride: int) -> Features:
    """`convolve_native`, with derivatives whose transposes are fast inside a loop."""
    is_large = image.size >= _LARGE_IMAGE_SIZE
    return (convolve_native if is_large else _convolve_im2col)(image, kernel, stride)


def _cpu_convolve_jvp(stride: int, primals: tuple, tangents: tuple) -> tuple[Features, Features]:
    (image, kernel), (d_image, d_kernel), terms = primals, tangents, []
    features = _cpu_convolve(image, kernel, stride)
    if not isinstance(d_kernel, SymbolicZero):
        im2col = functools.partial(_convolve_im2col, stride=stride)
        if image.size >= _LARGE_IMAGE_SIZE:  # Gather its patches in the backward pass only.
            terms.append(jax.checkpoint(im2col, prevent_cse=False)(image, d_kernel))
        else:
            features, term = jax.jvp(functools.partial(im2col, image), (kernel,), (d_kernel,))
            terms.append(term)
    if not isinstance(d_image, SymbolicZero):
        backward = functools.partial(_compute_image_gradient, image.shape, kernel, stride)
        terms += jax.linear_transpose(backward, features)(d_image)
    return features, functools.reduce(jnp.add, terms)


_cpu_convolve.defjvp(_cpu_convolve_jvp, symbolic_zeros=True)


def convolve(image: Image, kernel: Kernel, stride: int) -> Features:
    """Return the unpadded convolution of one image."""
    return jax.lax.platform_dependent(
        image,
        kernel,
        cpu=lambda image, kernel: _cpu_convolve(image, kernel, stride),
        default=functools.partial(convolve_native, stride=stride),
    )
