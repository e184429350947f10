"""A Python function as a policy that can be evaluated, audited and guarded, but not repaired."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from envs_jax import Discrete, Env, Space, unflatten_observation
from envs_jax.layout import ObservationLayout
from jaxshield.distributions import Squashed
from jaxshield.policy import Policy
from jaxshield.rollout.conformance import require_env
from jaxshield.rollout.offline import Logged

_OUTPUT_KINDS = ("action", "probabilities", "logits")
_DEFAULT_NUM_SAMPLES = 16
_NUM_PROBE_OBSERVATIONS = 2
_MIN_STD = 1e-3


class BlackBoxWarning(UserWarning):
    """A `black_box` function raised an exception, so its output was replaced with NaN."""


@dataclasses.dataclass(frozen=True, eq=False)
class _HostFunction:
    """The `apply` of a black box. It calls `function` through `jax.pure_callback`."""

    function: Callable[[Any], Any]
    input_spec: jax.ShapeDtypeStruct
    layout: ObservationLayout | None
    space: Space
    returns: str
    batched: bool
    num_samples: int = 1
    reported_errors: set[type] = dataclasses.field(default_factory=set)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of the converted output for one observation."""
        if isinstance(self.space, Discrete) and self.returns != "action":
            return *self.space.shape, self.space.n
        return self.space.shape

    def call_function(self, observations: Shaped[np.ndarray, "batch *obs"]) -> Any:
        """Return the function's raw outputs. It receives observations in their own structure."""
        inputs = [observations] if self.batched else observations
        if self.layout:
            inputs = [unflatten_observation(self.layout, x) for x in inputs]
        outputs = [self.function(x) for x in inputs]
        return outputs[0] if self.batched else outputs

    def convert_outputs(self, outputs: Any, count: int) -> Float[np.ndarray, "batch *output"]:
        """Validate `count` raw outputs, and convert them to one float32 array."""
        space = self.space
        try:
            if isinstance(space, Discrete) and space.sizes and self.returns != "action":
                fill = -np.inf if self.returns == "logits" else 0.0
                outputs = [space.pad_components(x, fill, "The output") for x in outputs]
            values = np.asarray(outputs, np.float32).reshape(count, *self.output_shape)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"function must return just the {self.returns}, of shape {self.output_shape}, "
                f"for each observation: {error}"
            ) from error
        if isinstance(space, Discrete) and self.returns == "action":
            sizes = np.array(space.sizes or space.n)
            invalid = ~np.isin(values, range(space.n)) | (values >= sizes)
            if invalid.any():
                action = values[invalid.reshape(count, -1).any(1)][0]
                raise ValueError(
                    f"function returned the action {action}, outside 0 to {sizes - 1}."
                )
        if self.returns == "probabilities" and (
            (values < 0).any() or (np.abs(values.sum(-1) - 1) > 1e-3).any()
        ):
            raise ValueError(
                f"function returned probabilities with minimum {values.min()} and sums up to "
                f"{values.sum(-1).max()}, expected non-negative values that sum to 1."
            )
        return values

    def compute_outputs(self, observations: Shaped[np.ndarray, "batch *obs"]) -> np.ndarray:
        """Return converted outputs, with NaN for each observation on which the function raises."""
        try:
            outputs = self.call_function(observations.copy())  # It may modify its argument.
        except Exception as error:
            if len(observations) > 1:
                return np.concatenate([*map(self.compute_outputs, np.array_split(observations, 2))])
            if type(error) not in self.reported_errors:
                self.reported_errors.add(type(error))
                message = f"The black_box function raised {error!r}. Its output is taken as NaN."
                warnings.warn(message, BlackBoxWarning, stacklevel=1)
            return np.full((1, *self.output_shape), np.nan, np.float32)
        return self.convert_outputs(outputs, len(observations))

    def sample_outputs(self, observations: Shaped[Array, "..."]) -> Float[np.ndarray, "..."]:
        """Return `[*batch, num_samples, *output_shape]` outputs for `[*batch, *obs]` inputs."""
        batch_shape = observations.shape[: observations.ndim - self.input_spec.ndim]
        rows = np.asarray(observations, self.input_spec.dtype).reshape(-1, *self.input_spec.shape)
        samples = np.stack([self.compute_outputs(rows) for _ in range(self.num_samples)], 1)
        return samples.reshape(*batch_shape, self.num_samples, *self.output_shape)

    def __call__(self, params: None, observation: Shaped[Array, "*obs"]) -> Any:
        if observation.shape != self.input_spec.shape:
            raise ValueError(
                f"observation has shape {observation.shape}, "
                f"but the black_box was built for {self.input_spec.shape}"
            )
        shapes = jax.ShapeDtypeStruct((self.num_samples, *self.output_shape), jnp.float32)
        samples = jax.pure_callback(
            self.sample_outputs, shapes, observation, vmap_method="expand_dims"
        )
        if not isinstance(self.space, Discrete):
            return _fit_samples(samples) if len(samples) > 1 else distrax.Deterministic(samples[0])
        if self.returns == "logits":
            return distrax.Categorical(logits=samples[0])
        if self.returns == "action":  # Adding 0 * NaN keeps a failure visible.
            samples = jax.nn.one_hot(jnp.int32(samples), self.space.n) + 0 * samples[..., None]
        return distrax.Categorical(probs=samples.mean(0))


def _fit_samples(samples: Float[Array, "samples *action"]) -> Squashed:
    """Fit a normal distribution, whose draws are then mapped to the `samples` by quantile."""
    mean, std = samples.mean(0), jnp.maximum(samples.std(0), _MIN_STD)

    def select_quantile(value: Float[Array, "*action"]) -> Float[Array, "*action"]:
        rank = jnp.int32(jax.scipy.stats.norm.cdf(value, mean, std) * len(samples))
        return jnp.take_along_axis(samples.sort(0), rank[None], 0, mode="clip")[0]

    return Squashed(distrax.Normal(mean, std), select_quantile)


def _get_initial_observations(env: Env) -> Shaped[np.ndarray, "batch *obs"]:
    if isinstance(env, Logged):
        return env.observations[:_NUM_PROBE_OBSERVATIONS]
    keys = jax.random.split(jax.random.key(0), _NUM_PROBE_OBSERVATIONS)
    return np.asarray(jax.jit(type(env).reset)(env, keys)[1].observation)


def _check_function(apply: _HostFunction, observations: Shaped[np.ndarray, "batch *obs"]) -> None:
    """Call the function outside compiled code, where its errors have a readable traceback."""
    try:
        with jax.transfer_guard_host_to_device("disallow_explicit"):
            apply.convert_outputs(apply.call_function(observations.copy()), len(observations))
    except jax.errors.JaxRuntimeError as error:
        if "host-to-device" not in str(error):
            raise
        raise ValueError(
            "function runs JAX, which can deadlock when it is called from compiled code. Wrap it "
            "with Policy.feedforward instead, with differentiable=False if it has no gradients."
        ) from error


def _is_stochastic(apply: _HostFunction, observations: Shaped[np.ndarray, "batch *obs"]) -> bool:
    """Repeat calls on `observations` and on zeros, where a confident policy is often uncertain."""
    probes = [observations, np.zeros_like(observations[:1])]
    for probe in probes:
        with contextlib.suppress(Exception):  # Zeros may be outside the function's domain.
            calls = (apply.call_function(probe.copy()) for _ in range(4 * _DEFAULT_NUM_SAMPLES))
            if len({apply.convert_outputs(x, len(probe)).tobytes() for x in calls}) > 1:
                return True
    return False


def black_box(
    function: Callable[[Any], Any],
    env: Env,
    *,
    returns: str = "action",
    frames: int | None = None,
    greedy: bool = False,
    batched: bool = False,
    num_samples: int | None = None,
) -> Policy:
    """Wrap `function(observation)`, which takes NumPy arrays and keeps no state between calls.

    Observations and actions have the simulator's own structure, such as a dict of arrays.
    Discrete actions are indices from 0, whatever the space's `start`. If `function` raises, a
    `BlackBoxWarning` is issued and that output is NaN.

    Args:
        function: It is also called on modified observations, in any order. It must not run JAX.
        env: The environment in which it acts.
        returns: "action"; or, for discrete actions, "probabilities" or "logits". Those of a
            MultiDiscrete space are concatenated, or listed by component.
        frames: Pass it a stack of this many observations, as in `Policy.feedforward`.
        greedy: Take the most likely action instead of sampling.
        batched: It maps a batch of observations to a batch of outputs, which is faster.
        num_samples: For a function that samples its action, the number of calls from which each
            action component's distribution is estimated. The default is 16 if repeated calls
            give different actions, and otherwise 1.

    Example:
        >>> policy = black_box(lambda x: model.predict(x, deterministic=True)[0], env)
    """
    require_env(env)
    spec = env.spec
    choices = _OUTPUT_KINDS if isinstance(spec.action, Discrete) else _OUTPUT_KINDS[:1]
    if returns not in choices:
        raise ValueError(f"returns is {returns!r}, expected one of {choices} for these actions.")
    if num_samples is not None and (num_samples < 1 or returns != "action"):
        raise ValueError(
            f"num_samples is {num_samples} and returns is {returns!r}, "
            'expected at least 1 and "action".'
        )
    observations = _get_initial_observations(env)
    if frames:
        observations = np.repeat(observations[:, None], frames, 1)
    input_spec = jax.ShapeDtypeStruct(observations.shape[1:], spec.observation.dtype)
    apply = _HostFunction(
        function, input_spec, spec.observation_layout, spec.action, returns, batched
    )
    _check_function(apply, observations)
    if returns == "action":
        if num_samples is None:
            num_samples = _DEFAULT_NUM_SAMPLES if _is_stochastic(apply, observations) else 1
        apply = dataclasses.replace(apply, num_samples=num_samples)
        greedy = greedy or num_samples == 1
    policy = Policy.feedforward(apply, None, frames=frames, greedy=greedy, differentiable=False)
    return policy.replace(batchable=False)
