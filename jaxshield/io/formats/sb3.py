"""The policies of Stable-Baselines3 and sb3-contrib, which act as their `predict` method does."""

import dataclasses
import math
import re
from typing import Any

import numpy as np

from envs_jax import Box, Discrete
from jaxshield.graphs.builder import Builder
from jaxshield.graphs.network import Head
from jaxshield.io import preprocessing
from jaxshield.io.formats import layers
from jaxshield.io.formats.layers import ONNX_ADVICE, list_torch_layers
from jaxshield.io.formats.sb3_archive import SavedPolicy
from jaxshield.io.formats.sb3_features import FeatureExtractors, get_space_type
from jaxshield.io.pickles import get_type_name, to_array
from jaxshield.io.request import LoadRequest
from jaxshield.policy import Policy

_ACTOR_CRITIC_CLASS = r"(MultiInput)?ActorCritic(Cnn)?Policy"
_POLICY_CLASSES = {
    "actor_critic": rf"stable_baselines3\.common\.policies\.{_ACTOR_CRITIC_CLASS}",
    "recurrent": rf"sb3_contrib\.common\.recurrent\.policies\.Recurrent{_ACTOR_CRITIC_CLASS}",
    "maskable": rf"sb3_contrib\.common\.maskable\.policies\.Maskable{_ACTOR_CRITIC_CLASS}",
    "dqn": r"stable_baselines3\.dqn\.policies\.(DQN|Cnn|MultiInput)Policy",
    "qrdqn": r"sb3_contrib\.qrdqn\.policies\.(QRDQN|Cnn|MultiInput)Policy",
    "sac": r"(stable_baselines3\.sac|sb3_contrib\.tqc)\.policies\.(SAC|TQC|Cnn|MultiInput)Policy",
    "td3": r"stable_baselines3\.td3\.policies\.(TD3|Cnn|MultiInput)Policy",
    "ars": r"sb3_contrib\.ars\.policies\.ARS(Linear)?Policy",
}
_IDENTIFYING_KEYS = {
    "lstm_actor.": "recurrent",
    "value_net.": "actor_critic",
    "q_net.": "dqn",
    "quantile_net.": "qrdqn",
    "actor.log_std": "sac",
    "actor.mu.": "td3",
    "action_net.": "ars",
}
_ACTOR_CRITIC_FAMILIES = "actor_critic", "recurrent", "maskable"
_DETERMINISTIC_FAMILIES = "dqn", "qrdqn", "td3", "ars"
_ACTIVATIONS = {
    f"torch.nn.modules.activation.{name}": name.lower()
    for name in ("ELU", "Mish", "ReLU", "SELU", "SiLU", "Sigmoid", "Softplus", "Tanh")
} | {
    "torch.nn.modules.activation.GELU": "gelu_erf",
    "torch.nn.modules.activation.LeakyReLU": "leaky_relu",
}


def _identify_family(saved: SavedPolicy) -> str:
    """Return the key of `_POLICY_CLASSES` that describes the saved policy."""
    if "policy_class" in saved.settings:
        name = get_type_name(saved.settings["policy_class"])
        for family, pattern in _POLICY_CLASSES.items():
            if re.fullmatch(pattern, name):
                return family
        raise ValueError(
            f"policy_class is {name}, expected a built-in policy of PPO, A2C, TRPO, RecurrentPPO, "
            f"MaskablePPO, DQN, QR-DQN, SAC, TQC, TD3, DDPG or ARS. {ONNX_ADVICE}"
        )
    # `policy.save` records no class. Only the maskable actor-critic has no gSDE arguments.
    for prefix, family in _IDENTIFYING_KEYS.items():
        if any(name.startswith(prefix) for name in saved.weights):
            has_sde_arguments = "use_sde" in saved.settings["policy_kwargs"]
            return "maskable" if family == "actor_critic" and not has_sde_arguments else family
    raise ValueError(
        f"state_dict has the keys {str(list(saved.weights))[:200]}, expected a whole "
        "Stable-Baselines3 policy. Write it with model.policy.save or model.save."
    )


def _check_action_space(request: LoadRequest, space: Any) -> Box | None:
    """Compare the saved action space with the environment's, and return it if it is a Box."""
    space_type = get_space_type(space)
    if space_type == "Box":
        low, high = (to_array(space.state[bound]) for bound in ("low", "high"))
        saved, actual = Box.between(low, high, low.shape), request.require_action_space(Box)
        request.get_output_shape(low.size)
        bounds_match = np.allclose([saved.low, saved.high], [actual.low, actual.high])
        if np.isfinite(actual.low).any() and not bounds_match:
            raise ValueError(
                f"action_space has the bounds {saved.low} to {saved.high}, but the environment's "
                f"are {actual.low} to {actual.high}. Pass it with the wrappers used in training."
            )
        return saved
    actual, sizes = request.require_action_space(Discrete), None
    if space_type == "MultiDiscrete":
        sizes = tuple(to_array(space.state["nvec"]).ravel().tolist())
    elif space_type == "MultiBinary":
        sizes = (2,) * min(int(to_array(space.state["n"])), 2**16)
    elif space_type != "Discrete":
        raise ValueError(
            f"action_space is a {space.name}, expected Box, Discrete, MultiDiscrete or MultiBinary."
        )
    if sizes != actual.sizes:
        raise ValueError(
            f"action_space is {space_type}{str(sizes or '')[:200]}, but the environment takes "
            f"{request.describe_actions()}."
        )
    return None


def _require_normaliser(request: LoadRequest, settings: dict[str, Any], family: str) -> None:
    """Require the `normaliser` option unless the model records that it had no VecNormalize."""
    if "policy_class" not in settings:
        reason = "A policy.save file does not record whether VecNormalize was used."
    elif settings.get("_last_original_obs") is None:
        return
    elif family in (*_ACTOR_CRITIC_FAMILIES, "ars"):  # These set it only under VecNormalize.
        reason = "The model was trained with VecNormalize, whose statistics are saved separately."
    else:
        reason = "An off-policy model does not record whether VecNormalize was used."
    directory = request.path if request.path.is_dir() else request.path.parent
    patterns = "*[Nn]ormali*.pkl", "*/vecnormalize.pkl"
    found = [str(path) for pattern in patterns for path in sorted(directory.glob(pattern))]
    request.require_option(
        "normaliser",
        f'{reason} Pass the file that VecNormalize.save wrote, or "none" if observations were '
        "not normalised.",
        next(iter(found), "none" if "does not record" in reason else "vecnormalize.pkl"),
    )


@dataclasses.dataclass
class _HeadBuilder:
    """Builds the `Head` of each policy family. `box` is the saved continuous action space."""

    request: LoadRequest
    builder: Builder
    saved: SavedPolicy
    family: str
    box: Any

    def __post_init__(self) -> None:
        self.weights, self.kwargs = self.saved.weights, self.saved.settings["policy_kwargs"]
        is_actor_critic = self.family in _ACTOR_CRITIC_FAMILIES
        self.is_shared = self.kwargs.get("share_features_extractor", is_actor_critic)
        self.extractors = FeatureExtractors(self.request, self.builder, self.saved, self.is_shared)
        self.activation = "tanh" if is_actor_critic else "relu"
        if "activation_fn" in self.kwargs:
            name = get_type_name(self.kwargs["activation_fn"])
            if name not in _ACTIVATIONS:
                raise ValueError(
                    f"activation_fn is {name}, expected one of "
                    f"{', '.join(_ACTIVATIONS.values())}. {ONNX_ADVICE}"
                )
            self.activation = _ACTIVATIONS[name]

    def add_hidden_layers(self, x: str, prefix: str) -> str:
        names = list_torch_layers(self.weights, prefix)
        return layers.add_mlp(self.builder, x, names, self.activation)

    def add_network(self, extractor_prefix: str, prefix: str) -> tuple[str, int]:
        """Add a feature extractor and an MLP with a linear output. Also return the output size."""
        x = self.extractors.add_features(extractor_prefix)
        names = list_torch_layers(self.weights, prefix) or [f"{prefix}.0"]
        x = layers.add_mlp(self.builder, x, names, self.activation, activate_last=False)
        return x, len(self.weights[f"{names[-1]}.weight"])

    def build_actor_critic(self) -> Head:
        builder = self.builder
        states: layers.RecurrentStates = []
        actor, critic = (
            self.extractors.add_features(f"{'' if self.is_shared else role}features_extractor")
            for role in ("pi_", "vf_")
        )
        if self.family == "recurrent":
            actor = layers.add_torch_rnn(builder, actor, "lstm_actor", states)
            if "lstm_critic.weight_hh_l0" in self.weights:
                critic = layers.add_torch_rnn(builder, critic, "lstm_critic", states)
            elif "critic.weight" in self.weights:
                critic = builder.add_torch_layer(critic, "critic")
            else:
                critic = actor

        def add_branch(x: str, hidden: str, last: str) -> str:
            x = self.add_hidden_layers(x, "mlp_extractor.shared_net")  # Before version 1.8.
            return builder.add_torch_layer(
                self.add_hidden_layers(x, f"mlp_extractor.{hidden}"), last
            )

        output = add_branch(actor, "policy_net", "action_net")
        value, size = (
            add_branch(critic, "value_net", "value_net"),
            len(self.weights["action_net.weight"]),
        )
        if self.box is None:
            is_binary = get_space_type(self.saved.settings["action_space"]) == "MultiBinary"
            if is_binary and self.family != "maskable":  # Bernoulli logit l is the pair (0, l).
                column = builder.add_node("Reshape", output, [size, 1])
                output, size = builder.add_node("Mul", column, [0.0, 1.0]), 2 * size
            logits = layers.add_logits(self.request, builder, output, size)
            return Head(*logits, value=value, memory=states)
        shape, action = self.request.get_output_shape(size), None
        if _uses_sde(self.saved):
            std = builder.add_nominal_std(self.box)
            if self.kwargs.get("squash_output"):
                action = builder.add_tanh_squash(output, self.box)
        else:
            std = builder.add_node("Exp", builder.get_weight("log_std"))
        return Head(output, shape, std, action, value, states)

    def build_q_network(self) -> Head:
        add_node, name = self.builder.add_node, "q_net" if self.family == "dqn" else "quantile_net"
        q_values, size = self.add_network(f"{name}.features_extractor", f"{name}.{name}")
        if self.family == "qrdqn":
            size = int(to_array(self.saved.settings["action_space"].state["n"]))
            q_values = add_node("ReduceMean", add_node("Reshape", q_values, [-1, size]), [0])
        self.request.notes.append(
            "The action with the highest Q-value is taken, with no exploration."
        )
        logits = layers.add_logits(self.request, self.builder, q_values, size)
        return Head(*logits, value=add_node("ReduceMean", q_values))

    def build_sac(self) -> Head:
        builder, box = self.builder, self.box or self.request.require_action_space(Box)
        x = self.extractors.add_features("actor.features_extractor")
        x = self.add_hidden_layers(x, "actor.latent_pi")
        if "actor.mu.0.weight" in self.weights:  # gSDE clips the mean.
            limit = float(self.kwargs.get("clip_mean", 2.0))
            mean = builder.add_torch_layer(x, "actor.mu.0")
            clipped_mean = builder.add_node("Clip", mean, min=-limit, max=limit)
        else:
            mean = clipped_mean = builder.add_torch_layer(x, "actor.mu")
        if _uses_sde(self.saved):
            std = builder.add_nominal_std(box)
        else:
            log_std = builder.add_torch_layer(x, "actor.log_std")
            std = builder.add_node("Exp", builder.add_node("Clip", log_std, min=-20.0, max=2.0))
        return Head(mean, box.shape, std, builder.add_tanh_squash(clipped_mean, box))

    def build_deterministic_actor(self) -> Head:
        builder, is_squashed = self.builder, True
        if self.family == "td3":
            output, size = self.add_network("actor.features_extractor", "actor.mu")
        else:
            output, size = self.add_network("features_extractor", "action_net")
            is_linear = "Linear" in get_type_name(self.saved.settings.get("policy_class"))
            is_squashed = self.kwargs.get("squash_output", not is_linear)
        if self.box is None:
            return Head(*layers.add_logits(self.request, builder, output, size))
        squash = self.request.options.squash or ("tanh" if is_squashed else "none")
        action = None if squash == "none" else layers.add_squash(builder, output, squash, self.box)
        return Head(output, self.box.shape, builder.add_nominal_std(self.box), action)

    def build(self) -> Head:
        if self.family in _ACTOR_CRITIC_FAMILIES:
            return self.build_actor_critic()
        if self.family in ("dqn", "qrdqn"):
            return self.build_q_network()
        return self.build_sac() if self.family == "sac" else self.build_deterministic_actor()


def _uses_sde(saved: SavedPolicy) -> bool:
    """gSDE has a log std for each pair of a feature and an action dimension."""
    return any(np.ndim(saved.weights.get(name, 0)) == 2 for name in ("log_std", "actor.log_std"))


def _check_all_layers_used(saved: SavedPolicy, policy: Policy) -> None:
    """Reject layers that `predict` may run but the graph lacks, as in a policy subclass."""
    ignored = r"(critic|\w+_target|(pi_|vf_)?features_extractor)\..*|.*log_std"
    unused = [name for name in saved.weights if name not in policy.params]
    layers.require_known_keys(unused, ignored, "Stable-Baselines3")


def _check_net_arch(saved: SavedPolicy) -> None:
    """Compare `net_arch` with the stored layers where Stable-Baselines3 would not.

    It loads a CNN actor-critic from before version 1.7 non-strictly, and ignores extra layers.
    """
    prefixes = {name.partition(".")[0] for name in saved.weights}
    if "features_extractor" not in prefixes or "pi_features_extractor" in prefixes:
        return
    is_dict = get_space_type(saved.settings["observation_space"]) == "Dict"
    sizes = saved.settings["policy_kwargs"].get("net_arch", [64, 64] if is_dict else [])
    sizes = sizes[0] if isinstance(sizes, list) and sizes and isinstance(sizes[0], dict) else sizes
    depth = len(sizes.get("pi", []) if isinstance(sizes, dict) else sizes or [])
    expected = [f"mlp_extractor.policy_net.{2 * index}" for index in range(depth)]
    stored = list_torch_layers(saved.weights, "mlp_extractor.shared_net")
    stored += list_torch_layers(saved.weights, "mlp_extractor.policy_net")
    if stored != expected:
        raise ValueError(
            f"The actor has the layers {stored[:9]}, but net_arch implies {expected[:9]}, so "
            f"versions of Stable-Baselines3 disagree on its actions. {ONNX_ADVICE}"
        )


def _get_action_offset(request: LoadRequest) -> int:
    """Cancel the `start` that the environment adds, because `predict` returns bare indices."""
    space = request.env.spec.action
    if not isinstance(space, Discrete) or space.start == 0:
        return 0
    if not isinstance(space.start, int) or (space.sizes is not None and space.start < 0):
        raise ValueError(
            f"The MultiDiscrete action space has start={space.start}, which Stable-Baselines3 "
            "ignores. Expected one start >= 0 for all components."
        )
    request.notes.append(f"The action space's start={space.start} is ignored, as in predict.")
    return -space.start


def read_policy(saved: SavedPolicy, request: LoadRequest) -> Policy:
    """Build the policy. The `greedy` option corresponds to `predict`'s `deterministic`."""
    settings, family = saved.settings, _identify_family(saved)
    box = _check_action_space(request, settings["action_space"])
    omits_squash = family == "ars" and box is not None and "policy_class" not in settings
    request.allow_options(*preprocessing.OPTIONS, *["squash"] * omits_squash)
    head_builder = _HeadBuilder(request, Builder(saved.weights), saved, family, box)
    _require_normaliser(request, settings, family)
    if omits_squash:
        layers.require_squash(request, "tanh")
    if _uses_sde(saved):
        request.require_option("greedy", "The policy uses gSDE, whose noise is not saved.", True)
    request.raise_for_missing_options()

    request.is_exportable = saved.is_exportable
    if saved.code_fields:
        request.notes.append(
            f"The settings {', '.join(saved.code_fields)[:300]} contain or reference Python code, "
            "which jaxshield does not execute, analyse or export. Stable-Baselines3 executes it "
            "when it loads the original file."
        )
    episodes = getattr(settings.get("ep_info_buffer"), "items", [])
    returns = [float(to_array(episode["r"])) for episode in episodes]
    if returns and math.isfinite(sum(returns)):
        request.recorded_return = sum(returns) / len(returns)
    is_deterministic = family in _DETERMINISTIC_FAMILIES or _uses_sde(saved)
    policy = request.build_policy(head_builder.builder, head_builder.build(), is_deterministic)
    _check_all_layers_used(saved, policy)
    _check_net_arch(saved)
    return policy.replace(
        uses_action_mask=family == "maskable", action_offset=_get_action_offset(request)
    )
