"""Names for the features of observation vectors."""

from collections.abc import Sequence

_CLASSIC_TASK_FEATURES = {
    "Acrobot": "cos θ1, sin θ1, cos θ2, sin θ2, angular velocity 1, angular velocity 2",
    "CartPole": "cart position, cart velocity, pole angle, pole angular velocity",
    "InvertedDoublePendulum": "cart position, sin θ1, sin θ2, cos θ1, cos θ2, cart velocity, "
    "angular velocity 1, angular velocity 2",
    "LunarLander": "x, y, x velocity, y velocity, angle, angular velocity, left leg, right leg",
    "MountainCar": "position, velocity",
    "MountainCarContinuous": "position, velocity",
    "Pendulum": "cos θ, sin θ, angular velocity",
}


def get_feature_names(
    env_id: str, shape: tuple[int, ...], declared_names: Sequence[str] | None
) -> tuple[str, ...] | None:
    """Return `declared_names`, or else a classic task's names, if their count matches `shape`."""
    if declared_names is None:
        listed = _CLASSIC_TASK_FEATURES.get(env_id.partition("-")[0])
        declared_names = listed.split(", ") if listed else []
    names = tuple(map(str, declared_names))
    return names if names and (len(names),) == tuple(shape) else None
