import os
import subprocess
import sys

# Each allocation starts a collection, which gives the other thread a turn. The second one comes ever later.
TWO_THREADS = """
import gc, threading, time
import jax, numpy as np
from tpunb.backends.jax import private
from tpunb.backends.jax.backend import JaxBackend

JaxBackend()
devices = jax.devices()
sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("d",)), jax.P("d"))
arrays = [jax.device_put(np.zeros((4, width), np.float32), sharding) for width in range(1, 41)]

def look_aside(array, delay):
    time.sleep(delay)
    private.buffer_address(array, devices[0])

gc.freeze()
gc.callbacks[:] = [lambda *_: time.sleep(1e-4)]
gc.set_threshold(1)
for number, array in enumerate(arrays):
    aside = threading.Thread(target=look_aside, args=(array, number * 1e-4))
    aside.start()
    array.addressable_shards
    aside.join()
gc.disable()
print({tuple(shard.device.id for shard in array.addressable_shards) for array in arrays}, {len(a._arrays) for a in arrays})
"""


def test_a_look_from_another_thread_leaves_an_array_with_each_of_its_shards_once():
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output([sys.executable, "-c", TWO_THREADS], env=env, text=True)
    assert printed == "{(0, 1, 2, 3)} {4}\n"
