"""Run each audit when it is due, and give each warning once."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from optfactory._audits.audit import Audit, Finding, View
from optfactory._audits.ddp import DdpAudit
from optfactory._audits.gradients import GradientAudit
from optfactory._audits.model import ModelAudit
from optfactory._audits.moments import MomentAudit
from optfactory._audits.norms import NormAudit
from optfactory._audits.overrun import OverrunAudit
from optfactory._audits.rates import RateAudit
from optfactory._audits.rounding import RoundingAudit
from optfactory._audits.rows import RowAudit
from optfactory._problems import warn


class Auditor:
    def __init__(self, warned_of: Iterable[str] = ()) -> None:
        self.age = 0
        self.warned_of = set(warned_of)
        self._audits = (
            DdpAudit(),
            ModelAudit(),
            MomentAudit(),
            GradientAudit(),
            RowAudit(),
            NormAudit(),
            RateAudit(),
            RoundingAudit(),
            OverrunAudit(),
        )
        self._due: list[Audit] = []

    def before_step(self, view: Callable[[], View]) -> None:
        self._due = [audit for audit in self._audits if audit.is_due(self.age)]
        for audit in self._due:
            self.report(audit.look(view()))

    def before_update(self, view: Callable[[], View]) -> None:
        for audit in self._due:
            audit.look_at_gradients(view())

    def after_step(self, view: Callable[[], View]) -> list[Finding]:
        """For the caller to report once the step is counted, since a warning may be turned into an error."""
        return [finding for audit in self._due for finding in audit.look_after_step(view())]

    def report(self, findings: Iterable[Finding]) -> None:
        for topic, message in findings:
            if topic not in self.warned_of:
                self.warned_of.add(topic)
                warn(message)
