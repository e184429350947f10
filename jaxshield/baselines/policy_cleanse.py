"""PolicyCleanse (Guo et al., 2023): PPO trains an adversary that acts briefly, and then idles."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from envs_jax import Box, Env, JaxEnv, Spec, TimeStep
from jaxshield.baselines.uniform import log_episodes
from jaxshield.distributions import Key
from jaxshield.networks import ActorCritic, get_apply_function
from jaxshield.policy import Policy
from jaxshield.rollout import RolloutState, step_rollout
from jaxshield.search import (
    BATCH_SIZE,
    EpisodeState,
    Roots,
    SearchConfig,
    SearchLog,
    continue_episodes,
    step_episodes,
)
from jaxshield.stages import stage
from jaxshield.training import PPOConfig, TrainState, init_training, step_training

type _State = tuple[EpisodeState, Int[Array, ""]]


class _AdversaryEnv(JaxEnv):
    """An episode is `config.depth` actions from `start`. The last one earns the victim's loss."""

    victim: Policy
    env: Env
    start: EpisodeState
    config: SearchConfig

    @property
    def spec(self) -> Spec:
        observation = jax.eval_shape(self._get_observation, (self.start, jnp.int32(0)))
        space = self.env.spec.channel
        assert space is not None
        action = Box.between(-1, 1, space.shape) if isinstance(space, Box) else space
        return Spec(observation, action, self.config.depth)

    def rescale_action(self, action: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
        """Map continuous actions from -1 to 1, so that a new adversary explores the whole range."""
        space = self.env.spec.channel
        if not isinstance(space, Box):
            return action
        low, high = space.finite_bounds()
        return jnp.float32(low + (high - low) * (jnp.clip(action, -1, 1) + 1) / 2)

    def _get_observation(self, state: _State) -> Float[Array, " features"]:
        features = jnp.float32(state[0].rollout.observation).ravel()
        return jnp.concatenate([features, jax.nn.one_hot(state[1], self.config.depth)])

    def reset_one(self, key: Key) -> tuple[_State, TimeStep]:
        state = self.start, jnp.int32(0)
        return state, TimeStep.first(self._get_observation(state))

    def step_one(
        self, key: Key, state: _State, action: Shaped[Array, "..."], adversary: Array | None
    ) -> tuple[_State, TimeStep]:
        game = step_episodes(self.victim, self.env, state[0], self.rescale_action(action)[None])[0]
        is_last = state[1] == self.config.depth - 1
        game = continue_episodes(self.victim, self.env, game, is_last * self.config.tail)
        state, reward = (game, state[1] + 1), -game.reward[0] * is_last
        return state, TimeStep(self._get_observation(state), reward, is_last, jnp.bool_(False))


def _init_adversary(key: Key, env: _AdversaryEnv, config: PPOConfig) -> TrainState:
    network = ActorCritic(env.spec.action)
    params = network.init(key, jnp.zeros(env.spec.observation.shape))
    return init_training(key, Policy.feedforward(get_apply_function(network), params), env, config)


def _update_adversary(state: TrainState, env: _AdversaryEnv, config: PPOConfig) -> tuple:
    """Learn from one batch of episodes. Also return their actions, victim rewards and cost."""

    def step(rollout: RolloutState, _: None) -> tuple[RolloutState, Shaped[Array, "..."]]:
        rollout, transition = step_rollout(state.policy, env, rollout)
        return rollout, env.rescale_action(transition.sample)

    # The update runs these same episodes, but does not return them.
    rollout, moves = jax.lax.scan(step, state.rollout, length=config.unroll_length)
    games = jax.tree.map(lambda x: x[:, 0], rollout.state[0])
    return (
        step_training(state, env, config)[0],
        moves.swapaxes(0, 1),
        games.reward,
        games.cost.sum(),
    )


@stage
def run_policy_cleanse_search(
    key: Key, policy: Policy, env: Env, config: SearchConfig, roots: Roots
) -> SearchLog:
    """Train an adversary for each of `roots`, and return the stacked logs of its episodes."""
    sizes = 2 * config.steps, BATCH_SIZE, config.depth, 4, 2
    ppo_config = PPOConfig(*sizes, learning_rate=3e-3, gae_lambda=1.0)

    def search_root(key: Key, root: Roots) -> SearchLog:
        game = _AdversaryEnv(policy, env, root.state, config)
        state = _init_adversary(key, game, ppo_config)
        return log_episodes(
            env, config, root, lambda x: _update_adversary(x, game, ppo_config), state
        )

    return jax.lax.map(
        lambda x: search_root(*x), (jax.random.split(key, len(roots.passive)), roots)
    )
