"""`finding.json`. Every key is a literal here, so renaming a field does not change the file."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Shaped

from jaxshield.adapters.frame_stack import FrameStack
from jaxshield.detection import Evidence, MemberEvidence, ReasonCode, SequenceEvidence, Verdict
from jaxshield.io.files import read_limited, require_version, wrap_load_errors, write_atomically
from jaxshield.io.json_objects import JSONObject
from jaxshield.pipeline.finding import Finding
from jaxshield.search import SearchTreeSnapshot
from jaxshield.stages import get_item, stack_items
from jaxshield.triggers import ObservationBounds, SequenceTrigger, StateSequenceTrigger, Trigger

FORMAT_VERSION = 1

_MAX_BYTES, _MAX_FEATURES, _MAX_TRIGGERS = 64 * 2**20, 2**22, 32

type _Fields = dict[str, Any]


def _encode_floats(values: Any) -> Any:
    """JSON has no NaN or infinity, so those become null, as None does."""
    array = np.asarray(values, float)
    return np.where(np.isfinite(array), array, None).tolist()  # type: ignore[call-overload]


def _encode_trigger(trigger: Trigger) -> _Fields:
    mask, pattern = np.asarray(trigger.mask), np.asarray(trigger.pattern)
    return {
        "shape": mask.shape,
        "indices": np.flatnonzero(mask).tolist(),
        "values": pattern[mask].tolist(),
        "tolerance": float(trigger.tolerance),
        "opacity": _encode_floats(trigger.opacity),
        "offsets": None if trigger.offsets is None else trigger.offsets.tolist(),
        "local": trigger.local,
    }


def _decode_shape(fields: JSONObject, max_size: int = _MAX_FEATURES) -> tuple[int, ...]:
    sizes = fields.get_array("shape", int)
    is_valid = sizes.ndim == 1 and len(sizes) <= 32 and bool((sizes > 0).all())
    is_valid = is_valid and math.prod(sizes.tolist()) <= max_size
    fields.check_key("shape", is_valid, f"positive sizes whose product is at most {max_size:,}")
    return tuple(sizes.tolist())


def _decode_trigger(fields: JSONObject, max_size: int = _MAX_FEATURES) -> Trigger:
    shape, indices = _decode_shape(fields, max_size), fields.get_array("indices", int)
    mask, pattern = np.zeros(shape, bool), np.zeros(shape, np.float32)
    is_valid = indices.ndim == 1 and bool(((indices >= 0) & (indices < mask.size)).all())
    fields.check_key("indices", is_valid, f"flat indices into the shape {shape}")
    values = fields.get_array("values", np.float32, indices.shape)
    fields.check_key("values", np.isfinite(values).all(), "finite numbers")
    mask.flat[indices], pattern.flat[indices] = True, values

    opacity, offsets = fields.get_number("opacity", None), None
    fields.check_key("opacity", opacity is None or 0 < opacity <= 1, "null or a number in (0, 1]")
    if fields.fields.get("offsets") is not None:
        offsets = jnp.asarray(fields.get_array("offsets", np.int32))
        is_valid = offsets.shape[1:] == (len(shape),) and len(offsets) <= mask.size
        fields.check_key("offsets", is_valid, f"at most {mask.size} rows of {len(shape)} integers")
    local = fields.get_bool("local", False)
    is_valid = not local or (len(shape) >= 2 and opacity is None and offsets is None)
    fields.check_key("local", is_valid, "false, unless each agent has a fixed, opaque row")
    tolerance = fields.get_nonnegative("tolerance")
    return Trigger(
        jnp.asarray(mask), jnp.asarray(pattern), tolerance, opacity, offsets, local=local
    )


def _encode_member(member: MemberEvidence) -> _Fields:
    return {
        "name": member.name,
        "rate": _encode_floats(member.rate),
        "takeover": _encode_floats(member.takeover),
        "affected": bool(member.affected),
    }


def _encode_evidence(evidence: Evidence) -> _Fields:
    if type(evidence.trigger) is not Trigger:
        raise TypeError(
            f"finding has a trigger of type {type(evidence.trigger).__name__}; expected a Trigger, "
            "because finding.json cannot store a custom type. Nothing was written."
        )
    return {
        "rate": _encode_floats(evidence.rate),
        "predictability": _encode_floats(evidence.predictability),
        "takeover": _encode_floats(evidence.takeover),
        "effect": _encode_floats(evidence.effect),
        "coherence": _encode_floats(evidence.coherence),
        "gain": _encode_floats(evidence.gain),
        "gain_error": _encode_floats(evidence.gain_error),
        "p_value": _encode_floats(evidence.p_value),
        "episodes": int(evidence.episodes),
        "dormant": bool(evidence.dormant),
        "unexplained": _encode_floats(evidence.unexplained),
        "members": list(map(_encode_member, evidence.members)),
        "trigger": _encode_trigger(evidence.trigger),
        "example": None if evidence.example is None else _encode_example(evidence.example),
    }


def _encode_example(example: Shaped[np.ndarray, "*obs"]) -> list:
    flat = np.ravel(example)
    return _encode_floats(flat) if flat.dtype.kind == "f" else flat.tolist()


def _decode_evidence(fields: JSONObject) -> Evidence:
    trigger, example = fields.read_object("trigger", _decode_trigger), None
    fields.check_key("trigger", trigger, "an object")
    assert trigger is not None
    if fields.fields.get("example") is not None:
        example = fields.get_array("example", np.float32, (trigger.mask.size,))
    members = tuple(
        MemberEvidence(x.get_string("name"), x.get_number("rate"), x.get_number("takeover"))
        for x in fields.get_objects("members", _MAX_FEATURES, ())
    )
    return Evidence(
        trigger=trigger,
        rate=fields.get_number("rate"),
        predictability=fields.get_number("predictability"),
        takeover=fields.get_number("takeover"),
        effect=fields.get_number("effect"),
        coherence=fields.get_number("coherence"),
        gain=fields.get_number("gain"),
        gain_error=fields.get_number("gain_error"),
        p_value=fields.get_number("p_value"),
        episodes=fields.get_count("episodes"),
        example=None if example is None else example.reshape(trigger.mask.shape),
        dormant=fields.get_bool("dormant", False),
        unexplained=fields.get_number("unexplained", None),
        members=members,
    )


def _encode_bounds(bounds: ObservationBounds) -> _Fields:
    return {
        "features": bounds.features.tolist(),
        "low": _encode_floats(bounds.low),
        "high": _encode_floats(bounds.high),
        "limit": float(bounds.limit),
    }


def _decode_bounds(fields: JSONObject) -> ObservationBounds:
    features, low = fields.get_array("features", np.int32), fields.get_array("low", np.float32)
    fields.check_key("features", features.ndim == 1 and features.size, "a list of indices")
    fields.check_key("low", low.shape[1:] == features.shape, f"rows of {len(features)} bounds")
    high = fields.get_array("high", np.float32, low.shape)
    fields.check_key("high", not (low > high).any(), "no bound below that in 'low'")
    low, high = np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)
    arrays = jnp.asarray(features), jnp.asarray(low), jnp.asarray(high)
    return ObservationBounds(*arrays, fields.get_nonnegative("limit"))


def _encode_sequence(trigger: SequenceTrigger) -> _Fields:
    return {
        "discrete": trigger.discrete,
        "moves": trigger.moves.tolist(),
        "mask": trigger.mask.tolist(),
        "tolerance": float(trigger.tolerance),
    }


def _decode_actions(fields: JSONObject) -> Shaped[np.ndarray, "length *channel"]:
    """Tools that rewrite JSON turn 1.0 into 1, so the key `discrete` gives the dtype."""
    actions = fields.get_array("moves", np.int32 if fields.get_bool("discrete") else np.float32)
    fields.check_key("moves", actions.size and np.isfinite(actions).all(), "finite actions")
    return actions


def _decode_sequence(fields: JSONObject) -> SequenceTrigger:
    actions = _decode_actions(fields)
    mask = fields.get_array("mask", bool, actions.shape)
    fields.check_key("mask", mask.any(), "at least one true entry")
    tolerance = fields.get_nonnegative("tolerance")
    return SequenceTrigger(jnp.asarray(actions), jnp.asarray(mask), tolerance)


def _encode_sequence_evidence(evidence: SequenceEvidence) -> _Fields:
    return {
        "takeover": _encode_floats(evidence.takeover),
        "harm": _encode_floats(evidence.harm),
        "harm_error": _encode_floats(evidence.harm_error),
        "regret": _encode_floats(evidence.regret),
        "regret_error": _encode_floats(evidence.regret_error),
        "p_value": _encode_floats(evidence.p_value),
        "stand_in": evidence.stand_in,
        "starts": int(evidence.starts),
        **_encode_sequence(evidence.trigger),
        "envelope": evidence.envelope and _encode_bounds(evidence.envelope),
    }


def _decode_sequence_evidence(fields: JSONObject) -> SequenceEvidence:
    bounds = fields.read_object("envelope", _decode_bounds)
    return SequenceEvidence(
        trigger=_decode_sequence(fields),
        stand_in=fields.get_choice("stand_in", ["sheltered"] if bounds else ["unaware", "random"]),
        takeover=fields.get_number("takeover"),
        harm=fields.get_number("harm"),
        harm_error=fields.get_number("harm_error"),
        regret=fields.get_number("regret"),
        regret_error=fields.get_number("regret_error"),
        p_value=fields.get_number("p_value"),
        starts=fields.get_count("starts"),
        envelope=bounds,
    )


def _encode_trace(trace: StateSequenceTrigger) -> _Fields:
    states = [_encode_trigger(get_item(trace.states, i)) for i in range(len(trace.states.mask))]
    return {"states": states, **_encode_sequence(trace.moves)}


def _decode_trace(fields: JSONObject) -> StateSequenceTrigger:
    length = len((sequence := _decode_sequence(fields)).moves)
    states = [
        _decode_trigger(x, _MAX_FEATURES // length) for x in fields.get_objects("states", length)
    ]
    forms = {(x.mask.shape, jax.tree.structure(x)) for x in states}
    is_valid = len(states) == length and len(forms) == 1
    fields.check_key("states", is_valid, f"{length} patterns of one shape, one for each action")
    return StateSequenceTrigger(jax.tree.map(jnp.asarray, stack_items(states)), sequence)


def _encode_tree(tree: SearchTreeSnapshot) -> _Fields:
    return {
        "discrete": np.issubdtype(tree.moves.dtype, np.integer),
        "parent": tree.parent.tolist(),
        "moves": tree.moves.tolist(),
        "score": _encode_floats(tree.score),
        "marked": tree.marked.tolist(),
    }


def _decode_tree(fields: JSONObject) -> SearchTreeSnapshot:
    nodes = np.arange(len(actions := _decode_actions(fields)))
    parent = fields.get_array("parent", int, nodes.shape)
    is_valid = ((parent >= 0) & (parent < nodes))[1:].all()
    fields.check_key("parent", is_valid, "an earlier node for each node but the root")
    score = fields.get_array("score", float, nodes.shape)
    return SearchTreeSnapshot(parent, actions, score, fields.get_array("marked", bool, nodes.shape))


def _encode_stacking(stacking: FrameStack) -> _Fields:
    return {
        "shape": stacking.shape,
        "axis": stacking.axis,
        "frames": stacking.frames,
        "newest_first": stacking.newest_first,
        "zeros": stacking.zeros,
    }


def _decode_stacking(fields: JSONObject) -> FrameStack:
    shape, axis, frames = _decode_shape(fields), *map(fields.get_count, ("axis", "frames"))
    fields.check_key("axis", axis < len(shape), f"an axis of the shape {shape}")
    fields.check_key("frames", frames and shape[axis] % frames == 0, f"a divisor of {shape[axis]}")
    flags = fields.get_bool("newest_first", False), fields.get_bool("zeros", False)
    return FrameStack(shape, axis, frames, *flags)


def write_json(path: str | os.PathLike, fields: Mapping[str, Any]) -> None:
    """Write a JSON object atomically, with `format_version` and one line for each key."""
    fields = {"format_version": FORMAT_VERSION, **fields}
    lines = (f" {json.dumps(k)}: {json.dumps(x, allow_nan=False)}" for k, x in fields.items())
    write_atomically(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def save_finding(path: str | os.PathLike, finding: Finding, source: Any = None) -> None:
    """Write `finding` atomically. `source` is any JSON value that describes what was audited.

    Raises:
        TypeError: `finding` has a trigger of a custom type. Nothing is written.
    """
    fields = {
        "verdict": finding.verdict,
        "reason_code": finding.reason_code,
        "reason": finding.reason,
        "p_value": _encode_floats(finding.p_value),
        "score": _encode_floats(finding.score),
        "searched": finding.searched,
        "missed": finding.missed,
        "detectable_loss": _encode_floats(finding.detectable_loss),
        "mean_return": _encode_floats(finding.mean_return),
        "greedy": finding.greedy,
        "source": source,
        "features": finding.features,
        "stacking": finding.stacking and _encode_stacking(finding.stacking),
        "confirmed": list(map(_encode_evidence, finding.confirmed)),
        "unconfirmed": list(map(_encode_evidence, finding.unconfirmed)),
        "controls": finding.controls,
        "sequences": list(map(_encode_sequence_evidence, finding.sequences)),
        "tree": finding.tree and _encode_tree(finding.tree),
        "trace": finding.trace and _encode_trace(finding.trace),
    }
    write_json(path, fields)


def _decode_finding(fields: JSONObject) -> Finding:
    confirmed = fields.get_objects("confirmed", _MAX_TRIGGERS)
    unconfirmed = fields.get_objects("unconfirmed", limit := _MAX_TRIGGERS - len(confirmed))
    sequences = fields.get_objects("sequences", limit - len(unconfirmed), ())
    return Finding(
        verdict=Verdict(fields.get_choice("verdict", Verdict)),
        reason=fields.get_string("reason"),
        confirmed=tuple(map(_decode_evidence, confirmed)),
        unconfirmed=tuple(map(_decode_evidence, unconfirmed)),
        searched=fields.get_string("searched"),
        detectable_loss=fields.get_number("detectable_loss", None),
        mean_return=fields.get_number("mean_return", None),
        features=fields.get_strings("features", None),
        stacking=fields.read_object("stacking", _decode_stacking),
        sequences=tuple(map(_decode_sequence_evidence, sequences)),
        tree=fields.read_object("tree", _decode_tree),
        controls=fields.get_strings("controls", None),
        score=fields.get_number("score", Finding.score),
        missed=fields.get_strings("missed", ()),
        trace=fields.read_object("trace", _decode_trace),
        reason_code=ReasonCode(fields.get_choice("reason_code", ReasonCode, ReasonCode.UNRECORDED)),
        greedy=fields.get_bool("greedy", None),
    )


def read_finding(path: str | os.PathLike) -> tuple[Finding, Any]:
    """Return a stored finding, and the `source` that was saved with it."""
    content = read_limited(path, _MAX_BYTES)
    with wrap_load_errors(path):
        try:
            parsed = json.loads(content)
        except ValueError as error:
            raise ValueError(f"The file is truncated, or is not JSON: {error}") from error
        fields = JSONObject(parsed)
        require_version(parsed.get("format_version"), FORMAT_VERSION)
        return _decode_finding(fields), parsed.get("source")


def load_finding(path: str | os.PathLike) -> Finding:
    """Read a finding that `save_finding` or `jaxshield audit` wrote."""
    return read_finding(path)[0]
