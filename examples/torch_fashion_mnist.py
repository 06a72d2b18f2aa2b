"""Trains on Fashion-MNIST with PyTorch and the wrapped optimizer.

bpslaunch -np 2 python examples/torch_fashion_mnist.py [--overlap-forward] [--data FOLDER]
"""

import argparse
from pathlib import Path

import torch
from fashion_mnist_data import load
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import byteps_like.torch as bps

GLOBAL_BATCH = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="the four IDX files (default: Debian's, or a download)"
    )
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--samples", type=int, help="train on only so many (default: all)")
    parser.add_argument("--save", type=Path, help="a file for the trained weights")
    parser.add_argument(
        "--overlap-forward", action="store_true", help="exchange during the next forward pass too"
    )
    options = parser.parse_args()

    train, test = (
        TensorDataset(torch.tensor(images) / 255, torch.tensor(labels).long())
        for images, labels in load(options.data)
    )
    train = TensorDataset(*train[: options.samples])

    bps.init()
    rank, size = bps.rank(), bps.size()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", bps.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
    sampler = DistributedSampler(train, size, rank)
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
    bps.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = bps.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9),
        model.named_parameters(),
        overlap_forward=options.overlap_forward,
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)

    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        total = torch.zeros((), device=device)
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            total += loss.detach()
        schedule.step()
        total = bps.push_pull(total)
        if rank == 0:
            print(f"epoch {epoch + 1}: loss {total / len(loader):.4f}")

    if rank == 0:
        images, labels = test.tensors
        with torch.no_grad():
            accuracy = (model(images.to(device)).argmax(1).cpu() == labels).float().mean()
        print(f"test accuracy {accuracy:.2%}")
        if options.save:
            torch.save(model.state_dict(), options.save)


if __name__ == "__main__":
    main()
