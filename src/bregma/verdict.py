"""The quality-control verdict on a result."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Status = Literal["pass", "review", "fail"]
SEVERITY: dict[Status, int] = {"pass": 0, "review": 1, "fail": 2}


@dataclass(frozen=True)
class Verdict:
    """The outcome of the quality checks on a result.

    Attributes:
        status: "pass", "review" or "fail".
        reasons: Plain-language explanations, the most severe first.
    """

    status: Status
    reasons: tuple[str, ...]

    @classmethod
    def from_reason(cls, status: Status, reason: str) -> "Verdict":
        """Create a verdict from one finding.

        Args:
            status: The outcome of the check.
            reason: Its explanation.

        Returns:
            The verdict.
        """
        return cls(status, (reason,))

    @classmethod
    def from_findings(cls, findings: Iterable["Verdict"]) -> "Verdict":
        """Combine the verdicts of several checks.

        Args:
            findings: The verdicts to combine.

        Returns:
            The most severe status, or "review" if `findings` is empty. The reasons of passing
            findings are included only if all pass.
        """
        ordered = sorted(findings, key=lambda finding: -SEVERITY[finding.status])
        if not ordered:
            return cls.from_reason("review", "Nothing has checked this result.")
        status = ordered[0].status
        # Passing findings are omitted beside a warning, which they would obscure.
        reported = [finding for finding in ordered if status == "pass" or finding.status != "pass"]
        return cls(status, tuple(reason for finding in reported for reason in finding.reasons))
