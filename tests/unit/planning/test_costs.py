"""The model of a collective's time."""

import pytest

from tests.support.topologies import slice_info
from tpunb.planning import costs


def test_the_time_model_on_cases_worked_by_hand():
    def seconds(name, op, group):
        info = slice_info(name)
        return costs.collective_seconds(info.type, op, 90e9, [d for d in info.devices if group(*d.coords)])

    assert seconds("v6e-16", "all-gather", lambda x, y, z: y == 0) == pytest.approx(3 / 4)  # a line: one link
    assert seconds("v6e-256", "all-gather", lambda x, y, z: y == 0) == pytest.approx(15 / 16 / 2)  # a ring: two
    assert seconds("v5p-128", "all-reduce", lambda x, y, z: True) == pytest.approx(2 * 63 / 64 / 6)
    link = slice_info("tpu7x-16").type.generation.link_bytes_per_second  # 8 chips, each with 3 links and 2 devices
    assert seconds("tpu7x-16", "all-reduce", lambda x, y, z: True) == pytest.approx(2 * 7 / 8 * 90e9 / (3 * link))
    assert seconds("v2-8", "all-reduce", lambda x, y, z: True) is None
