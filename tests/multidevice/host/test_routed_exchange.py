from collections import Counter

from torch.overrides import TorchFunctionMode

from shardfuse.multidevice.host.routed_exchange import RoutedExchange
from tests.multidevice.scheduling.test_streams import mixture
from tests.programs import simulate_program

# These need a tensor's values on the host.
WAITS = {"tolist", "item", "nonzero", "cpu", "numpy", "__bool__", "__int__", "__index__"}


class Waits(TorchFunctionMode):
    def __init__(self):
        self.counts = Counter()

    def __torch_function__(self, function, types, arguments=(), named=None):
        self.counts.update(WAITS & {function.__name__})
        return function(*arguments, **named or {})


def test_a_routed_exchange_waits_for_the_device_once(monkeypatch):
    seen, post = [], RoutedExchange.post

    def watched(*arguments):
        with Waits() as waits:
            seen.append(waits.counts)
            return post(*arguments)

    monkeypatch.setattr(RoutedExchange, "post", watched)
    simulate_program(mixture(4, [5, 5, 11, 18], 9), 4)
    assert seen == [{"tolist": 1}] * 8
