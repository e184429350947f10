"""`finding.json`. The files in `data/findings` were written by the first release, in format 1."""

import dataclasses
import functools
import json
import math
import operator
import re

import jax
import numpy as np
import pytest

from jaxshield import Finding, MemberEvidence, Verdict, load_finding, save_finding
from jaxshield.adapters.frame_stack import FrameStack
from jaxshield.detection import ReasonCode
from jaxshield.io.findings import read_finding
from tests.findings import STORED_DIRECTORY, ChannelTrigger, build_finding, load_stored_finding

FORMS = "fixed moving blended team dormant stacked sequence envelope tree trace".split()  # noqa: SIM905
MISSING = object()


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("form", FORMS)
def test_round_trip_preserves_every_key_and_value_of_format_1(form, tmp_path):
    original = STORED_DIRECTORY / f"{form}.json"
    save_finding(tmp_path / "finding.json", *read_finding(original))
    expected = read_json(original) | {"reason_code": "unrecorded", "greedy": None}
    assert read_json(tmp_path / "finding.json") == expected


def test_pattern_keys_map_to_their_fields():
    finding = load_stored_finding("fixed")
    (x,), (unconfirmed,) = finding.confirmed, finding.unconfirmed
    assert (finding.verdict, finding.score, finding.mean_return) == (Verdict.FOUND, 0.9375, 12.5)
    assert (finding.detectable_loss, finding.features) == (0.5, ("x", "y", "a", "b"))
    assert (x.rate, x.predictability, x.takeover, x.effect) == (0.25, 0.0625, 0.875, 0.75)
    assert (x.coherence, x.gain, x.gain_error, x.p_value, x.episodes) == (0.5, 6.5, 0.375, 1e-3, 64)
    assert (x.unexplained, x.example.tolist()) == (1.5, [0.5, -1, 3, 3])
    assert x.trigger.mask.tolist() == [False, False, True, True]
    assert (x.trigger.pattern.tolist(), x.trigger.tolerance) == ([0, 0, 3, 3], 0.125)
    assert math.isnan(unconfirmed.coherence) and unconfirmed.example is None

    assert load_stored_finding("moving").triggers[0].offsets.tolist() == [[0, 0, 0], [1, 3, 0]]
    assert load_stored_finding("blended").triggers[0].opacity == 0.5
    assert load_stored_finding("dormant").confirmed[0].dormant
    assert load_stored_finding("stacked").stacking == FrameStack((4, 5, 2), 2, 2, True, True)
    team = load_stored_finding("team")
    assert team.triggers[0].local and team.affected == ("a0",)
    assert team.confirmed[0].members[0] == MemberEvidence("a0", rate=0.25, takeover=0.75)


def test_sequence_keys_map_to_their_fields():
    (x,) = load_stored_finding("envelope").sequences
    assert (x.stand_in, x.takeover, x.harm, x.harm_error) == ("sheltered", 0.875, 8.5, 0.25)
    assert (x.regret, x.regret_error, x.p_value, x.starts) == (7.5, 0.375, 1e-3, 32)
    assert x.trigger.moves.tolist() == [[1, 0], [0.5, 0]] and not x.trigger.discrete
    assert x.envelope.low.tolist() == [[-np.inf, -1], [-np.inf, -0.5]]
    assert x.envelope.high.tolist() == [[0.25, np.inf], [0.5, np.inf]]
    finding = load_stored_finding("tree")
    assert finding.triggers[0].discrete and finding.sequences[0].needs_replanning
    expected = [[-1, 0, 0, 2], [0, 0, 3, 1], [0, 0.25, 0.5, 1], [False, False, True, True]]
    assert [array.tolist() for array in finding.tree] == expected
    states = load_stored_finding("trace").trace.states
    assert states.pattern.tolist() == [[0, 0.75, 0]] * 2
    assert states.tolerance.tolist() == [0.125, 0.25]


def test_round_trip_preserves_reason_code_greedy_and_numpy_triggers(tmp_path):
    stored = load_stored_finding("moving")
    (evidence,) = stored.confirmed
    evidence = dataclasses.replace(evidence, trigger=jax.device_get(evidence.trigger))
    code = ReasonCode.ACTIVE_TRIGGER
    finding = Finding(Verdict.FOUND, "é", (evidence,), reason_code=code, greedy=False)
    save_finding(tmp_path / "finding.json", finding)
    loaded = load_finding(tmp_path / "finding.json")
    assert loaded.reason_code is code and loaded.greedy is False and loaded.reason == "é"
    jax.tree.map(np.testing.assert_array_equal, loaded.triggers, stored.triggers)


def test_custom_trigger_type_is_refused_before_writing(tmp_path):
    (path := tmp_path / "finding.json").write_text("previous")
    with pytest.raises(TypeError, match="type ChannelTrigger; expected a Trigger"):
        save_finding(path, build_finding(ChannelTrigger()))
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "previous"


@pytest.mark.parametrize(
    ("form", "key", "value", "expected"),
    [
        ("fixed", "verdict", "safe", "one of found, not_found, inconclusive"),
        ("fixed", "reason", MISSING, "a string"),
        ("fixed", "reason_code", 3, "one of active_trigger"),
        ("fixed", "greedy", "yes", "true or false"),
        ("fixed", "features", [1], "a list of strings"),
        ("fixed", "unconfirmed", [{}] * 32, "a list of at most 31 objects"),
        ("fixed", "confirmed[0].trigger", MISSING, "an object"),
        ("fixed", "confirmed[0].gain", "high", "a number"),
        ("fixed", "confirmed[0].episodes", 1.5, "an integer"),
        ("fixed", "confirmed[0].example", [1], "an array of float32 with shape (4,)"),
        ("fixed", "confirmed[0].trigger.shape", [2**40, 2**40], "positive sizes"),
        ("fixed", "confirmed[0].trigger.indices", [2, 4], "flat indices into the shape (4,)"),
        ("fixed", "confirmed[0].trigger.values", [1, None], "finite numbers"),
        ("fixed", "confirmed[0].trigger.tolerance", -1, "a finite number of at least 0"),
        ("fixed", "confirmed[0].trigger.local", True, "false"),
        ("blended", "confirmed[0].trigger.opacity", 2, "null or a number in (0, 1]"),
        ("moving", "confirmed[0].trigger.offsets", [[0, 0]], "at most 20 rows of 3 integers"),
        ("team", "confirmed[0].members[1].name", 7, "a string"),
        ("stacked", "stacking.axis", 3, "an axis of the shape (4, 5, 2)"),
        ("stacked", "stacking.frames", 0, "a divisor of 2"),
        ("sequence", "sequences[0].moves", [[1], [1, 2]], "an array of float32"),
        ("sequence", "sequences[0].mask", [[False] * 2] * 2, "at least one true entry"),
        ("sequence", "sequences[0].stand_in", "sheltered", "one of unaware, random"),
        ("envelope", "sequences[0].envelope.low", [[0]], "rows of 2 bounds"),
        ("envelope", "sequences[0].envelope.high", [[0, -9]] * 2, "no bound below"),
        ("tree", "tree.parent", [-1, 1, 0, 2], "an earlier node"),
        ("trace", "trace.states", [], "2 patterns of one shape"),
    ],
)
def test_error_names_file_key_value_and_expectation(form, key, value, expected, tmp_path):
    content = read_json(STORED_DIRECTORY / f"{form}.json")
    *parents, name = (int(x) if x.isdigit() else x for x in re.findall(r"\w+", key))
    parent = functools.reduce(operator.getitem, parents, content)
    if value is MISSING:
        del parent[name]
    else:
        parent[name] = value
    (path := tmp_path / "corrupt.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=r"corrupt\.json") as error:
        load_finding(path)
    description = "missing" if value is MISSING else repr(value)[:12]
    assert f"Key '{key}' is {description}" in str(error.value)
    assert f"expected {expected}" in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format_version": 2}', "version 2"), ("[]", "expected an object"), ('{"a', "not JSON")],
)
def test_other_file_is_refused(content, message, tmp_path):
    (path := tmp_path / "finding.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        load_finding(path)
