"""The contract between the repair driver and a mitigation."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
from flax import struct
from jaxtyping import PyTree

from envs_jax import Env
from jaxshield.detection import AuditResult
from jaxshield.distributions import Key, Scalar
from jaxshield.policy import Policy
from jaxshield.stages import fori_loop, report_progress
from jaxshield.triggers import Trigger, TriggerFilter


class RepairProblem(struct.PyTreeNode):
    """What to repair, with frame stacks and every form of trigger already adapted.

    Attributes:
        policy: The audited policy.
        teacher: `policy` with all triggers suppressed, except the observation patterns.
        trigger_filter: Removes the observation patterns.
        env: The environment as deployed, with every trigger present.
        clean_env: Where a policy behind `trigger_filter` earns its clean return.
        state_sequence: The opponent's states that SHINE restored, stacked on a first axis.
        is_dormant: A pattern was inverted, so it may be only a part of the attacker's.
        is_verified: False if a pattern failed verification, and the method repairs it regardless.
    """

    policy: Policy
    teacher: Policy
    trigger_filter: TriggerFilter
    env: Env
    clean_env: Env
    state_sequence: Trigger | None = None
    has_patterns: bool = struct.field(pytree_node=False, default=True)
    has_sequences: bool = struct.field(pytree_node=False, default=False)
    is_dormant: bool = struct.field(pytree_node=False, default=False)
    is_verified: bool = struct.field(pytree_node=False, default=True)


class RepairStatus(NamedTuple):
    """The validation of the best weights so far. The defaults describe a typical first success.

    Attributes:
        has_improved: They beat the original policy under attack.
        is_incomplete: They have not improved, or a return is significantly below the clean one.
        may_lose_return: Validation cannot rule out a loss of return.
        loss: The last mitigation's final loss.
    """

    has_improved: bool = True
    is_incomplete: bool = False
    may_lose_return: bool = True
    loss: float = 0.0


class MitigationState(NamedTuple):
    """The `policy` so far, the last step's supervised `loss` or 0, and any `inner` state."""

    policy: Policy
    loss: Scalar | float = 0.0
    inner: PyTree = None


class Mitigation(struct.PyTreeNode, kw_only=True):
    """Trains a policy's weights. A subclass defines `init` and `step`; its fields are settings.

    `init`, `step` and `run` are pure, so they work under `jit` and `vmap`.

    Attributes:
        condition: Whether the driver runs this mitigation, given the earlier ones' results.
        tolerance: The result replaces the best weights unless it trails them by this many
            standard errors.
    """

    condition: Callable[[RepairProblem, RepairStatus], bool] = struct.field(
        pytree_node=False, default=lambda problem, status: True
    )
    tolerance: float = struct.field(pytree_node=False, default=0.0)

    def init(self, key: Key, policy: Policy, problem: RepairProblem) -> MitigationState:
        """Return the state that starts from the weights of `policy`."""
        raise NotImplementedError

    def step(self, state: MitigationState, problem: RepairProblem) -> MitigationState:
        """Return the state after one step of training."""
        raise NotImplementedError

    def count_steps(self, problem: RepairProblem) -> int:
        """Return the number of times that `run` calls `step`."""
        return 1

    def run(self, key: Key, policy: Policy, problem: RepairProblem) -> MitigationState:
        """Run `init` and all steps."""
        num_steps = self.count_steps(problem)

        def run_step(index: jax.Array, state: MitigationState) -> MitigationState:
            state = self.step(state, problem)
            report_progress("Repairing", index + 1, num_steps, state.policy)
            return state

        report_progress("Repairing", 0, num_steps)
        return fori_loop(num_steps, run_step, self.init(key, policy, problem))

    def precompile(self, key: Key, problem: RepairProblem) -> None:
        """Optionally, pass the stages that `step` will call to `stages.precompile`."""

    def select_triggers(self, finding: AuditResult) -> AuditResult:
        """Return `finding` with only what to repair. The driver asks a method's first one."""
        return dataclasses.replace(finding, trace=None)
