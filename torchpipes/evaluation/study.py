"""Drawing candidates with Optuna, and keeping their results where other processes find them."""

import math
from bisect import bisect
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from torchpipes.errors import needs_extra
from torchpipes.evaluation.space import Codes, SearchSpace
from torchpipes.evaluation.storage import Store
from torchpipes.learners.fits import derived_seed

with needs_extra("tune"):
    import optuna

_STATES = optuna.trial.TrialState
_RANDOM_BEFORE_TPE = 8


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
    """The candidates of one search, numbered from 0.

    Other tools may write to a storage. A trial that they enqueue is a candidate, and one that they end is a failed
    one. A trial that they add with a result of their own is none, since its score is not of our splits.
    """

    def __init__(self, store: Store, space: SearchSpace, method: str, resolution: int, seed: int) -> None:
        self._store, self._study = store, store.study
        self._space, self._method, self._seed = space, method, seed
        self._trials: dict[int, optuna.Trial] = {}
        self.grid = space.grid(resolution) if method == "grid" or not space.tokens else []
        np.random.default_rng(seed).shuffle(self.grid)  # so that a part of it is spread out

    def finished(self) -> list[Record]:
        """The results of all processes."""
        trials = self._study.get_trials(deepcopy=False)
        return [self._record_of(trial) for trial in trials if trial.state.is_finished() and not _was_added(trial)]

    def ask(self, count: int, n_evals: float) -> list[Record]:
        """Up to `count` new candidates among the first `n_evals`, or else the unfinished ones.

        Those are of a process that was killed or is slower. Either way, the first result that comes in counts.
        """
        known = self._study.get_trials(deepcopy=False)
        added = [one.number for one in known if _was_added(one)]
        enqueued = [one.number for one in known if "fixed_params" in one.system_attrs]
        off_grid = sorted({*added, *enqueued})

        def grid_position(number: int) -> int | None:
            return number - bisect(off_grid, number) if self.grid and number not in enqueued else None

        def is_wanted(number: int) -> bool:
            return number - bisect(added, number) < n_evals and (grid_position(number) or 0) < max(len(self.grid), 1)

        trials: list[optuna.Trial] = []
        waiting, n_known = [one.number for one in known if one.state == _STATES.WAITING], len(known)
        while len(trials) < count and is_wanted(waiting.pop(0) if waiting else n_known):
            trial = self._study.ask()
            n_known = max(n_known, trial.number + 1)
            trials += [trial] if is_wanted(trial.number) else []
        if not trials:
            running = self._study.get_trials(deepcopy=False, states=[_STATES.RUNNING])
            for frozen in [one for one in running if is_wanted(one.number)][-count:]:
                trials.append(optuna.Trial(self._study, frozen._trial_id))
        records = []
        for trial in trials:
            self._trials[trial.number] = trial
            try:
                records.append(Record(trial.number, self._drawn(trial, grid_position(trial.number))))
            except optuna.exceptions.UpdateFinishedTrialError:
                continue
            except ValueError as error:
                if trial.number not in enqueued:
                    raise
                self.tell(
                    Record(trial.number, {}, "rejected", error=f"An enqueued value is invalid: {error}"), math.nan
                )
        return records if records or not trials else self.ask(count, n_evals)

    def tell(self, record: Record, score: float) -> None:
        """Store a finished candidate."""
        trial = self._trials.pop(record.number)
        state = {"complete": _STATES.COMPLETE, "pruned": _STATES.PRUNED}.get(record.status, _STATES.FAIL)
        self._store.forget_state()
        with suppress(optuna.exceptions.UpdateFinishedTrialError):
            trial.set_user_attr("record", asdict(record))
            self._study.tell(trial, score if state == _STATES.COMPLETE else None, state, skip_if_finished=True)

    def _record_of(self, trial: optuna.trial.FrozenTrial) -> Record:
        if "record" in trial.user_attrs:
            return Record(**trial.user_attrs["record"] | {"number": trial.number})
        codes = {name: code for name, code in trial.params.items() if name in self._space.tokens}
        return Record(trial.number, codes, "failed", error=f"Another tool ended this trial as {trial.state.name}.")

    def _drawn(self, trial: optuna.Trial, grid_position: int | None) -> Codes:
        # A sampler for each number: a search that continues, or has company, does not repeat its draws.
        seed, samplers = derived_seed(self._seed, trial.number, 1), optuna.samplers
        if grid_position is not None:
            self._study.sampler = _Fixed(self.grid[grid_position])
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

        return self._space.draw(choose)


def _was_added(trial: optuna.trial.FrozenTrial) -> bool:
    """Optuna's `create_trial` makes a finished trial that took no time."""
    is_instant = trial.state.is_finished() and trial.datetime_start == trial.datetime_complete
    return is_instant and "record" not in trial.user_attrs
