"""The typed inputs and outputs of an op."""

from enum import Enum
from typing import NamedTuple

from torchpipes.errors import GraphError

VARARG = "..."  # the name of an input that takes any number of edges
MAX_CHANNELS = 100_000


class Inactive(Enum):
    """What flows along the paths that a `branch` did not choose."""

    NO_OP = "NO_OP"


NO_OP = Inactive.NO_OP


class Channel(NamedTuple):
    """One input or output of an op: its name, and the types that pass through it.

    Attributes:
        name: The name. An input named "..." takes any number of edges.
        train, predict: The class of what passes in training and in prediction. `object` matches all.

    Example:
        >>> tp.po("scale").input == (tp.Channel("input", tp.Task, tp.Task),)
        True
    """

    name: str
    train: type = object
    predict: type = object

    def __str__(self) -> str:
        return f"{self.name} [{type_name(self.train)}, {type_name(self.predict)}]"


def type_name(kind: type) -> str:
    """A channel's type as it is printed."""
    return "*" if kind is object else kind.__name__


def channel_names(stem: str, count: int) -> tuple[str, ...]:
    """`input` for one channel, `input1`, `input2`, ... for several, and the vararg for 0."""
    if count > MAX_CHANNELS:
        raise GraphError(f"An op has at most {MAX_CHANNELS:,} channels on a side, got {count:,}.")
    return {0: (VARARG,), 1: (stem,)}.get(count) or tuple(f"{stem}{n}" for n in range(1, count + 1))


def check_connection(source_id: str, source: Channel, target_id: str, target: Channel) -> None:
    """Raise unless, in both phases, one channel's type descends from the other's."""
    for phase in ("train", "predict"):
        given, wanted = getattr(source, phase), getattr(target, phase)
        if not (issubclass(given, wanted) or issubclass(wanted, given)):
            raise GraphError(
                f"{source_id} cannot feed {target_id}: in the {phase} phase its channel {source.name!r} gives a "
                f"{type_name(given)}, but the channel {target.name!r} takes a {type_name(wanted)}."
                + type_fix(given, wanted)
            )


def type_fix(given: type, wanted: type) -> str:
    """Advice for the usual mix-ups of a channel's type."""
    names = {base.__name__ for base in given.__mro__}
    if wanted.__name__ == "ModelDescriptor" and "Task" in names:
        return ' Layers need an ingress op such as po("torch_ingress_num") before them, on every input.'
    if wanted.__name__ == "Task" and "ModelDescriptor" in names:
        return " Preprocessing and ingress ops go before the layers, and need a task instead of shapes."
    if wanted.__name__ == "Task" and "DataFrame" in names:
        return " Make one with as_task_classif(frame, target=...) or as_task_regr."
    return " The model op must be the last." if "Job" in names else ""
