import sys
from types import ModuleType

import torch

from shardfuse.frontend.pytorch.placed import placed


def test_a_plain_tensor_while_another_thread_imports_dtensor(monkeypatch):
    name = "torch.distributed.tensor"
    monkeypatch.setitem(sys.modules, name, ModuleType(name))
    assert placed(torch.ones(2)).distribution is None
