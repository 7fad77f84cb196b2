"""Opening a search's Optuna study, in memory or in a database that holds the same search."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torchpipes.errors import ParamError, needs_extra
from torchpipes.evaluation.identity import SearchIdentity, digests
from torchpipes.runtime.description import without_state

with needs_extra("tune"):
    import optuna

_NAME = "torchpipes"
_OPENING_ATTEMPTS = 10


@dataclass(frozen=True)
class Store:
    """A study and, if it outlives this call, what its search is made from."""

    study: optuna.Study
    identity: SearchIdentity | None

    def claim(self) -> None:
        """Raise if the study is of another search, and else note this one in it."""
        if self.identity is None:
            return
        stored = self.study.user_attrs
        if found := self.identity.difference(stored.get("identity", {}), stored.get("description", {})):
            raise ParamError(f"The storage holds another search: {found}. Use a new path.")
        if "description" not in stored:
            self.study.set_user_attr("description", self.identity.description())
        if "identity" not in stored:
            self.study.set_user_attr("identity", digests(**self.identity.data))

    def forget_state(self) -> None:
        """Take out of the description what the fits have changed, such as a counter in a closure."""
        if self.identity is None:
            return
        stored = self.study.user_attrs["description"]
        if (kept := without_state(stored, self.identity.description())) != stored:
            self.study.set_user_attr("description", kept)


@contextmanager
def opened(storage: str | Path | None, minimize: bool, identity: SearchIdentity) -> Iterator[Store]:
    """A new study, or the stored one if it is of the same search."""
    with ExitStack() as on_exit:
        on_exit.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        if (database := None if storage is None else _database(storage)) is not None:
            on_exit.callback(database.engine.dispose)
            on_exit.callback(database.remove_session)
        direction = optuna.study.StudyDirection["MINIMIZE" if minimize else "MAXIMIZE"]
        study = optuna.create_study(storage=database, study_name=_NAME, direction=direction, load_if_exists=True)
        store = Store(study, None if database is None else identity)
        store.claim()
        on_exit.callback(store.forget_state)
        yield store


def _database(storage: str | Path) -> optuna.storages.RDBStorage:
    if isinstance(storage, str) and "://" in storage:
        return optuna.storages.RDBStorage(storage)
    path = Path(storage).expanduser().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # The URL only picks the dialect. In one, Optuna and SQLAlchemy would interpret a path's "{", "%" and "?".
    connect = partial(sqlite3.connect, path, timeout=120, check_same_thread=False)
    failure = None
    for _ in range(_OPENING_ATTEMPTS):  # processes that start together collide in making the tables
        try:
            return optuna.storages.RDBStorage("sqlite:///unused", engine_kwargs={"creator": connect})
        except Exception as error:
            failure = error
            time.sleep(0.1)
    raise ParamError(f"storage={str(storage)!r} cannot be opened as a search's SQLite file: {failure}") from failure
