"""Marks for tests that need a package which not every environment has."""

import importlib.util

import pytest

HAS_LIBTPU, HAS_FLAX = (importlib.util.find_spec(name) is not None for name in ("libtpu", "flax"))

needs_libtpu = pytest.mark.skipif(not HAS_LIBTPU, reason="libtpu is not installed; `tpunb install-libtpu` says why")
needs_flax = pytest.mark.skipif(not HAS_FLAX, reason="Flax is not installed, as on a JAX that no Flax supports yet")
