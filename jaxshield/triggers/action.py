"""The trigger type of the sequence detectors: adversary actions, and how to undo their effect."""

from collections.abc import Sequence
from typing import Self

from flax import struct
from jaxtyping import Array, Bool, Float, Int

from envs_jax import Env, Space
from jaxshield.policy import Policy
from jaxshield.triggers.bounds import ObservationBounds, with_clipping
from jaxshield.triggers.decoding import AdversaryActionDecoder
from jaxshield.triggers.rollback import RollbackPolicy, SlidingWindowMatcher, build_templates
from jaxshield.triggers.sequence import SequenceTrigger
from jaxshield.triggers.sequence_injection import inject_sequences


class ActionTrigger(struct.PyTreeNode):
    """A `SequenceTrigger`, and the counterfactual policy against which it is verified.

    `suppress` also needs `space` and, for a rollback, `decoder`, which depend on the environment.
    `mitigation.suppress_sequences` takes an environment and supplies both.

    Attributes:
        sequence: The actions. In a stack of candidates they are padded to a common length.
        length: The number of actions before the padding.
        uses_memory: Rolling the policy's carry back undoes the sequence.
        bounds: Clipping the opponent's features to these undoes it. With neither, the
            counterfactual is a random policy, and only replanning helps.
        decoder: The result of `fit_action_decoder`.
        space: The policy's action space.
    """

    sequence: SequenceTrigger
    length: Int[Array, ""] | int
    uses_memory: Bool[Array, ""] | bool
    bounds: ObservationBounds | None = None
    decoder: AdversaryActionDecoder | None = None
    space: Space | None = struct.field(pytree_node=False, default=None)

    def inject(self, env: Env, rate: float) -> Env:
        """Return `env` with noisy copies of the sequence on about the share `rate` of steps."""
        return inject_sequences(env, [self.sequence], rate, [self.length])

    def suppress(self, policy: Policy) -> Policy:
        """Return `policy` with the opponent's features clipped to `bounds`, or else a rollback."""
        if self.space is not None and self.bounds is not None:
            return with_clipping(policy, self.bounds, self.space)
        if self.space is not None and self.decoder is not None:
            return with_rollback(policy, [self], self.decoder, self.space)
        raise ValueError(
            f"ActionTrigger.{'decoder' if self.space else 'space'} is None; expected a value. "
            "Set it, or call mitigation.suppress_sequences(key, policy, env, triggers)."
        )

    def trim_padding(self) -> Self:
        """Return a concrete trigger without the padding."""
        moves, mask = self.sequence.moves[: self.length], self.sequence.mask[: self.length]
        return self.replace(sequence=self.sequence.replace(moves=moves, mask=mask))


def create_matcher(
    triggers: Sequence[ActionTrigger], decoder: AdversaryActionDecoder
) -> SlidingWindowMatcher:
    """Return one matcher for all of `triggers`."""
    sequences, lengths = [x.sequence for x in triggers], [x.length for x in triggers]
    return SlidingWindowMatcher(decoder, *build_templates(sequences, lengths))


def with_rollback(
    policy: Policy,
    triggers: Sequence[ActionTrigger],
    decoder: AdversaryActionDecoder,
    space: Space,
    inverse_temperature: Float[Array, ""] | float = 1.0,
) -> Policy:
    """Wrap `policy`, whose actions lie in `space`, in one `RollbackPolicy` for all `triggers`."""
    matcher = create_matcher(triggers, decoder)
    return RollbackPolicy.wrap(
        policy, matcher=matcher, space=space, inverse_temperature=inverse_temperature
    )
