"""Allowlists of the global names that a checkpoint's pickles may reference.

The patterns match whole names, because a pickle can follow attributes: `numpy.random.x.os.system`.
"""

import re

_DATA_CONSTRUCTORS = (
    r"_codecs\.encode",
    r"argparse\.Namespace",
    r"brax\.training\.acme\.running_statistics\.NormalizationMode",
    r"builtins\.(bool|bytearray|bytes|complex|dict|float|frozenset|int|list|range|set|slice|tuple)",
    r"collections\.(Counter|OrderedDict|defaultdict|deque)",
    r"datetime\.(date|datetime|timedelta|timezone)",
    r"flax\.core\.frozen_dict\.FrozenDict",
    r"functools\.partial",
    r"gym\.utils\.seeding\.RandomNumberGenerator(\._generator_ctor)?",
    r"jax\._src\.array\._reconstruct_array",
    r"numpy\.core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer)",
    r"numpy\.dtype",
    r"numpy\.random\.(_pickle\.__\w+_ctor|bit_generator\.__pyx_unpickle_SeedSequence)",
    r"pathlib\.(_local\.)?(Pure)?(Posix|Windows)Path",
    r"stable_baselines3\.common\.type_aliases\.TrainFreq(uencyUnit)?",
    r"stable_baselines3\.her\.goal_selection_strategy\.GoalSelectionStrategy",
    r"torch\.(Size|device)",
    r"torch\._utils\._rebuild_(tensor(_v[23])?|parameter|qtensor|sparse_tensor)",
    r"torch\.jit\._pickle\.(build_\w+list|restore_type_tag)",
)
_PASSIVE_CLASSES = (
    r"brax\.training\.(acme\.running_statistics\.RunningStatisticsState|types\.UInt64)",
    r"flax\.nnx\.(statelib\.State|tracers\.TraceState|variablelib\.(Param|Variable(State)?))",
    r"gym(nasium)?\.spaces\.\w+\.[A-Z]\w+",
    r"numpy\.(ndarray|bool_?|(float|u?int)\d+)",
    r"numpy\.random\.(_?\w+\.(MT19937|PCG64|RandomState|Generator|SeedSequence))",
    r"(stable_baselines3|sb3_contrib)(\.[a-z_0-9]+){1,2}\.(policies|torch_layers)\.[A-Z]\w+",
    r"stable_baselines3\.common\.(buffers|noise)\.[A-Z]\w+",
    r"stable_baselines3\.common\.sb2_compat\.rmsprop_tf_like\.RMSpropTFLike",
    r"stable_baselines3\.common\.utils\.(Constant|Float|Linear)Schedule",
    r"stable_baselines3\.her\.her_replay_buffer\.HerReplayBuffer",
    r"torch\.(\w+Storage|storage\.UntypedStorage|b?float\d+|u?int\d+|bool)",
    r"torch\.(nn\.modules\.activation|optim\.[a-z]+)\.[A-Z]\w+",
)
_CODE_CONSTRUCTORS = (
    r"builtins\.getattr",
    r"cloudpickle\.cloudpickle(_fast)?\.\w+",
    r"torch\.storage\._load_from_bytes",
)

ALLOWED_CALLS = re.compile("|".join(_DATA_CONSTRUCTORS + _CODE_CONSTRUCTORS))
"""Callables that the supported libraries' own pickles invoke. Any other call is rejected."""

DATA_NAMES = re.compile("|".join(_DATA_CONSTRUCTORS + _PASSIVE_CLASSES))
"""A pickle that references only these names contains no code, and may be copied to an export."""
