"""Hypothesis strategies that several tests share."""

import math

import jax
import numpy as np
from hypothesis import strategies as st


@st.composite
def sharded(draw):
    sizes = draw(st.sampled_from([(12,), (3, 4), (2, 3, 2), (1, 12), (2, 2)]))
    devices = np.array(draw(st.permutations(jax.devices()))[: math.prod(sizes)]).reshape(sizes)
    mesh = jax.sharding.Mesh(devices, tuple("abc")[: len(sizes)])
    spec = [[] for _ in range(draw(st.integers(0, 4)))]
    for axis in draw(st.permutations(mesh.axis_names)):
        if (dim := draw(st.integers(0, len(spec)))) < len(spec):
            spec[dim].append(axis)
    shape = tuple(draw(st.integers(0, 3)) * math.prod(mesh.shape[axis] for axis in axes) for axes in spec)
    sharding = jax.NamedSharding(mesh, jax.P(*(tuple(axes) or None for axes in spec)))
    return jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding)
