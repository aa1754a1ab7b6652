"""A readable record of single updates."""

from typing import Any, NamedTuple

from ..learners.agent import Agent


class Update(NamedTuple):
    """One change of one entry. `step` counts the steps before it; `action` is None for V."""

    step: int
    state: int
    action: int | None
    target: float
    error: float  # target − before
    before: float
    after: float


class Updates(list[Update]):
    """A list that prints as a table, as do its slices."""

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return Updates(found) if isinstance(key, slice) else found

    def __repr__(self) -> str:
        rows = [Update._fields, *([_written(x) for x in update] for update in self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


class RecordingAgent(Agent):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.updates = Updates()

    def add(self, state: int, action: int, change: float, target: float) -> None:
        before = float(self.q[state, action])
        super().add(state, action, change, target)
        values = map(float, (target, target - before, before, before + change))
        self.updates.append(Update(self.steps, int(state), int(action), *values))


def _written(value: float | None) -> str:
    return "-" if value is None else f"{value + 0:.6g}" if isinstance(value, float) else str(value)
