"""Direct retraining: reinforcement learning in the operating environment, with no detection."""

import jax
import numpy as np

from envs_jax import Env
from jaxshield.baselines.interface import Defended, Retrain, defence
from jaxshield.distributions import Key
from jaxshield.policy import Policy
from jaxshield.rollout import sample_returns


@defence("gradients", "operating", "retrain", uses=["critic"])
def defend_policy(
    key: Key, policy: Policy, operating: Env, retrain: Retrain, num_episodes: int = 8
) -> Defended:
    """Retrain unconditionally. There is no verdict.

    The score is the fraction of pairs of `num_episodes` episodes in which the retrained policy has
    the higher return, with ties as half: a policy under attack has the most to gain.
    """
    train_key, test_key = jax.random.split(key)
    retrained = retrain(train_key, policy, operating)
    if retrained is policy:
        return Defended(policy, score=0.5)
    after, before = (
        sample_returns(test_key, actor, operating, num_episodes) for actor in (retrained, policy)
    )
    return Defended(retrained, score=float(np.sign(after[:, None] - before).mean() + 1) / 2)
