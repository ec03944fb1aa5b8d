import math

import pytest
import torch

from shardfuse import DataType, FusionDefinition
from shardfuse.ir import ops
from shardfuse.runtime.reference.evaluate import evaluate_reference


def drawn(record, inputs=()):
    with FusionDefinition() as fd:
        for result in record(fd):
            fd.add_output(result)
    return lambda: fd.execute(inputs)


@pytest.mark.parametrize(
    ("key", "counter", "answer"),
    [
        (0, (0, 0), "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        (-1, (-1, -1), "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            0x299F31D0_A4093822,
            (0x85A308D3_243F6A88, 0x03707344_13198A2E),
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_philox_gives_its_published_answers(key, counter, answer):
    """Four indices have a block's four words. The counter's top bit marks their upper halves."""
    (block, offset), is_upper = counter, counter[0] >= 2**63
    indices = 4 * (block - is_upper * 2**63) + torch.arange(4)
    inputs = [torch.full([4], key), torch.full([4], offset), indices]
    with FusionDefinition() as fd:
        words = list(map(fd.from_pytorch, inputs))
        fd.add_output(*fd.fusion.record(ops.PHILOX, words, [DataType.Int], "test"))
    for (bits,) in (fd.execute(inputs), evaluate_reference(fd.fusion, inputs)):
        halves = (bits >> 32 * is_upper) & 0xFFFFFFFF
        assert " ".join(f"{word:08x}" for word in halves.tolist()) == answer


def test_torchs_generator_seeds_each_call():
    run = drawn(lambda fd: [fd.ops.uniform(0, 1, [64]) for _ in range(2)])
    torch.manual_seed(1)
    first, second = run(), run()
    torch.manual_seed(1)
    torch.testing.assert_close(run(), first, rtol=0, atol=0)
    assert len(torch.cat([*first, *second]).unique()) == 256


@pytest.mark.parametrize("dtype", [DataType.Float, DataType.Double], ids=str)
@pytest.mark.parametrize("name", ["uniform", "normal"])
def test_the_distribution(name, dtype):
    count, stream = 100_000, {"rng_seed": 5, "rng_offset": 0, "dtype": dtype}
    (sample,) = drawn(lambda fd: [getattr(fd.ops, name)(1, 3, [count], **stream)])()
    chances = getattr(torch.distributions, name.title())(1.0, 3.0).cdf(sample.sort().values)
    # Kolmogorov and Smirnov's test, and the correlation of neighbours, at the 0.1% level.
    assert (chances - torch.arange(count) / count).abs().max() < 1.95 / math.sqrt(count)
    assert torch.stack([sample[1:], sample[:-1]]).corrcoef()[0, 1].abs() < 3.3 / math.sqrt(count)


@pytest.mark.parametrize("spelled_out", ["neither", "forward", "backward"])
def test_attention_drops_the_same_weights_in_its_backward(spelled_out):
    """With an identity as the values, the output is the kept weights, which shows the mask."""
    query, key, gradient = (torch.randn(2, 6, 3, 6).double().transpose(1, 2) for _ in range(3))
    value = torch.eye(6).double().expand(2, 3, 6, 6)

    def record(fd):
        g, *heads = map(fd.from_pytorch, (gradient, query, key, value))
        chances = {"forward": 0.25, "backward": 0.25, spelled_out: fd.define_scalar()}
        *saved, seed, offset = fd.ops.sdpfa_fwd(*heads, dropout_p=chances["forward"])
        options = (chances["backward"], None, seed, offset, None)
        return saved[0], *fd.ops.sdpfa_bwd(g, *heads, *saved, *options)

    output, *gradients = drawn(record, [gradient, query, key, value, 0.25])()
    q, k, v = (x.clone().requires_grad_() for x in (query, key, value))
    expected = ((q @ k.mT / 6**0.5).softmax(-1) * (output != 0) / 0.75) @ v
    assert 0.1 < (output == 0).double().mean() < 0.4
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(gradients, list(torch.autograd.grad(expected, (q, k, v), gradient)))
    assert output.stride() == gradients[0].stride() == gradients[1].stride() == query.stride()
