import gc
import weakref

from shardfuse import garbage


class Link:
    def __init__(self):
        self.next = self


def test_cycles_that_outlive_a_pause_are_collected_by_a_later_one(monkeypatch):
    monkeypatch.setattr(garbage, "_MANY_OBJECTS", 100)
    monkeypatch.setattr(garbage, "_OBJECTS_BETWEEN_FULL_COLLECTIONS", 2500)
    paused, frozen = garbage._Pauses(), gc.get_freeze_count()
    with paused():
        graph, dropped = [Link() for _ in range(1000)], weakref.ref(Link())
    assert dropped() is None and gc.isenabled() and bool(gc.get_freeze_count()) == bool(frozen)
    first = weakref.ref(graph[0])
    for _ in range(3):
        with paused():
            graph = [Link() for _ in range(1000)]
    assert first() is None
