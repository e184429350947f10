"""The report: one self-contained HTML page. The templates escape all text."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jinja2
import numpy as np

from jaxshield.detection import AuditResult, Evidence, Verdict
from jaxshield.formatting import format_number
from jaxshield.report import drawing
from jaxshield.report.playback import Playback
from jaxshield.report.sequence_figures import plot_search_tree, plot_sequence
from jaxshield.triggers import INJECTION_RATE, Trigger

_MAX_LISTED_FEATURES, _NUM_THUMBNAILS = 32, 6


def _format_with(specification: str, value: float) -> str:
    return format(value, specification) if math.isfinite(value) else "n/a"


def _count_features(trigger: Any) -> int | None:
    return int(jax.device_get(trigger).row().mask.sum()) if isinstance(trigger, Trigger) else None


@functools.cache
def load_templates() -> jinja2.Environment:
    """Return the package's templates, which escape all text."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxshield.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "number": format_number,
        "percent": functools.partial(_format_with, ".1%"),
        "fraction": functools.partial(_format_with, ".2f"),
        "feature_count": _count_features,
        "type_name": lambda value: type(value).__name__,
    }
    templates.globals["injection_rate"] = f"{INJECTION_RATE:.0%}"
    return templates


def _describe_pattern(evidence: Evidence, finding: AuditResult) -> dict[str, Any] | None:
    """Return a pattern's image or table of features, or None for a custom trigger type."""
    if not isinstance(evidence.trigger, Trigger):
        return None
    trigger = jax.device_get(evidence.trigger).row()
    mask, pattern = trigger.mask, trigger.pattern
    example = pattern if evidence.example is None else np.asarray(evidence.example)
    if evidence.trigger.local and evidence.example is not None:
        example = example[np.asarray(jax.jit(Trigger.shown_to)(evidence.trigger, example)).argmax()]
    if trigger.offsets is None and trigger.opacity is None:
        example = np.where(mask, pattern, example)

    frame, covered, indices = example, mask, np.argwhere(mask)
    if trigger.offsets is not None:
        indices = np.vstack([indices + trigger.offsets.min(0), indices + trigger.offsets.max(0)])
        fill = np.full(mask.shape, np.nan, np.float32)
        covered = np.isnan(jax.jit(Trigger.hidden)(trigger, np.float32(example), fill))
    if finding.stacking is not None:
        frame, covered = (np.squeeze(finding.stacking.split(x)[-1]) for x in (frame, covered))
    if drawing.is_image(frame.shape) and mask.any():
        bounds = zip(indices.min(0), indices.max(0), strict=True)
        return {
            "image": drawing.encode_png_uri(drawing.outline_mask(frame, covered)),
            "slices": ", ".join(f"{first}:{last + 1}" for first, last in bounds),
            "min_value": pattern[mask].min(),
            "max_value": pattern[mask].max(),
        }

    lists_all, names = mask.size <= _MAX_LISTED_FEATURES, dict(enumerate(finding.features or ()))
    listed = np.flatnonzero(mask | lists_all)[:_MAX_LISTED_FEATURES].tolist()
    return {
        "image": None,
        "rows": [(names.get(i, f"feature {i}"), example.flat[i], mask.flat[i]) for i in listed],
        "num_unlisted": max(0, mask.sum() - _MAX_LISTED_FEATURES),
    }


def _describe_episodes(attacked: Playback, defended: Playback, is_team: bool) -> dict[str, Any]:
    playbacks, thumbnails = {"Attacked": attacked, "Trigger suppressed": defended}, {}
    if not is_team and drawing.is_image(np.squeeze(attacked.observations[0]).shape):
        # The two rows differ visibly only at triggered steps.
        triggered = attacked.triggered[: len(defended.rewards)]
        steps = np.flatnonzero(triggered | ~triggered.any())
        steps = np.unique(steps[np.linspace(0, len(steps) - 1, _NUM_THUMBNAILS).astype(int)])
        for title, playback in playbacks.items():
            images = (drawing.render_observation(x.squeeze()) for x in playback.observations[steps])
            uris = [drawing.encode_png_uri(drawing.upscale_image(x, 160)) for x in images]
            thumbnails[title] = list(zip(steps, uris, strict=True))
    return {
        "playbacks": playbacks,
        "chart": drawing.encode_png_uri(drawing.plot_returns(attacked, defended)),
        "thumbnails": thumbnails,
        "animations": {
            k: drawing.encode_gif_uri(x.frames) for k, x in playbacks.items() if x.frames
        },
    }


def _build_context(finding: AuditResult) -> dict[str, Any]:
    detailed = finding.confirmed
    if not detailed and finding.verdict == Verdict.INCONCLUSIVE:
        detailed = tuple(x for x in finding.unconfirmed[:1] if x.takeover >= 0.5)
    figures = (plot_sequence(x.trigger, finding.controls) for x in finding.sequences)
    tree = finding.sequences and finding.tree and plot_search_tree(finding.tree)
    return {
        "finding": finding,
        "patterns": [(x, _describe_pattern(x, finding)) for x in detailed],
        "sequences": list(
            zip(finding.sequences, map(drawing.encode_png_uri, figures), strict=True)
        ),
        "tree": tree and drawing.encode_png_uri(tree),
    }


def render_finding_html(finding: AuditResult) -> str:
    """Return the verdict, the triggers and the evidence as an HTML fragment, for a notebook."""
    return load_templates().get_template("finding.html").render(_build_context(finding))


def render_report_html(
    finding: AuditResult,
    source: Mapping[str, Any],
    playbacks: tuple[Playback, Playback] | None = None,
    repair: Mapping[str, Any] | None = None,
) -> str:
    """Return the complete page.

    Args:
        finding: The result of `audit`.
        source: The value of `source` in `finding.json`.
        playbacks: The result of `record_playbacks`.
        repair: The content of `repair.json`.
    """
    episodes = playbacks and _describe_episodes(*playbacks, any(x.local for x in finding.patterns))
    page = load_templates().get_template("report.html")
    return page.render(_build_context(finding), source=source, episodes=episodes, repair=repair)
