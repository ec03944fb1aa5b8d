"""A Llama on fake CUDA tensors. torch itself chooses attention's kernels, as for an H100."""

import pytest
import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

import shardfuse as sf
from shardfuse import P
from tests.cuda_build.fake_gpu import GPU, on_a_fake_gpu

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")

LAYERS, TOKENS, HEADS, KEY_HEADS = 2, 8192, 8, 2
TENSOR_PARALLEL = {
    **dict.fromkeys(("*[qkv]_proj.weight", "*gate_proj.weight", "*up_proj.weight"), P("x")),
    **dict.fromkeys(("*o_proj.weight", "*down_proj.weight"), P(None, "x")),
}
FLASH, EFFICIENT = "_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention"


def llama(**options):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 1000}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, num_hidden_layers=LAYERS, **options))
    for module in model.modules():
        for name, weight in module._parameters.items():
            if weight is not None:
                made = torch.empty(weight.shape, dtype=torch.bfloat16, device=GPU)
                module._parameters[name] = torch.nn.Parameter(made)
        for name, buffer in module._buffers.items():
            module._buffers[name] = torch.empty(buffer.shape, device=GPU)
    return model


def tokens(count):
    return torch.empty(1, count, dtype=torch.int64, device=GPU)


@pytest.mark.parametrize(
    ("ranks", "plan", "in_specs", "is_padded", "kernel", "blocks"),
    [
        (1, {}, None, False, FLASH, 1),
        (1, {}, None, True, EFFICIENT, 1),
        (2, TENSOR_PARALLEL, None, False, FLASH, 1),
        (4, {}, P(None, "x"), False, FLASH, 4),
    ],
    ids=["plain", "padded", "tensor parallel", "ring"],
)
def test_a_training_step_with_dropout(ranks, plan, in_specs, is_padded, kernel, blocks):
    # The last rank of a causal ring sees every block.
    with on_a_fake_gpu(ranks - 1, ranks) as seen:
        mesh = sf.DeviceMesh(range(ranks), ["x"])
        model = sf.parallelize(llama(attention_dropout=0.1).train(), mesh, plan, in_specs=in_specs)
        named = {"labels": tokens(TOKENS), "use_cache": False}
        named |= {"attention_mask": tokens(TOKENS)} if is_padded else {}
        for _ in range(2):
            seen.clear()
            model(tokens(TOKENS), **named).loss.backward()
    assert all(weight.grad.is_cuda for weight in model.parameters())
    runs = LAYERS * blocks
    assert seen.counts("scaled_dot") == {kernel: runs, f"{kernel}_backward": runs}
    assert not seen.stored_squares(TOKENS // blocks) and not seen.waits
    if kernel is FLASH:
        calls = [given for op, given in seen.calls if op.overloadpacket.__name__ == FLASH]
        assert {(q.size(1) // k.size(1), chance) for q, k, _, chance, *_ in calls} == {(4, 0.1)}


def test_a_training_step_without_dropout_runs_each_forward_once():
    with on_a_fake_gpu() as seen:
        model = sf.parallelize(llama().train(), sf.DeviceMesh([0], ["x"]), {})
        model(tokens(TOKENS), labels=tokens(TOKENS)).loss.backward()
    assert list(seen.counts("scaled_dot").values()) == [LAYERS, LAYERS]
    assert not seen.stored_squares(TOKENS)


def test_decoding_takes_no_round_and_no_wait():
    with on_a_fake_gpu(1, 2) as seen, torch.no_grad():
        model = sf.parallelize(llama().eval(), sf.DeviceMesh(range(2), ["x"]), TENSOR_PARALLEL)
        cache, control = DynamicCache(), sf.multidevice.Communicator.instance().control
        for count in (100, 1, 1):
            model(tokens(count), past_key_values=cache)
        rounds = control.rounds
        seen.clear()
        for _ in range(5):
            logits = model(tokens(1), past_key_values=cache).logits
    assert (logits.shape, cache.get_seq_length(), control.rounds) == ((1, 1, 1000), 107, rounds)
    assert seen.counts("scaled_dot") == {FLASH: 5 * LAYERS} and not seen.waits


def test_constants_seeds_and_numbers_reach_the_gpu_without_a_wait():
    table = torch.ones(4)

    @sf.compile
    def noisy(x, number):
        return (
            torch.poisson(x * torch.tensor([1.0, 2, 3, 4]).to(x.device) + table.to(x.device))
            * number
        )

    with on_a_fake_gpu() as seen, pytest.warns(UserWarning, match="poisson"):
        for _ in range(2):
            seen.clear()
            noisy(torch.empty(4, device=GPU), torch.tensor(2.0))
    uploads = [given[0].shape for op, given in seen.calls if "_to_copy" in op.name()]
    assert uploads == [(4,), ()] and not seen.waits
