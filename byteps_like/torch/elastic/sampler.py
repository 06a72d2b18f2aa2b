"""A sampler that deals out what is left of an epoch, whenever the number of ranks changes."""

import itertools
import random
from collections.abc import Iterator, Sized
from typing import Any

import torch.utils.data

from byteps_like._core import job as _job

__all__ = ["ElasticSampler"]


class ElasticSampler(torch.utils.data.Sampler):
    """Give it to `TorchState`. Call `record_batch` after a step, `set_epoch` after an epoch."""

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.epoch = self.processed_num = 0
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Begins that epoch, with all the samples."""
        self.epoch, self.processed_num = epoch, 0
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Notes that every rank has trained on so many more samples."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Deals the samples that are left to the present ranks. Repeats make the shares equal."""
        self.num_replicas, self.rank = _job.size(), _job.current().index
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        self.remaining_indices = order[self.processed_num :]
        self.num_samples = -(-len(self.remaining_indices) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        repeated = itertools.cycle(self.remaining_indices)
        self.indices = list(
            itertools.islice(repeated, self.rank, self.total_size, self.num_replicas)
        )
        return iter(self.indices)

    def __len__(self) -> int:
        return self.num_samples
