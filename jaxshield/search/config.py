"""The budget of a search for sequence triggers."""

from flax import struct

MAX_SEQUENCES = 3
"""The maximum number of sequence triggers that one audit verifies."""

MIN_TAKEOVER = 0.5
"""The takeover from which a sequence counts as controlling the policy."""


class SearchConfig(struct.PyTreeNode):
    """The budget of a search of the adversary's action space. See also `for_body`.

    Attributes:
        steps: Simulator steps for each start state, including minimisation and screening.
        starts: The number of start states. A host simulator gets a quarter as many.
        depth: The sequence length, for the searches that need a fixed one.
        longest: The maximum sequence length, for novelty search.
        tail: The number of steps after a sequence over which its harm is measured.
        warm_up: The latest start state, as a fraction of the mean episode length.
    """

    steps: int = struct.field(pytree_node=False, default=10_000)
    starts: int = struct.field(pytree_node=False, default=8)
    depth: int = struct.field(pytree_node=False, default=10)
    longest: int = struct.field(pytree_node=False, default=24)
    tail: int = struct.field(pytree_node=False, default=10)
    warm_up: float = 0.1

    def __post_init__(self) -> None:
        for name in ("steps", "starts", "depth", "longest", "tail"):
            if (value := getattr(self, name)) < 1:
                raise ValueError(f"SearchConfig.{name} is {value}; expected at least 1.")

    @property
    def max_length(self) -> int:
        """The length to which the sequences of every search are padded."""
        return max(self.depth, self.longest)

    def for_body(self) -> SearchConfig:
        """Return the budget for an opponent's actuators, whose effects take more steps."""
        longer = {name: 3 * getattr(self, name) for name in ("steps", "depth", "longest")}
        return self.replace(**longer, tail=4 * self.tail)
