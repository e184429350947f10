"""Stable-Baselines3's observation preprocessing and feature extractors, as graph nodes."""

import numpy as np

from jaxshield.graphs.builder import Builder
from jaxshield.io import preprocessing
from jaxshield.io.formats.layers import ONNX_ADVICE, add_mlp
from jaxshield.io.formats.sb3_archive import SavedPolicy
from jaxshield.io.pickles import PickledObject, get_type_name, to_array, to_shape
from jaxshield.io.request import LoadRequest

_EXTRACTOR_CLASSES = [
    f"stable_baselines3.common.torch_layers.{name}"
    for name in ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
]
_NATURE_CNN_STRIDES = {"cnn.0": 4, "cnn.2": 2, "cnn.4": 1}
_OBSERVATION_SPACES = "Box", "Discrete", "MultiBinary", "MultiDiscrete"


def get_space_type(space: PickledObject) -> str:
    """Return the unqualified class name of a pickled Gym or Gymnasium space."""
    return space.name.rpartition(".")[2]


def _get_space_shape(space: PickledObject) -> tuple[int, ...]:
    if get_space_type(space) not in _OBSERVATION_SPACES:
        raise ValueError(
            f"observation_space has a {space.name}, expected {', '.join(_OBSERVATION_SPACES)} or "
            f"a Dict of those. {ONNX_ADVICE}"
        )
    # Old versions of Gym store `shape`, which Gymnasium copies over `_shape` when it unpickles.
    return to_shape(space.state.get("shape", space.state.get("_shape")))


class FeatureExtractors:
    """Adds `preprocess_obs` once, and on request the extractor stored under a given prefix."""

    def __init__(
        self, request: LoadRequest, builder: Builder, saved: SavedPolicy, is_shared: bool
    ) -> None:
        self._builder, self._saved, self._is_shared = builder, saved, is_shared
        self._features: dict[str, str] = {}
        self._policy_kwargs = saved.settings["policy_kwargs"]
        if "features_extractor" in self._policy_kwargs:
            raise ValueError(
                "The file contains one network of a Stable-Baselines3 policy, expected the whole "
                "policy. Write it with model.policy.save or model.save."
            )
        extractor = self._policy_kwargs.get("features_extractor_class")
        if extractor is not None and get_type_name(extractor) not in _EXTRACTOR_CLASSES:
            raise ValueError(
                f"features_extractor_class is custom code ({get_type_name(extractor)}), expected "
                f"FlattenExtractor, NatureCNN or CombinedExtractor. {ONNX_ADVICE}"
            )
        space = saved.settings["observation_space"]
        if get_space_type(space) == "Dict":
            spaces = space.state["spaces"]
            shapes = {key: _get_space_shape(subspace) for key, subspace in spaces.items()}
            inputs = preprocessing.build_keyed_inputs(request, builder, shapes, "zeros")
            self._inputs = {
                f"extractors.{key}.": self._preprocess(x, spaces[key]) for key, x in inputs.items()
            }
        else:
            x = preprocessing.build_input(request, builder, _get_space_shape(space), "zeros")
            self._inputs = {"": self._preprocess(x, space)}

    def _preprocess(self, x: str, space: PickledObject) -> str:
        """One-hot encode discrete observations, and scale images to [0, 1]."""
        add_node, space_type = self._builder.add_node, get_space_type(space)
        if space_type in ("Discrete", "MultiDiscrete"):
            sizes = to_array(space.state["n" if space_type == "Discrete" else "nvec"]).ravel()
            max_width = max(max(array.shape, default=0) for array in self._builder.stored.values())
            if sizes.min() < 1 or sum(sizes.tolist()) > max_width:
                raise ValueError(
                    f"observation_space has the category counts {sizes}, expected positive counts "
                    f"with a sum of at most {max_width}, the size of the widest layer."
                )
            columns = np.repeat(np.arange(len(sizes)), sizes)
            categories = np.concatenate([np.arange(float(size)) for size in sizes])
            x = add_node("Gather", add_node("Reshape", x, [1, -1]), columns, axis=1)
            return add_node("Where", add_node("Equal", x, categories), 1.0, 0.0)
        is_3d_box = space_type == "Box" and len(_get_space_shape(space)) == 3
        if is_3d_box and self._policy_kwargs.get("normalize_images", True):
            low, high = to_array(space.state["low"]), to_array(space.state["high"])
            is_uint8 = space.state["dtype"].arguments[0] == "u1"
            if is_uint8 and (low == 0).all() and (high == 255).all():
                return add_node("Div", x, 255.0)
        return x

    def add_features(self, prefix: str) -> str:
        """Return the `[1, features]` output of the extractor under `prefix`."""
        if prefix not in self._features:
            parts = [self._add_branch(x, f"{prefix}.{key}") for key, x in self._inputs.items()]
            self._features[prefix] = self._builder.add_node("Concat", *parts, axis=1)
        return self._features[prefix]

    def _add_branch(self, x: str, prefix: str) -> str:
        """Apply NatureCNN if its weights are stored under `prefix`, and otherwise flatten."""
        builder, weights = self._builder, self._builder.stored
        if f"{prefix}cnn.0.weight" not in weights:
            return builder.add_node("Reshape", x, [1, -1])
        for name in (name for name in weights if self._is_shared and name.startswith(prefix)):
            for copy in self._saved.list_shared_copies(name):
                if not np.array_equal(weights[copy], weights[name]):
                    raise ValueError(
                        f"Keys {name!r} and {copy!r} differ, expected equal weights because "
                        "the feature extractor is shared."
                    )
        for name, stride in _NATURE_CNN_STRIDES.items():
            x = builder.add_activation(builder.add_torch_layer(x, prefix + name, stride), "relu")
        return add_mlp(builder, x, [f"{prefix}linear.0"], "relu")
