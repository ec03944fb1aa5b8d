from shardfuse.cache import Cache


def test_the_oldest_goes_first_whatever_is_looked_up():
    cache = Cache(2)
    assert cache.put("a", 1) == cache.put("b", 2) == cache.put("a", 1) == []
    assert cache["a"] == 1
    assert cache.put("c", 3) == [1]
    assert cache == {"b": 2, "c": 3}


def test_an_entry_that_is_refreshed_stays():
    cache = Cache(2)
    assert [cache.refresh(key, key.upper) for key in "aba"] == ["A", "B", "A"]
    assert cache.refresh("a", str) == "A"
    cache.put("c", "C")
    assert list(cache) == ["a", "c"]
