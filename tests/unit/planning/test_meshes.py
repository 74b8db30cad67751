"""Reading `--mesh`."""

import contextlib
import math

from hypothesis import given
from hypothesis import strategies as st

from tests.support.topologies import slice_info
from tpunb.model.errors import TpunbError
from tpunb.planning.meshes import fit_mesh, parse_mesh

SLICE = slice_info("v6e-16")


@given(st.text("ab=,-1240 "))
def test_any_mesh_fits_or_is_refused(text):
    with contextlib.suppress(TpunbError):
        assert math.prod(fit_mesh(parse_mesh(text), SLICE.type).values()) == 16
