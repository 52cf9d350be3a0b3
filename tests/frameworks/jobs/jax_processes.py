"""One of two JAX processes with two devices each: FOLDER PORT RANK"""

import functools
import signal
import sys
import time

import jax
import numpy as np
import pytest
from jax._src.lib import _jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tsckpt

folder, port, rank = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
# By itself it would listen at the address of the host's name.
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
W = np.arange(16 * 24, dtype=np.float32).reshape(16, 24)


def spread(array, *spec):
    return jax.make_array_from_callback(
        array.shape, NamedSharding(mesh, P(*spec)), array.__getitem__
    )


def add_one(state):
    return state | {"w": state["w"] + 1, "step": state["step"] + 1}


state = {"w": spread(W, "x", "y"), "same": spread(W), "step": 0, "key": jax.random.key(1)}
with pytest.raises(tsckpt.errors.InvalidArgumentError, match="group="):
    tsckpt.save(f"{folder}/alone{rank}", state)
with tsckpt.CheckpointManager(folder, 1, group=tsckpt.jax.group()) as manager:
    for step in range(1, 4):
        state = jax.jit(add_one, donate_argnums=0)(state)
        manager.save(step, state, background=True)
    with pytest.raises(tsckpt.errors.InvalidArgumentError, match="'bad'"):
        manager.save(4, state | {"bad": object() if rank == "1" else 0})
    restored = manager.restore(into=state | {"w": spread(0 * W, None, ("x", "y"))})

assert restored["step"] == 3 and restored["step"].sharding == state["step"].sharding
assert restored["key"].sharding.is_equivalent_to(state["key"].sharding, 0)
for shard in restored["w"].addressable_shards:
    assert shard.data.shape == (16, 6) and np.array_equal(shard.data, (W + 3)[shard.index])

own = {"key": jax.random.key(int(rank)), "position": int(rank)}
tsckpt.save(f"{folder}-own/m", own, group=(group := tsckpt.jax.group()))
restored = tsckpt.load(
    f"{folder}-own/m", into={"key": jax.random.key(9), "position": 9}, group=group
)
assert restored == own and group.allgather(rank) == ["0", "1"]

with tsckpt.CheckpointManager(
    f"{folder}-own/run", save_on_signal=signal.SIGUSR1, group=group
) as run:
    step = 0
    while not run.preempted:
        time.sleep(0.01)
        if (step := step + 1) == 3 and rank == "1":
            signal.raise_signal(signal.SIGUSR1)
        if run.should_save(step):
            run.save(step, own)
assert group.allgather(step) == 2 * run.steps()

if rank == "0":
    group.disconnect()
else:
    with pytest.raises(RuntimeError, match="a rank has left"):
        tsckpt.load(folder, group=group)
