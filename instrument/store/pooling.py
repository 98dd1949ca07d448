"""An observer that shows others one mean for each row of the model's input."""

from dataclasses import replace

import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.instrument.forwarding import Forwarding
from lenstap.instrument.observer import Batch


class RowMeans(Forwarding):
    """A mean is no token: its `token_id` is -1, and its `position` is the last that it covers."""

    def begin_step(self, batch: Batch) -> None:
        rows = torch.arange(batch.n_rows, device=batch.row.device)
        keep = torch.ones_like(batch.row, dtype=torch.bool) if batch.keep is None else batch.keep

        def largest(values: Tensor) -> Tensor:
            return torch.full_like(rows, -1).scatter_reduce(
                0, batch.row, values.long().where(keep, -1), "amax"
            )

        self._counts = torch.zeros_like(rows).index_add(0, batch.row, keep.long())
        self._batch = replace(
            batch,
            row=rows,
            position=largest(batch.position),
            token_id=torch.full_like(rows, -1),
            sequence=rows,
            keep=self._counts > 0,
            embedding=None,
            length=None if batch.length is None else largest(batch.length),
            slots=1,
        )
        super().begin_step(self._batch)

    def update(self, state: int, hidden: Tensor, batch: Batch) -> None:
        super().update(state, self._mean(hidden, batch), self._batch)

    def update_site(self, site: str, hidden: Tensor, batch: Batch) -> None:
        super().update_site(site, self._mean(hidden, batch), self._batch)

    def end_step(self, batch: Batch, complete: bool) -> None:
        super().end_step(self._batch, complete)

    def _mean(self, hidden: Tensor, batch: Batch) -> Tensor:
        values = hidden.flatten(1).to(torch.promote_types(hidden.dtype, torch.float32))
        if batch.keep is not None:
            values = values.where(batch.keep[:, None], 0)
        sums = values.new_zeros(batch.n_rows, values.shape[1]).index_add_(0, batch.row, values)
        means = sums / to_device(self._counts, sums.device).clamp(min=1)[:, None]
        return means.to(hidden.dtype).view(batch.n_rows, *hidden.shape[1:])
