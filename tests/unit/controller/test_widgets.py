from tpunb.controller.topics import TopicHub
from tpunb.controller.widgets import Widgets
from tpunb.protocol.widgets import Kind, WidgetEvent


def after(*events, widgets=None):
    widgets = widgets or Widgets(TopicHub())
    for rank, kind, state in events:
        widgets.take(WidgetEvent(rank, "w", kind, state))
    return widgets


def test_the_lowest_rank_speaks_even_if_it_comes_last():
    widgets = after((1, Kind.OPEN, {"value": 1}), (0, Kind.OPEN, {"value": 0}), (1, Kind.UPDATE, {"value": 9}))
    assert widgets.read(0).changed == {"w": {"value": 0}}


def test_a_reader_gets_only_the_latest_of_what_it_lacks():
    widgets = after((0, Kind.OPEN, {"value": 0, "max": 5}))
    version = widgets.read(0).version
    after((0, Kind.UPDATE, {"value": 1}), (0, Kind.UPDATE, {"value": 2}), widgets=widgets)
    assert widgets.read(version).changed == {"w": {"value": 2}}
    assert widgets.read(0).changed == {"w": {"value": 2, "max": 5}}


def test_a_message_of_all_ranks_is_passed_on_once():
    first, second = {"content": 1}, {"content": 2}
    late = (0, Kind.OPEN, {}), (0, Kind.CUSTOM, first), (0, Kind.CUSTOM, second), (1, Kind.CUSTOM, second)
    assert after((1, Kind.OPEN, {}), (1, Kind.CUSTOM, first), *late).read(0).messages == [("w", first), ("w", second)]


def test_a_slow_rank_does_not_reopen_a_closed_widget():
    news = after((1, Kind.OPEN, {"value": 1}), (1, Kind.CLOSE, {}), (0, Kind.OPEN, {"value": 1})).read(0)
    assert (news.changed, news.closed) == ({}, ["w"])
