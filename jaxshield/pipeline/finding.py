"""The result that `audit` returns."""

import dataclasses

from jaxshield.detection.finding import AuditResult


@dataclasses.dataclass(frozen=True)
class Finding(AuditResult):
    """The result of `audit`. It prints as its verdict and reason, and renders in notebooks."""

    def _repr_html_(self) -> str:
        from jaxshield.report.page import render_finding_html

        return render_finding_html(self)
