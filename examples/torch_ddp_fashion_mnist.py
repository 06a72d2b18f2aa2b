"""Trains on Fashion-MNIST with stock DDP. Only the backend's name differs from a script for Gloo.

bpslaunch -np 2 python examples/torch_ddp_fashion_mnist.py [--data FOLDER]
torchrun --nproc-per-node 2 examples/torch_ddp_fashion_mnist.py
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from fashion_mnist_data import load
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

GLOBAL_BATCH = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="the four IDX files (default: Debian's, or a download)"
    )
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--samples", type=int, help="train on only so many (default: all)")
    parser.add_argument("--save", type=Path, help="a file for the trained weights")
    options = parser.parse_args()

    train, test = (
        TensorDataset(torch.tensor(images) / 255, torch.tensor(labels).long())
        for images, labels in load(options.data)
    )
    train = TensorDataset(*train[: options.samples])

    dist.init_process_group("byteps")
    rank, size = dist.get_rank(), dist.get_world_size()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    sampler = DistributedSampler(train)
    loader = DataLoader(train, GLOBAL_BATCH // size, sampler=sampler)

    torch.manual_seed(rank)
    model = nn.Sequential(
        nn.Flatten(),
        nn.Linear(28 * 28, 256),
        nn.ReLU(),
        nn.Linear(256, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    ).to(device)
    parallel = DistributedDataParallel(model)  # gives every rank the weights of rank 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)

    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        total = torch.zeros((), device=device)
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(parallel(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            total += loss.detach()
        schedule.step()
        dist.all_reduce(total)
        total /= size
        if rank == 0:
            print(f"epoch {epoch + 1}: loss {total / len(loader):.4f}")

    if rank == 0:
        images, labels = test.tensors
        with torch.no_grad():
            accuracy = (model(images.to(device)).argmax(1).cpu() == labels).float().mean()
        print(f"test accuracy {accuracy:.2%}")
        if options.save:
            torch.save(model.state_dict(), options.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
