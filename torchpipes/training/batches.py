"""Which rows make up each update of an epoch."""

from collections.abc import Iterable, Sized

import torch

from torchpipes.errors import TrainingError
from torchpipes.params import ParamVals
from torchpipes.training.job import Examples
from torchpipes.training.settings import batch_size_for

Update = tuple[torch.Tensor, ...]  # the positions of the rows in each of its batches

_NO_ROWS = "The sampler gave no rows, so an epoch would have no steps."


class Batches:
    """Draws the batches of each epoch, with a generator of its own."""

    def __init__(self, examples: Examples, settings: ParamVals, seed: int, needs_two_rows: bool) -> None:
        self.batch_size: int = batch_size_for(settings, len(examples))
        self.generator = torch.Generator().manual_seed(seed)
        self._n_rows = len(examples)
        self._device = examples.target.device
        self._settings = settings
        self._needs_two_rows = needs_two_rows
        make_sampler = settings.sampler or settings.batch_sampler
        self._sampler = None if make_sampler is None else make_sampler(examples)
        if self._sampler is not None and not isinstance(self._sampler, Sized):
            raise TrainingError("A sampler must have a length, and give its positions anew in each epoch.")

    def __len__(self) -> int:
        """The number of updates in an epoch."""
        n_drawn = self._n_rows if self._sampler is None else len(self._sampler)
        n_batches = n_drawn if self._settings.batch_sampler else len(self._sizes(n_drawn))
        return -(-n_batches // int(self._settings.accumulate))

    def epoch(self) -> list[Update]:
        """The updates of the next epoch."""
        if self._settings.batch_sampler:
            batches = tuple(self._checked(rows) for rows in self._sampler or ())
        else:
            order = self._order()
            sizes = self._sizes(len(order))
            batches = order[: sum(sizes)].split(sizes)
        if not batches:
            raise TrainingError(_NO_ROWS)
        per_update = self._settings.accumulate
        return [batches[start : start + per_update] for start in range(0, len(batches), per_update)]

    def resume(self, n_epochs: int, generator_state: torch.Tensor) -> None:
        """Go on after `n_epochs`. They are drawn again from a sampler, which may have a state of its own."""
        for _ in range(0 if self._sampler is None else n_epochs):
            self.epoch()
        self.generator.set_state(generator_state)

    def _order(self) -> torch.Tensor:
        if self._sampler is not None:
            return self._checked(self._sampler)
        if self._settings.shuffle:
            return torch.randperm(self._n_rows, generator=self.generator).to(self._device)
        return torch.arange(self._n_rows, device=self._device)

    def _sizes(self, n_rows: int) -> list[int]:
        n_full, rest = divmod(n_rows, self.batch_size)
        sizes = [self.batch_size] * n_full
        if not rest or (sizes and self._settings.drop_last):
            return sizes
        if rest == 1 and sizes and self._needs_two_rows:
            return [*sizes[:-1], self.batch_size + 1]
        return [*sizes, rest]

    def _checked(self, positions: Iterable[int]) -> torch.Tensor:
        rows = torch.tensor([int(position) for position in positions], dtype=torch.int64)
        if not len(rows):
            raise TrainingError(_NO_ROWS)
        if rows.min() < 0 or rows.max() >= self._n_rows:
            raise TrainingError(
                f"A sampler gives positions among the {self._n_rows} training rows, got {rows.min()} to {rows.max()}."
            )
        return rows.to(self._device)
