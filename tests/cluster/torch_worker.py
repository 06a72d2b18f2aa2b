"""A worker that knows only torch.distributed. It checks sums, and says where it is."""

import json
import os
import socket
import sys

import torch
import torch.distributed as dist

assert "byteps_like" not in sys.modules
assert "RANK" not in os.environ
dist.init_process_group("byteps")
rank, size = dist.get_rank(), dist.get_world_size()
assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == (str(rank), str(size))

os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
for group in (None, dist.new_group(backend="gloo")):  # Gloo's ranks meet in PyTorch's store
    dist.all_reduce(x := torch.full((1 << 20,), rank + 1.0), group=group)
    assert (x == sum(range(size + 1))).all()

place = {"rank": rank, "size": size, "host": socket.gethostname()}
place |= {"local_rank": os.environ["LOCAL_RANK"], "local_size": os.environ["LOCAL_WORLD_SIZE"]}
os.write(1, f"whereabouts {json.dumps(place)}\n".encode())
dist.destroy_process_group()
