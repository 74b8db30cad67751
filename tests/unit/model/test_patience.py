"""The deadline that progress renews."""

from tpunb.model.patience import Patience


def test_it_runs_out_only_when_nothing_has_changed_for_that_long():
    now = 0
    patience = Patience(10, lambda: now)
    for now in range(0, 100, 9):
        assert not patience.has_run_out(progress=now)
    now = 109
    assert not patience.has_run_out(progress=99)
    now = 110
    assert patience.has_run_out(progress=99)
