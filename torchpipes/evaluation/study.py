"""All that touches Optuna: drawing candidates, and keeping their results where other processes find them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from torchpipes.errors import ParamError, listing, needs_extra
from torchpipes.evaluation.fits import derived_seed
from torchpipes.evaluation.space import Codes, SearchSpace

with needs_extra("tune"):
    import optuna

_STATES = optuna.trial.TrialState
_NAME = "torchpipes"
_RANDOM_BEFORE_TPE = 8
_OPENING_ATTEMPTS = 10


@dataclass
class Record:
    """A candidate and its results so far, as plain data."""

    number: int
    codes: Codes
    status: str = "running"
    scores: dict[str, list[float]] = field(default_factory=dict)  # by measure, one a split
    best_epoch: int | None = None
    seconds: float = 0.0
    step: str = ""
    error: str | None = None


class _Fixed(optuna.samplers.RandomSampler):
    """Gives one point of a grid. Optuna's own grid knows no inactive parameters, and no `ask`."""

    def __init__(self, codes: Codes) -> None:
        super().__init__(0)
        self._codes = codes

    def sample_independent(self, study: Any, trial: Any, param_name: str, param_distribution: Any) -> Any:
        return self._codes[param_name]


class Study:
    """The candidates of one search, numbered from 0."""

    def __init__(self, study: optuna.Study, space: SearchSpace, method: str, resolution: int, seed: int) -> None:
        self._study, self._space, self._method, self._seed = study, space, method, seed
        self._trials: dict[int, optuna.Trial] = {}
        self.grid = space.grid(resolution) if method == "grid" or not space.tokens else []
        np.random.default_rng(seed).shuffle(self.grid)  # so that a part of it is spread out

    def finished(self) -> list[Record]:
        """The results of all processes."""
        trials = self._study.get_trials(deepcopy=False)
        return [Record(**trial.user_attrs["record"]) for trial in trials if trial.state.is_finished()]

    def ask(self, count: int, budget: float) -> list[Record]:
        """Up to `count` new candidates among the first `budget`, or else the unfinished ones.

        Those are of a process that was killed or is slower. Either way, the first result that comes in counts.
        """
        trials: list[optuna.Trial] = []
        n_known = len(self._study.get_trials(deepcopy=False))
        while len(trials) < count and n_known < budget:
            trial = self._study.ask()
            n_known = trial.number + 1
            trials += [trial] if trial.number < budget else []
        if not trials:
            running = self._study.get_trials(deepcopy=False, states=[_STATES.RUNNING])
            for frozen in [one for one in running if one.number < budget][-count:]:
                trials.append(optuna.Trial(self._study, frozen._trial_id))
        records = []
        for trial in trials:
            with suppress(optuna.exceptions.UpdateFinishedTrialError):
                records.append(self._drawn(trial))
        return records

    def tell(self, record: Record, score: float) -> None:
        """Store a finished candidate."""
        trial = self._trials.pop(record.number)
        state = {"complete": _STATES.COMPLETE, "pruned": _STATES.PRUNED}.get(record.status, _STATES.FAIL)
        with suppress(optuna.exceptions.UpdateFinishedTrialError):
            trial.set_user_attr("record", asdict(record))
            self._study.tell(trial, score if state == _STATES.COMPLETE else None, state, skip_if_finished=True)

    def _drawn(self, trial: optuna.Trial) -> Record:
        # A sampler for each number: a search that continues, or has company, does not repeat its draws.
        seed, samplers = derived_seed(self._seed, trial.number, 1), optuna.samplers
        if self.grid:
            self._study.sampler = _Fixed(self.grid[trial.number])
        elif self._method == "tpe":
            self._study.sampler = samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_BEFORE_TPE)
        else:
            self._study.sampler = samplers.RandomSampler(seed)

        def choose(name: str) -> Any:
            token = self._space.tokens[name]
            if token.levels:
                return trial.suggest_categorical(name, range(len(token.levels)))
            suggest = trial.suggest_int if token.is_integer else trial.suggest_float
            return suggest(name, token.lower, token.upper, log=token.logscale)

        self._trials[trial.number] = trial
        return Record(trial.number, self._space.draw(choose))


@contextmanager
def opened(storage: str | Path | None, minimize: bool, identity: dict[str, str]) -> Iterator[optuna.Study]:
    """A new study, or the stored one if it is of the same search."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    database = None
    try:
        database = None if storage is None else _database(storage)
        direction = optuna.study.StudyDirection["MINIMIZE" if minimize else "MAXIMIZE"]
        study = optuna.create_study(storage=database, study_name=_NAME, direction=direction, load_if_exists=True)
        if (stored := study.user_attrs.get("identity")) is None:
            study.set_user_attr("identity", identity)
        elif changed := [name for name in identity if stored.get(name) != identity[name]]:
            raise ParamError(f"The storage holds another search: it differs in {listing(changed)}. Use a new path.")
        yield study
    finally:
        optuna.logging.set_verbosity(verbosity)
        if database is not None:
            database.remove_session()
            database.engine.dispose()


def _database(storage: str | Path) -> optuna.storages.RDBStorage:
    if "://" in str(storage):
        return optuna.storages.RDBStorage(str(storage))
    path = Path(storage).expanduser().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    failure = None
    for _ in range(_OPENING_ATTEMPTS):  # processes that start together collide in making the tables
        try:
            return optuna.storages.RDBStorage(f"sqlite:///{path}", engine_kwargs={"connect_args": {"timeout": 120}})
        except Exception as error:
            failure = error
            time.sleep(0.1)
    raise ParamError(f"storage={str(storage)!r} cannot be opened as a search's SQLite file: {failure}") from failure
