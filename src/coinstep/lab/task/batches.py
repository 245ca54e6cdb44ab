"""Turn tensors, a Dataset or a DataLoader into batches whose order follows from a seed."""

from __future__ import annotations

import copy
import math
import multiprocessing
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    TensorDataset,
)

from ..errors import LabError

Batch = Any
Columns = tuple[Tensor, ...] | dict[str, Tensor]


@dataclass(frozen=True)
class Examples:
    """Data that can be indexed, so that it can be split and cut into batches of any size."""

    rows: Tensor
    fetch: Callable[[Iterator[Tensor]], Iterator[Batch]]
    shuffle: bool = True

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def in_memory(self) -> bool:
        return isinstance(self.fetch, _Gather)

    def once(self, size: int) -> Iterator[Batch]:
        """Every example once, in order."""
        return self.fetch(iter(self.rows.split(size)))

    def draw(self, sizes: list[int], repeats: int, seed: int) -> Iterator[Batch]:
        """Batches of the given sizes, `repeats` times over, cut from one stream of examples.

        The stream runs on across epochs, so no batch is short, and every batch size meets the
        same examples in the same order.
        """
        return self.fetch(self._cut(sizes, repeats, seed))

    def sample(self, examples: int) -> Examples:
        """Some examples drawn at random, the same on every call."""
        order = self._fixed_order()
        return replace(self, rows=self.rows[order[:examples]])

    def hold_out(self) -> tuple[Examples, Examples]:
        """Split off a tenth for validation, the same tenth for every seed."""
        if len(self) < 2:
            raise LabError("data has one example, so none can be held out; pass validation=")
        order = self._fixed_order()
        held = max(1, len(self) // 10)
        return (
            replace(self, rows=self.rows[order[held:].sort().values]),
            replace(self, rows=self.rows[order[:held].sort().values]),
        )

    def _fixed_order(self) -> Tensor:
        return torch.randperm(len(self), generator=torch.Generator().manual_seed(0))

    def _cut(self, sizes: list[int], repeats: int, seed: int) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        stream = self.rows[:0]
        # Many batches are cut in one call, since a slice for each shows on a small model.
        at_once = max(1, 256 // len(sizes))
        for done in range(0, repeats, at_once):
            block = sizes * min(at_once, repeats - done)
            wanted = sum(block)
            if len(stream) < wanted:
                epochs = range(math.ceil((wanted - len(stream)) / len(self)))
                stream = torch.cat([stream, *(self._epoch(generator) for _ in epochs)])
            yield from stream[:wanted].split(block)
            stream = stream[wanted:]

    def _epoch(self, generator: torch.Generator) -> Tensor:
        if self.shuffle:
            return self.rows[torch.randperm(len(self), generator=generator)]
        return self.rows


@dataclass(frozen=True)
class Stream:
    """A DataLoader that decides its own batches: a custom sampler, or an IterableDataset."""

    loader: DataLoader

    def once(self) -> Iterator[Batch]:
        return iter(self._fresh())

    def forever(self) -> Iterator[Batch]:
        loader = self._fresh()
        while True:
            batch = None
            for batch in loader:
                yield batch
            if batch is None:
                raise LabError("the data gave no batches; it must be possible to read it again")

    def _fresh(self) -> DataLoader:
        """A copy whose order follows from the global seed, whatever earlier runs have drawn."""
        loader = copy.copy(self.loader)
        vars(loader).update(_iterator=None, num_workers=_workers(loader))
        shared = {id(part): part for part in (loader.dataset, loader.collate_fn)}
        loader = copy.deepcopy(loader, shared)
        loader.multiprocessing_context = _context(loader)
        for owner in (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
            generator = getattr(owner, "generator", None)
            if isinstance(generator, torch.Generator):
                generator.manual_seed(int(torch.randint(2**31, ())))
        return loader


def source(name: str, data: Any, batch_size: int) -> Examples | Stream:
    """Wrap whatever the user passed as `name`."""
    if isinstance(data, TensorDataset) and type(data).__getitem__ is TensorDataset.__getitem__:
        data = data.tensors
    if isinstance(data, Tensor | np.ndarray):
        data = (data,)
    if isinstance(data, Mapping):
        return _from_columns(name, {key: _column(name, value) for key, value in data.items()})
    if isinstance(data, tuple) or (
        isinstance(data, list) and all(isinstance(item, Tensor | np.ndarray) for item in data)
    ):
        return _from_columns(name, tuple(_column(name, value) for value in data))
    if isinstance(data, DataLoader):
        return _from_loader(name, data)
    indexable = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if isinstance(data, IterableDataset) or (indexable and not isinstance(data, str | bytes)):
        shuffle = not isinstance(data, IterableDataset) and len(data) > 0
        return _from_loader(name, DataLoader(data, batch_size, shuffle=shuffle))
    raise LabError(
        f"{name} must be a tuple or dict of tensors, a Dataset or a DataLoader, "
        f"not {type(data).__name__}"
    )


def to_device(batch: Batch, device: str) -> Batch:
    if isinstance(batch, Mapping):
        return {key: to_device(value, device) for key, value in batch.items()}
    if type(batch) in (tuple, list):
        return type(batch)(to_device(value, device) for value in batch)
    return batch.to(device) if hasattr(batch, "to") else batch


def count(batch: Batch) -> int:
    """The number of examples in a batch: the length of its target, or of its last tensor."""
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, tuple | list):
        return next((size for part in reversed(batch) if (size := count(part)) > 1), 1)
    return len(batch) if isinstance(batch, Tensor) and batch.ndim else 1


def _column(name: str, value: Any) -> Tensor:
    if isinstance(value, np.ndarray):
        value = torch.as_tensor(value)
    if not isinstance(value, Tensor) or value.ndim == 0:
        raise LabError(
            f"{name} must hold tensors with one row per example, not {type(value).__name__}"
        )
    return value.detach()


def _from_columns(name: str, columns: Columns) -> Examples:
    lengths = [len(c) for c in (columns.values() if isinstance(columns, dict) else columns)]
    if len(set(lengths)) > 1:
        raise LabError(f"the tensors in {name} must have equal lengths, not {lengths}")
    return Examples(_rows(name, range(lengths[0] if lengths else 0)), _Gather(columns))


def _from_loader(name: str, loader: DataLoader) -> Examples | Stream:
    sampler = loader.sampler
    if loader.batch_size is None or isinstance(loader.dataset, IterableDataset):
        return Stream(loader)
    if type(sampler) is SubsetRandomSampler:
        return Examples(_rows(name, sampler.indices), _Load(loader))
    in_order = type(sampler) is SequentialSampler
    shuffled = type(sampler) is RandomSampler and not sampler.replacement
    if not (in_order or shuffled):
        return Stream(loader)
    rows = _rows(name, range(len(sampler.data_source)))  # type: ignore[attr-defined]
    return Examples(rows, _Load(loader), shuffle=shuffled)


def _workers(loader: DataLoader) -> int:
    # A daemon, as each of Dask's workers is, may not start processes.
    return 0 if multiprocessing.current_process().daemon else loader.num_workers


def _context(loader: DataLoader) -> Any:
    """How its workers start. Under Linux's default, a fork server, each would import torch and the
    user's script again, and could not unpickle the classes of a job that was sent to us."""
    usual = "fork" if multiprocessing.get_start_method() == "forkserver" else None
    return (loader.multiprocessing_context or usual) if _workers(loader) else None


def _rows(name: str, indices: Any) -> Tensor:
    if len(indices) == 0:
        raise LabError(f"{name} has no examples")
    if isinstance(indices, range):
        return torch.arange(indices.start, indices.stop, indices.step)
    return torch.as_tensor(indices)


@dataclass(frozen=True)
class _Gather:
    columns: Columns

    def __call__(self, batches: Iterator[Tensor]) -> Iterator[Batch]:
        columns = self.columns
        if isinstance(columns, dict):
            return ({key: _take(c, rows) for key, c in columns.items()} for rows in batches)
        return ([_take(column, rows) for column in columns] for rows in batches)


def _take(column: Tensor, rows: Tensor) -> Tensor:
    # Always a copy, so that a model that writes to its input can't spoil later runs.
    return column.index_select(0, rows if column.is_cpu else rows.to(column.device))


@dataclass(frozen=True)
class _Load:
    loader: DataLoader

    def __call__(self, batches: Iterator[Tensor]) -> Iterator[Batch]:
        like = self.loader
        workers = _workers(like)
        return iter(
            DataLoader(
                like.dataset,
                batch_sampler=(rows.tolist() for rows in batches),
                collate_fn=like.collate_fn,
                num_workers=workers,
                pin_memory=like.pin_memory,
                worker_init_fn=like.worker_init_fn,
                multiprocessing_context=_context(like),
                prefetch_factor=like.prefetch_factor if workers else None,
            )
        )
