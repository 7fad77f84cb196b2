"""From requests to fits: which of them form stacks, and where they run."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from torchpipes.learners.fits import NO_PARTNER, Bundle, Fit, Request
from torchpipes.learners.learner import Prepared
from torchpipes.learners.workers import on_workers, worker_count
from torchpipes.runtime.progress_bar import ProgressBar
from torchpipes.training.callbacks.reporting import someone_is_watching
from torchpipes.training.stackable import stack_key, stack_limit

_KEPT_VALUES = 2**24  # in all the jobs that wait between planning and training


@dataclass(frozen=True)
class Runner:
    """How fits are run. The stacks follow from the requests alone, so `n_jobs` does not change them."""

    n_jobs: int = 1
    stack: bool = True
    progress: bool | None = None
    keeps_models: bool = False
    isolates: bool = True  # even a single bundle goes to a worker, so that its crash is only a failed fit

    def run(self, requests: Sequence[Request], title: str) -> list[Fit]:
        """One fit for each request, in their order."""
        fits = {}
        with self.bar(title, len(requests), "fit") as bar:
            for number, fit in self.as_finished(requests):
                fits[number] = fit
                bar.update()
        return [fits[number] for number in range(len(requests))]

    def as_finished(self, requests: Sequence[Request]) -> Iterator[tuple[int, Fit]]:
        """Each request's position and fit, as soon as it is there."""
        is_local = worker_count(self.n_jobs) == 1
        is_quiet = self.progress is False or not is_local
        bundles, refused = self._plan(requests, is_quiet, _KEPT_VALUES if is_local else 0)
        yield from refused.items()
        if is_local or (len(bundles) == 1 and not self.isolates):
            for bundle in bundles:
                yield from bundle.run(self.keeps_models, is_quiet).items()
            return
        work = partial(Bundle.run_in_worker, keeps_models=self.keeps_models)
        while bundles:
            singles = []
            for position, result in on_workers(work, bundles, self.n_jobs):
                own = bundles[position].requests
                if not isinstance(result, Exception):
                    yield from result.items()
                elif len(own) == 1:
                    yield next(iter(own)), Fit.failed(result)
                else:  # one fit, or their memory together, may be the cause
                    singles += [Bundle({number: own[number]}, "its stack killed a worker") for number in own]
            bundles = singles

    def bar(self, title: str, total: int | None, unit: str, initial: int = 0) -> Any:
        """A progress bar. Unasked, it appears after two seconds, and only where a person is watching."""
        is_shown = someone_is_watching() if self.progress is None else self.progress
        delay = 0 if self.progress else 2
        return ProgressBar(desc=title, total=total, initial=initial, unit=unit, delay=delay, disable=not is_shown)

    def _plan(
        self, requests: Sequence[Request], is_quiet: bool, values_to_keep: int
    ) -> tuple[list[Bundle], dict[int, Fit]]:
        """The bundles, and the requests that failed on the way.

        A job holds its rows as tensors. So one split is prepared for each learner and task, and stands for the others.
        """
        bundles: list[Bundle] = []
        refused: dict[int, Fit] = {}
        kept: dict[int, Prepared] = {}
        keys: dict[tuple[int, int], Hashable] = {}
        limits: dict[Hashable, tuple[int, str]] = {}
        alike: dict[Hashable, list[int]] = {}
        for number, request in enumerate(requests):
            if not self.stack:
                bundles.append(Bundle({number: request}, "stack=False"))
                continue
            pair = id(request.learner), id(request.task)
            if pair not in keys:
                try:
                    prepared = request.prepare(is_quiet)
                    key = (job := prepared.job) and stack_key(job)
                    if key not in limits:
                        limits[key] = stack_limit(job) if job else (1, "it is not one network")
                except Exception as error:
                    refused[number] = Fit.failed(error, was_started=False)
                    continue
                keys[pair] = key
                values_to_keep -= sum(tensor.numel() for tensor in job.train.inputs) + len(job.train) if job else 0
                if values_to_keep > 0:
                    kept[number] = prepared
            alike.setdefault(keys[pair], []).append(number)
        for key, numbers in alike.items():
            limit, reason = limits[key]
            for part in np.array_split(numbers, math.ceil(len(numbers) / limit)):
                chosen = {number: requests[number] for number in part.tolist()}
                why_alone = "" if len(chosen) > 1 else reason if limit == 1 else NO_PARTNER
                bundles.append(Bundle(chosen, why_alone, {one: kept[one] for one in chosen if one in kept}))
        return bundles, refused
