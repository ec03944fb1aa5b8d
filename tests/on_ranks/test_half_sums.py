import pytest
import torch
import torch.nn.functional as F

import shardfuse as sf
from shardfuse.multidevice.scheduling import half_gathers


@pytest.mark.parametrize("scatters", [False, True])
@pytest.mark.parametrize("is_narrow", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_half_product(communicator, monkeypatch, dtype, is_narrow, scatters):
    """Small integers make every sum exact, in any order."""
    monkeypatch.setattr(half_gathers, "LARGEST_WHOLE_BYTES", 0)
    generator, mesh = torch.Generator().manual_seed(0), sf.DeviceMesh(range(communicator.size()))
    wholes = [torch.randint(-2, 3, [n, 16], generator=generator).to(dtype) for n in (37, 8)]
    axis, parts = mesh.names[0], dtype if is_narrow else torch.float32
    spec = sf.P(axis) if scatters else sf.P()
    compiled = sf.compile(F.linear, out_specs=spec, overlap=1 + scatters, partial_dtype=parts)
    found = compiled(*(sf.shard(x, mesh, sf.P(None, axis)) for x in wholes))
    assert torch.equal(found.full(), F.linear(*wholes))
