"""Run each audit when it is due, and give each warning once."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch.optim import Optimizer

from optfactory._audits.audit import Audit, Finding, View
from optfactory._audits.ddp import DdpAudit
from optfactory._audits.gradients import GradientAudit
from optfactory._audits.model import ModelAudit
from optfactory._audits.moments import MomentAudit
from optfactory._audits.overrun import OverrunAudit
from optfactory._audits.rates import RateAudit
from optfactory._audits.rounding import RoundingAudit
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
            RateAudit(),
            RoundingAudit(),
            OverrunAudit(),
        )
        self._due: list[Audit] = []

    def before_update(self, view: Callable[[], View]) -> None:
        self._due = [audit for audit in self._audits if audit.is_due(self.age)]
        for audit in self._due:
            self.report(audit.look(view()))

    def after_update(self, optimizer: Optimizer) -> None:
        for audit in self._due:
            audit.look_after_update(optimizer)

    def report(self, findings: Iterable[Finding]) -> None:
        for topic, message in findings:
            if topic not in self.warned_of:
                self.warned_of.add(topic)
                warn(message)
