"""One environment contract, and adapters to it."""

from envs_jax.base import Box, Discrete, Env, JaxEnv, Space, Spec, TimeStep
from envs_jax.brax_env import from_brax
from envs_jax.conformance import check_env
from envs_jax.duel import make_duel
from envs_jax.extras import import_extra
from envs_jax.gymnasium_env import from_gymnasium
from envs_jax.gymnax_env import from_gymnax
from envs_jax.jaxmarl_env import from_jaxmarl
from envs_jax.layout import ObservationField, flatten_observation, unflatten_observation
from envs_jax.navix_env import from_navix
from envs_jax.oran import ORAN
from envs_jax.pgx_env import from_pgx
from envs_jax.registry import make, names

__all__ = [
    "ORAN",
    "Box",
    "Discrete",
    "Env",
    "JaxEnv",
    "ObservationField",
    "Space",
    "Spec",
    "TimeStep",
    "check_env",
    "flatten_observation",
    "from_brax",
    "from_gymnasium",
    "from_gymnax",
    "from_jaxmarl",
    "from_navix",
    "from_pgx",
    "import_extra",
    "make",
    "make_duel",
    "names",
    "unflatten_observation",
]
