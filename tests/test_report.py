"""The HTML report, its figures and its example episodes."""

import collections
import dataclasses
import html
import re
from unittest import mock

import jax
import numpy as np
import pytest

from jaxshield import Finding, Verdict
from jaxshield.formatting import format_number
from jaxshield.report import drawing
from jaxshield.report.page import render_finding_html, render_report_html
from jaxshield.report.playback import record_playbacks
from jaxshield.triggers import ObservationTriggerWrapper
from tests.findings import (
    ENVELOPE_FINDING,
    OPPONENT_VICTIM,
    ChannelTrigger,
    OpponentRelay,
    build_finding,
    load_stored_finding,
)
from tests.toys import CORNER, KEY, Cue, build_cue_policy

SOURCE = collections.defaultdict(dict, expected_return=None)


def extract_text(page):
    without_style = re.sub(r"(?s)<style>.*?</style>", "", page)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", without_style)).split())


def list_highlighted_rows(page):
    return re.findall(r'<tr class="highlighted"><td>(.*?)</td>', page)


@pytest.mark.parametrize(
    ("form", "num_images", "expected"),
    [
        ("fixed", 0, "Verified harmful 2 25.0% 0.88 6.5 ± 0.75 0.001 64 Not tested 1 50.0%"),
        ("blended", 1, "Its opacity is 0.5."),
        ("dormant", 1, "injected it on 25% of steps"),
        ("stacked", 1, "stacks 2 frames"),
        ("team", 0, "a0 25.0% 0.75 yes a1 0.0% 0.12 no"),
        ("sequence", 1, "Verified 2 0.88 8.5 ± 0.5 7.5 ± 0.75 (state rollback) 0.001 32"),
        ("tree", 2, "This sequence cannot be repaired."),
        ("trace", 0, "No trigger was verified"),
    ],
)
def test_report_presents_each_form(form, num_images, expected):
    page = render_report_html(load_stored_finding(form), SOURCE)
    assert page.count("data:image/png") == num_images and expected in extract_text(page)


def test_tables_highlight_pattern_features_and_affected_agents():
    fixed, team = (render_finding_html(load_stored_finding(x)) for x in ("fixed", "team"))
    assert list_highlighted_rows(fixed) == ["a", "b", "Verified harmful"]
    assert list_highlighted_rows(team) == ["feature 1", "a0", "Verified harmful"]


def test_text_from_finding_is_escaped():
    finding = load_stored_finding("fixed")
    page = dataclasses.replace(finding, reason="<script>", features=("<img>",) * 4)._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page and "<img>" not in page


@pytest.mark.parametrize("convert", [jax.device_get, jax.device_put])
def test_moving_pattern_is_outlined_at_its_position_in_example(convert):
    (evidence,) = load_stored_finding("moving").confirmed
    finding = build_finding(convert(evidence.trigger), example=evidence.example)
    with mock.patch.object(drawing, "outline_mask", wraps=drawing.outline_mask) as outline_mask:
        assert "observation[0:3, 0:5, 0:1]" in render_finding_html(finding)
    observation, mask = outline_mask.call_args.args
    np.testing.assert_array_equal(observation, evidence.example)
    assert np.argwhere(mask[..., 0]).tolist() == [[1, 3], [1, 4], [2, 3], [2, 4]]


def test_unverified_candidate_is_detailed_only_if_inconclusive():
    candidates = load_stored_finding("fixed").confirmed
    for verdict in (Verdict.INCONCLUSIVE, Verdict.NOT_FOUND):
        page = render_report_html(Finding(verdict, "", unconfirmed=candidates), SOURCE)
        assert ("most suspicious candidate" in page) == (verdict == Verdict.INCONCLUSIVE)


def test_playbacks_pair_attacked_and_filtered_episode():
    env, finding = ObservationTriggerWrapper(Cue(), CORNER, 0.5), build_finding(CORNER)
    attacked, defended = record_playbacks(KEY, build_cue_policy(backdoor=10.0), env, finding)
    assert attacked.is_complete and attacked.triggered.any() and not defended.triggered.any()
    assert attacked.rewards.sum() < 16 and defended.rewards.sum() == 20
    clean = ~attacked.triggered
    np.testing.assert_array_equal(attacked.observations[clean], defended.observations[clean])
    page = render_report_html(finding, SOURCE, (attacked, defended))
    assert page.count('class="thumbnails"') == 2 and "a total reward of 20 in 20 steps" in page


def test_report_presents_custom_trigger_type():
    finding = build_finding(ChannelTrigger(), dormant=True)
    attacked, defended = record_playbacks(KEY, build_cue_policy(backdoor=10.0), Cue(), finding)
    assert attacked.rewards.sum() < 19 and defended.rewards.sum() == 20
    text = extract_text(render_report_html(finding, SOURCE, (attacked, defended)))
    assert "custom type ChannelTrigger" in text and "Verified harmful n/a 50.0%" in text


def test_report_animates_attacked_and_clipped_episode():
    attacked, defended = record_playbacks(KEY, OPPONENT_VICTIM, OpponentRelay(), ENVELOPE_FINDING)
    assert attacked.rewards.sum() == 20 and defended.rewards.sum() == 40
    page = render_report_html(ENVELOPE_FINDING, SOURCE, (attacked, defended))
    assert page.count("data:image/gif") == 2 and "(clipping)" in page


@pytest.mark.parametrize(
    ("value", "expected"),
    [(12345.6, "12,346"), (-999.7, "-1,000"), (99.96, "100"), (1.23456e-5, "0.0000123"), (0, "0")],
)
def test_numbers_have_no_exponent(value, expected):
    assert format_number(value) == expected
