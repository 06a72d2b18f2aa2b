"""The public names of BytePS and Horovod, and the private names of PyTorch that are used."""

import importlib
import inspect
import re

import pytest
import torch

from byteps_like.torch._ops import torch_internals
from support.processes import ROOT, python

PLACE = "init shutdown rank size local_rank local_size"
PLAIN = "allreduce grouped_allreduce broadcast"
OTHERS = "allgather alltoall reducescatter grouped_allgather grouped_reducescatter"
FORMS = [f"{name}{form}" for name in PLAIN.split() for form in ("", "_", "_async", "_async_")]
FORMS += [f"{name}{form}" for name in OTHERS.split() for form in ("", "_async")]
COMPRESSION = "Compression Compressor NoneCompressor FP16Compressor"
BROADCASTS = "broadcast_parameters broadcast_optimizer_state"
OPS = f"""{PLACE} {" ".join(FORMS)} sparse_allreduce_async poll synchronize join barrier
    is_initialized cross_rank cross_size start_timeline stop_timeline ProcessSet global_process_set
    add_process_set remove_process_set Average Sum Adasum Min Max Product HorovodInternalError
    mpi_built mpi_enabled mpi_threads_supported gloo_built gloo_enabled nccl_built ddl_built
    ccl_built cuda_built rocm_built"""
NAMES = {
    "torch": f"""{PLACE} suspend resume push_pull byteps_push_pull poll synchronize declare
        Compression DistributedOptimizer {BROADCASTS} broadcast_object""",
    "torch.ops": f"""{PLACE} suspend resume push_pull push_pull_async push_pull_inplace
        push_pull_async_inplace poll synchronize declare""",
    "torch.parallel": "DistributedDataParallel",
    "torch.parallel.distributed": "DistributedDataParallel",
    "torch.cross_barrier": f"""{PLACE} CrossBarrier Compression poll synchronize byteps_push_pull
        {BROADCASTS}""",
    "torch.compression": COMPRESSION,
    "misc.imagenet18": f"DistributedOptimizer {BROADCASTS}",
    "horovod.torch": f"""{OPS} Compression DistributedOptimizer SyncBatchNorm {BROADCASTS}
        broadcast_object allgather_object elastic""",
    "horovod.torch.mpi_ops": f"{OPS} is_homogeneous",
    "horovod.torch.functions": f"{BROADCASTS} broadcast_object allgather_object",
    "horovod.torch.optimizer": "DistributedOptimizer",
    "horovod.torch.sync_batch_norm": "SyncBatchNorm",
    "horovod.torch.compression": COMPRESSION,
    "horovod.torch.elastic": "TorchState ElasticSampler run",
    "horovod.torch.elastic.sampler": "ElasticSampler",
    "horovod.torch.elastic.state": """TorchState StateHandler ModelStateHandler
        OptimizerStateHandler SamplerStateHandler get_handler_registry set_handler_registry""",
}
SCALES = "prescale_factor postscale_factor"
POSITIONS = {
    "torch:push_pull": "tensor average name version priority compression",
    "torch:byteps_push_pull": "tensor average name version priority",
    "torch:DistributedOptimizer": "optimizer named_parameters compression backward_passes_per_step",
    "horovod.torch:allreduce": f"tensor average name compression op {SCALES} process_set",
    "horovod.torch:allreduce_async_": f"tensor average name op {SCALES} process_set",
    "horovod.torch:reducescatter": f"tensor name compression op process_set {SCALES}",
    "horovod.torch:alltoall": "tensor splits name process_set",
    "horovod.torch:DistributedOptimizer": """optimizer named_parameters compression
        backward_passes_per_step op gradient_predivide_factor num_groups groups sparse_as_dense
        process_set""",
}


@pytest.mark.parametrize("module", NAMES)
def test_a_module_has_its_names(module):
    found = vars(importlib.import_module(f"byteps_like.{module}"))
    assert [name for name in NAMES[module].split() if name not in found] == []


@pytest.mark.parametrize("function", POSITIONS)
def test_arguments_keep_their_places(function):
    module, name = function.split(":")
    signature = inspect.signature(getattr(importlib.import_module(f"byteps_like.{module}"), name))
    found = [
        n for n, each in signature.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    assert found == POSITIONS[function].split()


def test_the_aliases_need_no_tensorflow_and_a_call_needs_init(sandbox):
    program = """
import sys, pytest, torch
import horovod.torch as hvd, byteps.torch.cross_barrier, byteps.torch as bps
with pytest.raises(hvd.HorovodInternalError, match="hvd.init"):
    hvd.allreduce(torch.ones(1))
hvd.init()
assert bps.push_pull(torch.ones(1), name="x") == 1
assert not {"tensorflow", "keras"} & sys.modules.keys()
"""
    sandbox.launch("--alias", "horovod", "--alias", "byteps", "-np", 1, *python(program)).expect(0)


def test_private_names_stand_in_one_file():
    sources = (ROOT / "byteps_like").glob("**/torch/**/*.py")
    private = re.compile(r"(?<![.\w])(torch|dist)(\.[a-z]\w*)*\._[a-zA-Z]")
    assert [each.name for each in sources if private.search(each.read_text())] == [
        "torch_internals.py"
    ]


def test_the_private_names_still_mean_the_same():
    x, seen = torch.ones(2, requires_grad=True), []
    assert not torch_internals.has_aliases(x)
    alias = x.detach()
    assert torch_internals.has_aliases(x)
    before = torch_internals.version_of(x)
    alias.add_(1)
    assert torch_internals.version_of(x) > before

    def hook(_):
        seen.append((torch_internals.backward_id() >= 0, torch_internals.running_node() is None))
        torch_internals.after_backward(lambda: seen.append(torch_internals.running_node()))

    x.register_hook(hook)
    x.sum().backward()
    assert (seen, torch_internals.backward_id()) == ([(True, False), None], -1)
    assert len(torch_internals.hook_tables_of(torch.optim.SGD([x]))) >= 6
