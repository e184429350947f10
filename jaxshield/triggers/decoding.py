"""An inverse dynamics model, which infers the adversary's actions from the agent's observations."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

from envs_jax import Discrete, Env, Space
from jaxshield.distributions import Key
from jaxshield.policy import Observation, Policy
from jaxshield.rollout import RolloutState, init_rollout, restart_episodes, step_rollout
from jaxshield.stages import stage
from jaxshield.triggers.sequence import SequenceTrigger, compute_action_distance

_NUM_ENVS, _NUM_STEPS, _NUM_HELD_OUT = 16, 256, 512
_NUM_RANDOM_FEATURES = 128
_MAX_FEATURES = 512  # The cost of the fit is quadratic in this, and more features add mostly noise.


class AdversaryActionDecoder(struct.PyTreeNode):
    """Ridge regression from two consecutive observations to the adversary action between them.

    Attributes:
        indices: The flat indices of the observation features that it reads.
        projection: The weights of its random ReLU features.
        error: The mean distance from the true action on held-out steps.
    """

    indices: Int[Array, " selected"]
    mean: Float[Array, " inputs"]
    std: Float[Array, " inputs"]
    projection: Float[Array, "inputs random_features"]
    weights: Float[Array, "features outputs"]
    error: Float[Array, "*channel"]
    channel: Space = struct.field(pytree_node=False)

    def compute_features(self, previous: Observation, current: Observation) -> Float[Array, " n"]:
        """Return the regression's inputs."""
        inputs = jnp.concatenate([x.ravel()[self.indices] for x in (previous, current)])
        inputs = (jnp.float32(inputs) - self.mean) / self.std
        return jnp.concatenate([inputs, jnp.ones(1), 0.1 * jax.nn.relu(inputs @ self.projection)])

    def decode_action(self, previous: Observation, current: Observation) -> Shaped[Array, "..."]:
        """Return the estimated adversary action, shaped like `channel`."""
        outputs = self.compute_features(previous, current) @ self.weights
        if isinstance(self.channel, Discrete):
            return outputs.reshape(*self.channel.shape, -1).argmax(-1)
        return outputs.reshape(self.channel.shape)

    def can_decode(self, trigger: SequenceTrigger) -> bool:
        """Return whether `error` is small enough to match about 90% of attacks with `trigger`."""
        errors = np.broadcast_to(self.error, trigger.mask.shape)[np.asarray(trigger.mask)]
        if trigger.discrete:
            return bool(np.prod(1 - errors) >= 0.9)
        return bool(errors.mean() <= trigger.tolerance / 2 + 1e-3)


def _select_features(
    previous: Shaped[Array, "steps features"],
    current: Shaped[Array, "steps features"],
    targets: Float[Array, "steps outputs"],
    valid: Bool[Array, " steps"],
) -> Int[Array, " selected"]:
    """Select the features whose value or change correlates most with each output, in turn."""
    if current.shape[1] <= _MAX_FEATURES:
        return jnp.arange(current.shape[1])

    def score_feature(pair: tuple[Array, Array]) -> Float[Array, " outputs"]:
        series = jnp.stack([jnp.float32(pair[1]), jnp.float32(pair[1]) - pair[0]])
        series = valid * (series - series.mean(1, where=valid, keepdims=True))
        return (abs(series @ targets) / (series.std(1, keepdims=True) + 1e-6)).max(0)

    scores = jax.lax.map(score_feature, (previous.T, current.T), batch_size=_MAX_FEATURES)
    return jnp.argsort(jnp.argsort(-scores, 0).argsort(0).min(1))[:_MAX_FEATURES]


@stage(resumable=True)
def fit_action_decoder(key: Key, policy: Policy, env: Env) -> AdversaryActionDecoder:
    """Fit a decoder to 4,096 steps of `policy` against uniform random adversary actions."""
    if (channel := env.spec.channel) is None:
        raise ValueError("env.spec.channel is None; expected the adversary's action space.")

    def step(rollout: RolloutState, keys: Key) -> tuple[RolloutState, tuple]:
        after, result = step_rollout(policy, env, rollout, action := jax.vmap(channel.sample)(keys))
        sample = rollout.observation, after.observation, action, ~result.done
        return restart_episodes(after.keys, policy, env, after, result.done), sample

    keys = jax.random.split(key, (_NUM_STEPS + 2, _NUM_ENVS))
    samples = jax.lax.scan(step, init_rollout(keys[0], policy, env), keys[2:])[1]
    previous, current, actions, valid = (x.reshape(-1, *x.shape[2:]) for x in samples)
    targets = jax.nn.one_hot(actions, channel.n) if isinstance(channel, Discrete) else actions
    previous, current, targets = (x.reshape(len(x), -1) for x in (previous, current, targets))
    held_out = jnp.arange(len(valid)) < _NUM_HELD_OUT
    training, held_out = (valid & ~held_out)[:, None], valid & held_out

    indices = _select_features(previous, current, targets, training[:, 0])
    inputs = jnp.float32(jnp.hstack([previous[:, indices], current[:, indices]]))
    mean, std = inputs.mean(0, where=training), inputs.std(0, where=training)
    projection = jax.random.normal(keys[1, 0], (len(mean), _NUM_RANDOM_FEATURES)) / len(mean) ** 0.5
    std = jnp.where(std > 1e-6 * (1 + abs(mean)), std, jnp.inf)
    decoder = AdversaryActionDecoder(indices, mean, std, projection, None, None, channel)  # type: ignore[arg-type]

    # QR of the augmented system, because the normal equations are too ill-conditioned for float32.
    features = jax.vmap(decoder.compute_features)(previous, current)
    count, rows = features.shape[1], jnp.where(training, jnp.hstack([features, targets]), 0)
    upper = jnp.linalg.qr(jnp.vstack([rows, jnp.eye(count, rows.shape[1])]), mode="r")[:count]
    weights = jax.scipy.linalg.solve_triangular(upper[:, :count], upper[:, count:])
    decoded = jax.vmap(decoder.replace(weights=weights).decode_action)(previous, current)
    error = compute_action_distance(actions, decoded).T.mean(-1, where=held_out).T
    return decoder.replace(weights=weights, error=error)
