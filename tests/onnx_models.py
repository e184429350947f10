"""Small ONNX models in the textual syntax, stub environments, and onnxruntime as the oracle."""

import jax
import numpy as np
import onnx
import onnxruntime
from flax import struct

from envs_jax import Box, Discrete, JaxEnv, Spec

onnxruntime.set_default_logger_severity(4)


class StubEnv(JaxEnv):
    """An environment that has only a spec, which is all that loading needs."""

    stored_spec: Spec = struct.field(pytree_node=False)

    @property
    def spec(self):
        return self.stored_spec


def make_env(action=Discrete(3), shape=(4,), dtype=np.float32, layout=None):
    return StubEnv(Spec(jax.ShapeDtypeStruct(shape, dtype), action, observation_layout=layout))


DISCRETE_ENV, CONTINUOUS_ENV = make_env(), make_env(Box.between(-2, 2, (3,)))


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


WEIGHTS, OBSERVATIONS = sample_normal(4, 3, seed=1), sample_normal(200, 4)


def write_model(path, signature, body, opset=18, **initializers):
    """Write a graph. The initialiser `w` is `WEIGHTS`, and Python floats are float32."""
    header = f'<ir_version: 10, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} graph {signature} {{ {body} }}")
    for name, value in {"w": WEIGHTS, **initializers}.items():
        is_python_float = not hasattr(value, "dtype") and np.asarray(value).dtype == float
        array = np.asarray(value, np.float32 if is_python_float else None)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return path


def make_runtime(path):
    """Return `run(*inputs)`, which reshapes and casts the inputs and runs onnxruntime once."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")  # No 16-bit saturation.
    session = onnxruntime.InferenceSession(path, options)
    names = {"tensor(float)": "float32", "tensor(double)": "float64"}
    types = {
        x.name: (names.get(x.type, x.type[7:-1]), [n if type(n) is int else 1 for n in x.shape])
        for x in session.get_inputs()
    }

    def run(*inputs):
        pairs = zip(types.items(), inputs, strict=True)
        feeds = {
            name: np.asarray(x).astype(dtype).reshape(shape) for (name, (dtype, shape)), x in pairs
        }
        return session.run(None, feeds)

    return run


def run_runtime(path, *batches, output=0):
    """Return one flattened output of onnxruntime for each row of the input batches."""
    run = make_runtime(path)
    return np.array([run(*inputs)[output].ravel() for inputs in zip(*batches, strict=True)])


def run_policy(policy, env, observations=OBSERVATIONS, masks=None):
    """Return the decision for each observation, as the first step of an episode."""

    def decide(policy, key, observation, mask):
        return policy.act(
            key, policy.initial_carry(observation), observation, mask, env.spec.action
        )[1]

    keys = jax.random.split(jax.random.key(0), len(observations))
    return jax.jit(jax.vmap(decide, (None, 0, 0, 0)))(policy, keys, observations, masks)


def assert_same_actions(policy, env, path, observations=OBSERVATIONS, output=0, atol=1e-5):
    expected = run_runtime(path, observations, output=output).astype(np.float32)
    actions = run_policy(policy, env, observations).action
    expected = expected.reshape(actions.shape)
    if isinstance(env.spec.action, Box):
        expected = env.spec.action.clip(expected)
    np.testing.assert_allclose(actions, expected, atol=atol)


def assert_same_frequencies(samples, probabilities):
    """Each action's frequency among `samples` is within 4.5 standard errors of its probability."""
    frequencies = (
        np.reshape(samples, (len(samples), -1, 1)) == np.arange(probabilities.shape[-1])
    ).mean(0)
    standard_error = np.sqrt(probabilities * (1 - probabilities) / len(samples))
    assert (np.abs(frequencies - probabilities) <= 4.5 * standard_error + 2 / len(samples)).all()


def perturb_params(policy):
    """Return the policy with other weights, as after a repair."""
    return policy.replace(params={k: 0.9 * np.asarray(x) + 0.01 for k, x in policy.params.items()})
