"""The schedules of producers' clean-up rules. They count uptime, so they continue across a restart."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from rgma_servlet.common.scheduler import Cancel, Scheduler
from rgma_servlet.sessions.instances import CleanupRule, Instance
from rgma_servlet.sessions.tracker import SessionTracker

# A rule's interval may be arbitrarily short, and each run scans a table.
_MIN_INTERVAL_SECONDS = 0.25


class RuleGroup(NamedTuple):
    """Identifies the rules that run together."""

    table_id: int
    predicate: str
    interval: float


@dataclass
class _Schedule:
    cancel: Cancel
    rules: dict[str, CleanupRule] = field(default_factory=dict)


class CleanupSchedules:
    """Maintains a schedule for each group of the tracker's rules, and the set of groups that are due."""

    def __init__(self, tracker: SessionTracker, scheduler: Scheduler) -> None:
        self._tracker = tracker
        self._scheduler = scheduler
        # Guarded by the tracker's lock.
        self._schedules: dict[RuleGroup, _Schedule] = {}
        self._due_groups: set[RuleGroup] = set()
        with tracker.lock:
            for rule in sorted(tracker.cleanups.values(), key=lambda rule: rule.declared_at_uptime):
                self._add_rule(rule)
            tracker.add_listener(self._process_change)

    def list_due_groups(self) -> list[RuleGroup]:
        self._scheduler.dispatch_due_calls()
        return list(self._due_groups)

    @contextmanager
    def begin_run(self, group: RuleGroup) -> Iterator[list[CleanupRule]]:
        """Yield the rules of the due `group`, which is then no longer due, unless the block raises."""
        with self._tracker.lock:
            rules = list(schedule.rules.values()) if (schedule := self._schedules.get(group)) else []
        self._due_groups.discard(group)  # First, so that a due time during the run is not lost.
        try:
            yield rules
        except BaseException:
            with self._tracker.lock:
                if group in self._schedules:
                    self._due_groups.add(group)
            raise

    def _process_change(self, before: Instance | None, after: Instance | None) -> None:
        old_rule, new_rule = (instance if isinstance(instance, CleanupRule) else None for instance in (before, after))
        if new_rule:
            self._add_rule(new_rule)
        # A rule that is declared again in the same group keeps its schedule, and a run that is due.
        if old_rule and not (new_rule and _get_group(new_rule) == _get_group(old_rule)):
            self._remove_rule(old_rule)

    def _add_rule(self, rule: CleanupRule) -> None:
        if (group := _get_group(rule)) not in self._schedules:
            # The group runs at whole multiples of the interval after the declaration of its first rule.
            first_delay = rule.interval - (self._tracker.get_uptime() - rule.declared_at_uptime) % rule.interval
            interval = max(rule.interval, _MIN_INTERVAL_SECONDS)
            cancel = self._scheduler.call_every(interval, partial(self._due_groups.add, group), first_delay)
            self._schedules[group] = _Schedule(cancel)
        self._schedules[group].rules[rule.id] = rule

    def _remove_rule(self, rule: CleanupRule) -> None:
        schedule = self._schedules[group := _get_group(rule)]
        del schedule.rules[rule.id]
        if not schedule.rules:
            schedule.cancel()
            del self._schedules[group]
            self._due_groups.discard(group)


def _get_group(rule: CleanupRule) -> RuleGroup:
    return RuleGroup(rule.table_id, rule.predicate, rule.interval)
