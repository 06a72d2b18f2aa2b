"""A call with a process set that the job does not know."""

import copy
import functools

import pytest
import tensorflow as tf

import byteps_like as numpy_api
import byteps_like.horovod.tensorflow as hvd
import byteps_like.tensorflow as bps
from tensorflow_api.modes import MODES, evaluate


def unknown_sets():
    removed, invented = hvd.add_process_set([bps.size() - 1]), hvd.ProcessSet([0, 1])
    stale = copy.copy(removed)
    hvd.remove_process_set(removed)
    invented.process_set_id = 77
    return [hvd.ProcessSet([0]), removed, stale, invented]


def calls(module, variable):
    x = [1.0, 2.0]
    return [
        *[(getattr(module, name), x) for name in ("allreduce", "allgather", "alltoall")],
        *[(getattr(module, f"grouped_{n}"), [x]) for n in ("allreduce", "allgather")],
        (module.reducescatter, x),
        (module.grouped_reducescatter, [x]),
        (module.broadcast, x, 0),
        (module.broadcast_, [variable], 0),
        (module.broadcast_variables, [variable], 0),
        (module.broadcast_object, x),
        (module.allgather_object, x),
        (module.barrier,),
    ]


@pytest.mark.parametrize("mode", MODES)
def test_every_collective_raises_a_value_error(pair, mode):
    def check():
        variable = tf.Variable(1.0)
        for process_set in unknown_sets():
            for module in (hvd, bps):
                for function, *arguments in calls(module, variable):
                    call = functools.partial(function, *arguments, process_set=process_set)
                    with pytest.raises(ValueError, match="not registered") as raised:
                        evaluate(mode, call)
                    assert isinstance(raised.value, tf.errors.InvalidArgumentError) == (
                        module is hvd
                    )
        assert hvd.allreduce(2.0 * hvd.rank()) == 1

    pair.run(check)


def test_the_error_passes_through_autograph_and_a_tape(pair):
    def check():
        variable, invented = tf.Variable(1.0), unknown_sets()[-1]
        assert (invented.size(), invented.rank()) == (None, None)

        @tf.function
        def step():
            with hvd.DistributedGradientTape(tf.GradientTape(), process_set=invented) as tape:
                loss = variable * 2
            return tape.gradient(loss, [variable])

        with pytest.raises(tf.errors.InvalidArgumentError, match="not registered") as raised:
            step()
        assert isinstance(raised.value, ValueError)
        with pytest.raises(numpy_api.UsageError, match="not registered"):
            numpy_api.push_pull([1.0], process_set=invented)

    pair.run(check)
