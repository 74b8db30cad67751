"""Reading by cursor, and the limits on what stays unread."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from tpunb.controller import journal as journals
from tpunb.output.records import Display, Dropped


@given(st.lists(st.sampled_from(["add", "read", "read and lose the answer"])))
def test_a_reader_gets_every_event_once_even_if_answers_are_lost(moves):
    async def main():
        journal, added, got, cursor = journals.Journal(), [], [], 0
        for move in [*moves, "read"]:
            if move == "add":
                added.append(len(added))
                journal.add(0, added[-1:])
            else:
                page = await journal.read(cursor, 0)
                if move == "read":
                    got, cursor = got + [record for _, record in page.events], page.cursor
        assert got == added

    asyncio.run(main())


def test_unread_events_are_bounded_in_number_and_in_bytes_and_the_reader_is_told(monkeypatch):
    monkeypatch.setattr(journals, "UNREAD_EVENTS", 10)
    monkeypatch.setattr(journals, "UNREAD_BYTES", 3500)

    def read(records):
        journal = journals.Journal()
        journal.add(0, records)
        return [record for _, record in asyncio.run(journal.read(0, 0)).events]

    assert read(list(range(25))) == [Dropped(15), *range(15, 25)]
    pictures = [Display({"image/png": str(n) * 1000}) for n in range(5)]
    assert read(pictures) == [Dropped(2), *pictures[2:]]
