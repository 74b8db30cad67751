"""A named connection. One that outlives a killed kernel is among the system tests."""

import tpunb


def test_it_keeps_its_variables_until_it_is_released(cluster, capsys):
    with tpunb.connect(cluster, name="kept") as tpu:
        tpu.run("mine = 10 * tpunb.host_index()")
    with tpunb.connect(cluster, name="kept") as tpu:
        values = tpu.eval("mine")
        assert [found.state for found in tpunb.detect().slices] == ["taken"]
        tpu.disconnect(release=True)
    assert values == [0, 10, 20, 30] and "Reattached" in capsys.readouterr().err
