"""What a learner consists of, and the parts that several share."""

from dataclasses import FrozenInstanceError, dataclass, fields
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, dataclass_transform

from numpy.typing import ArrayLike

from .. import checks
from ..jit import Struct
from ..schedules import Rate
from .agent import Agent, Step
from .memory import Traces, Window, window_length

# A parameter's annotation carries its check.
Share: TypeAlias = Annotated[float, partial(checks.number, low=0, high=1)]
NotNegative: TypeAlias = Annotated[float, partial(checks.number, low=0)]
Positive: TypeAlias = Annotated[float, checks.positive]
PLAIN_CHECKS: dict[Any, Any] = {float: checks.number, bool: lambda _, value: bool(value)}

# The policy that is learned about: a name, the ε of an ε-greedy policy, or a table.
Target: TypeAlias = Literal["behaviour", "greedy"] | float | ArrayLike


@dataclass_transform(kw_only_default=True, eq_default=False)
class Learner(Struct):
    """An update rule. A subclass's annotated attributes are its keyword parameters.

    Each run works on a copy of its own, so many can share one learner. A run also reads the
    parameters `gamma`, `target` and `initial_gain`, where there are any.
    """

    predicts: ClassVar[bool] = False  # it learns V, not Q
    continuing: ClassVar[bool] = False  # it learns a gain, and a termination restarts the task
    takes_next_action: ClassVar[bool] = False  # it reads `step.next_action`
    can_freeze: ClassVar[bool] = True  # its updates can be added up, instead of applied
    bounded: ClassVar[bool] = True  # a value far beyond the rewards' sum means divergence
    default_epsilon: ClassVar[Rate] = 0.1

    def start(self, agent: Agent) -> None:
        """Before the first step, in plain Python: put on `self` whatever the rule keeps."""

    def update(self, agent: Agent, step: Step) -> None:
        """Learn from one step. This is compiled, with all that it calls."""
        raise NotImplementedError

    def finish(self, agent: Agent) -> None:
        """After the last step of an episode, terminated or truncated. Also compiled."""

    def uses_ratio(self) -> bool:
        """Whether it divides by the behaviour's probability of an action."""
        return self.predicts and getattr(self, "target", None) is not None

    def parameters(self) -> dict[str, Any]:
        """The parameters as a run uses them: checked, and each `Rate` as a schedule."""
        values = {}
        for field in fields(self):  # type: ignore[arg-type]
            check, *_ = getattr(field.type, "__metadata__", [PLAIN_CHECKS.get(field.type)])
            value = getattr(self, field.name)
            values[field.name] = check(field.name, value) if callable(check) else value
        return values

    def __init_subclass__(cls) -> None:
        # A dataclass would ignore a new default that is given without its annotation.
        inherited = getattr(cls, "__dataclass_fields__", {})
        reset = {name: field.type for name, field in inherited.items() if name in vars(cls)}
        cls.__annotations__ = reset | cls.__annotations__
        dataclass(kw_only=True, eq=False)(cls)

    def __post_init__(self) -> None:
        self.parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and "_in_run" not in vars(self):
            raise FrozenInstanceError(f"{name} is fixed; dataclasses.replace makes a new learner")
        super().__setattr__(name, value)


class Discounted(Learner):
    gamma: Share
    alpha: Rate = 0.1


class Traced(Discounted):
    lam: Share = 0.9
    replacing: bool = True  # a revisit resets the entry's trace, instead of adding to it
    cutoff: Share = 1e-3  # smaller traces are dropped

    def start(self, agent: Agent) -> None:
        self.traces = Traces(self.replacing, self.cutoff)

    def finish(self, agent: Agent) -> None:
        self.traces.clear()


class Windowed(Learner):
    """A step is learned once n steps are known. The last of an episode get shorter windows."""

    n: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        window_length(self.n, getattr(self, "lam", 1.0))

    def start(self, agent: Agent) -> None:
        self.n = window_length(self.n, getattr(self, "lam", 1.0))
        self.window = Window(self.n)

    def update_oldest(self, agent: Agent) -> None:
        raise NotImplementedError

    def finish(self, agent: Agent) -> None:
        while self.window.size:
            self.update_oldest(agent)
