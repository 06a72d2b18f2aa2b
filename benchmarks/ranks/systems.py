"""Each system's own way to sum float32 arrays. Libraries are imported only when chosen."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]


def pss() -> int:
    text = Path("/proc/self/smaps_rollup").read_text()
    return int(re.findall(r"^Pss:\s+(\d+) kB", text, re.MULTILINE)[0]) << 10


@dataclass
class Exchange:
    run: Callable[[], Sequence[Any]]  # the part that is timed
    reload: Callable[[], object] = lambda: None  # after the inputs have changed


class System:
    rank: int
    size: int
    barrier: Callable[[], object]

    def prepare(self, inputs: list[Array]) -> Exchange:
        raise NotImplementedError


class OursInNumpy(System):
    def __init__(self, own_output: bool = False) -> None:
        import byteps_like as bps

        self.pss_before_init = pss()
        bps.init()
        self.bps, self.own_output = bps, own_output
        self.rank, self.size, self.barrier = bps.rank(), bps.size(), bps.barrier

    def prepare(self, inputs: list[Array]) -> Exchange:
        bps, first = self.bps, inputs[0]
        if len(inputs) == 1:
            out = np.empty_like(first) if self.own_output else None
            return Exchange(lambda: [bps.push_pull(first, op=bps.Sum, out=out)])
        named = [(array, str(index)) for index, array in enumerate(inputs)]

        def run() -> list[Any]:
            handles = [bps.push_pull_async(array, name, bps.Sum) for array, name in named]
            return [handle.wait() for handle in handles]

        return Exchange(run)


class OpenMpi(System):
    def __init__(self) -> None:
        from mpi4py import MPI

        self.world = MPI.COMM_WORLD
        self.rank, self.size, self.barrier = self.world.rank, self.world.size, self.world.Barrier

    def prepare(self, inputs: list[Array]) -> Exchange:
        (array,) = inputs
        out = np.empty_like(array)
        return Exchange(lambda: self.world.Allreduce(array, out) or [out])


class TorchDistributed(System):
    def __init__(self, backend: str) -> None:
        import torch.distributed

        self.torch, group = torch, torch.distributed
        group.init_process_group(backend)
        self.rank, self.size, self.barrier = group.get_rank(), group.get_world_size(), group.barrier

    def prepare(self, inputs: list[Array]) -> Exchange:
        (array,) = inputs
        work = np.empty_like(array)  # it sums in place; refilling this is not timed
        tensor = self.torch.from_numpy(work)
        return Exchange(
            lambda: self.torch.distributed.all_reduce(tensor) or [work],
            lambda: np.copyto(work, array),
        )


class TensorFlowSystem(System):
    def sum_all(self, tensors: list[Any]) -> Any:
        raise NotImplementedError

    def training_step(self, make_model: Callable[[], Any], loss_of: Any) -> tuple[Any, Any]:
        """A model, and a function that takes one distributed step of SGD with it."""
        import tensorflow as tf

        model = make_model()
        return model, tf.function(sgd_step(model, loss_of, self.wrap_tape))

    def wrap_tape(self, tape: Any) -> Any:
        return tape

    def prepare(self, inputs: list[Array]) -> Exchange:
        import tensorflow as tf

        variables = [tf.Variable(array) for array in inputs]
        step = tf.function(
            lambda: self.sum_all([each.value() for each in variables]), autograph=False
        )
        pairs = list(zip(variables, inputs))
        return Exchange(step, lambda: [variable.assign(array) for variable, array in pairs])


def sgd_step(model: Any, loss_of: Any, wrap_tape: Callable[[Any], Any]) -> Callable[[], Any]:
    import tensorflow as tf

    optimizer = tf.keras.optimizers.SGD(0.01)
    optimizer.build(model.trainable_variables)

    def step() -> Any:
        with tf.GradientTape() as tape:
            loss = loss_of(model)
        gradients = wrap_tape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        return loss

    return step


class OursInTensorFlow(TensorFlowSystem):
    def __init__(self) -> None:
        import byteps_like
        import byteps_like.tensorflow as bps

        bps.init()
        self.bps = bps
        self.rank, self.size, self.barrier = bps.rank(), bps.size(), byteps_like.barrier

    def sum_all(self, tensors: list[Any]) -> Any:
        return [self.bps.push_pull(tensor, op=self.bps.Sum) for tensor in tensors]

    def wrap_tape(self, tape: Any) -> Any:
        return self.bps.DistributedGradientTape(tape)


class Horovod(TensorFlowSystem):
    def __init__(self) -> None:
        import horovod.tensorflow as hvd
        import tensorflow as tf

        hvd.init()
        self.hvd, self.rank, self.size = hvd, hvd.rank(), hvd.size()
        self.barrier = lambda: hvd.allreduce(tf.constant(0.0))

    def sum_all(self, tensors: list[Any]) -> Any:
        return [self.hvd.allreduce(tensor, op=self.hvd.Sum) for tensor in tensors]

    def wrap_tape(self, tape: Any) -> Any:
        return self.hvd.DistributedGradientTape(tape)


class OursAsHorovod(Horovod):
    def __init__(self, legacy_keras: bool = False) -> None:
        import byteps_like

        os.environ["TF_USE_LEGACY_KERAS"] = str(int(legacy_keras))
        byteps_like.alias("horovod")
        super().__init__()


class TfDistribute(TensorFlowSystem):
    def __init__(self) -> None:
        import tensorflow as tf

        self.tf, self.strategy = tf, tf.distribute.MultiWorkerMirroredStrategy()
        self.rank = self.strategy.cluster_resolver.task_id
        self.size = self.strategy.num_replicas_in_sync
        self.barrier = tf.function(lambda: self.sum_all([tf.constant(0.0)]), autograph=False)

    def sum_all(self, tensors: list[Any]) -> Any:
        context = self.tf.distribute.get_replica_context
        copy = self.tf.identity  # places them on the replica's device; on one CPU it moves nothing
        return self.strategy.run(
            lambda: context().all_reduce("SUM", [copy(each) for each in tensors])
        )

    def training_step(self, make_model: Callable[[], Any], loss_of: Any) -> tuple[Any, Any]:
        with self.strategy.scope():  # the optimizer sums the gradients
            model = make_model()
            step = sgd_step(model, lambda model: loss_of(model) / self.size, self.wrap_tape)
        return model, self.tf.function(lambda: self.strategy.run(step))


SYSTEMS: dict[str, Callable[[], System]] = {
    "byteps_like": OursInNumpy,
    "byteps_like out=": functools.partial(OursInNumpy, own_output=True),
    "byteps_like tf": OursInTensorFlow,
    "byteps_like torch": functools.partial(TorchDistributed, "byteps"),
    "byteps_like as Horovod": OursAsHorovod,
    "byteps_like as Horovod on tf_keras": functools.partial(OursAsHorovod, legacy_keras=True),
    "Open MPI": OpenMpi,
    "Gloo": functools.partial(TorchDistributed, "gloo"),
    "Horovod": Horovod,
    "tf.distribute": TfDistribute,
}
