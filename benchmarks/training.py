"""A training step of an unmodified Llama, beside DDP and FSDP2: time, peak memory and the floor.

    python benchmarks/training.py [--bfloat16] [--checkpoint] [--layers 6] [--only DDP FSDP]

A step is zero_grad, forward, backward, clip_grad_norm_ and AdamW. The peers' AdamW is fused, and
"compiled" compiles each layer, the last norm and the loss. Each contender is a job of its own, on
GPUs if there are any. They take turns on the same batches, and their losses must agree.
"""

import argparse
import statistics
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import shardfuse as sf
from benchmarks import turns
from benchmarks.memory import highest, resident_mebibytes

HEAD, WARM_STEPS, FLOOR = 64, 3, "floor"


def data_parallel(model, job, options, plan=None):
    mesh = sf.DeviceMesh(range(job.size()), ["dp"])
    return sf.parallelize(model, mesh, plan or {}, data_parallel="dp")


def tensor_parallel(model, job, options):
    mesh = sf.DeviceMesh(range(job.size()), ["tp"])
    return sf.parallelize(model, mesh, sf.plans.tensor_parallel(model, vocabulary=True))


def ddp(model, job, options):
    job.process_group()
    return torch.nn.parallel.DistributedDataParallel(model)


def fsdp2(model, job, options):
    job.process_group()
    mesh = init_device_mesh(job.device().type, (job.size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if options.bfloat16 else None, torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def compiled(parallelize, model, job, options):
    for module in (*model.model.layers, model.model.norm):
        module.compile()
    model.loss_function = torch.compile(model.loss_function)
    return parallelize(model, job, options)


PEERS = {
    "DDP": ddp,
    "DDP, compiled": partial(compiled, ddp),
    "FSDP2": fsdp2,
    "FSDP2, compiled": partial(compiled, fsdp2),
}
OURS = {
    "data parallel": data_parallel,
    "FSDP": partial(data_parallel, plan={"*": sf.P("dp", stored="dp")}),
    "tensor parallel": tensor_parallel,
}
MEMORY_PEERS = {"data parallel": "DDP", "FSDP": "FSDP2"}


def llama(options):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=options.vocabulary,
        hidden_size=options.width,
        intermediate_size=options.width * 11 // 4,
        num_hidden_layers=options.layers,
        num_attention_heads=options.width // HEAD,
        num_key_value_heads=options.width // HEAD // 2,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    if options.checkpoint:
        model.activation_checkpointing_enable()
    return model


def trainer(job, options):
    """Returns a function that takes a step on the next batch, and gives this rank's loss."""
    name, device = options.contender, job.device()
    model = (PEERS | OURS)[name](llama(options).to(device), job, options)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=name in PEERS or None)
    generator = torch.Generator().manual_seed(0)

    def step():
        # Few tokens are common, so the loss falls, and shows a wrong gradient or update.
        ids = torch.rand(options.batch, options.tokens, generator=generator) ** 8
        ids = (ids * options.vocabulary).long().to(device)
        ids = ids if name == "tensor parallel" else ids.chunk(job.size())[job.rank()]
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, options.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step


def timed(job, call):
    job.barrier()
    started, result = time.perf_counter(), call()
    if job.device().type == "cuda":
        torch.cuda.synchronize()
    return highest(job, time.perf_counter() - started), result


def serve_steps(job, options):
    """The peak is of warm steps, over what the rank had before there were parameters."""
    before, step = resident_mebibytes("VmRSS"), trainer(job, options)
    is_on_gpu = job.device().type == "cuda"

    def answer(order):
        if order == "forget":
            Path("/proc/self/clear_refs").write_text("5")
            return torch.cuda.reset_peak_memory_stats() if is_on_gpu else None
        if order == "peak" and is_on_gpu:
            return highest(job, torch.cuda.max_memory_allocated() / 2**20)
        if order == "peak":
            return highest(job, resident_mebibytes("VmHWM") - before)
        seconds, loss = timed(job, step)
        return seconds, statistics.mean(map(float, job.control.exchange(str(loss), "the losses")))

    turns.serve(options.pipes, job.rank(), answer)


def serve_floor(job, options):
    """The step's products at the rate of a large square one, torch's or ours if that is faster."""
    with torch.device("meta"):
        linears = [x for x in llama(options).modules() if isinstance(x, torch.nn.Linear)]
    attended = options.layers * options.width * options.tokens  # half of the keys, twice
    each = 3 * (sum(x.weight.numel() for x in linears) + attended)
    work = each * options.batch * options.tokens / job.size()
    side = 8192 if job.device().type == "cuda" else 1024
    dtype = torch.bfloat16 if options.bfloat16 else torch.float32
    square = torch.randn(side, side, dtype=dtype, device=job.device())
    products = [partial(x, square, square) for x in (torch.mm, sf.compile(torch.mm))]

    def answer(order):
        return min(timed(job, product)[0] for product in products * 3) * work / side**3, None

    turns.serve(options.pipes, job.rank(), answer)


def compare(options):
    with ExitStack() as stack:
        jobs = {x: turns.start(stack, options.ranks, ["--contender", x]) for x in options.only}
        steps = {name: [turn("step") for _ in range(WARM_STEPS)] for name, turn in jobs.items()}
        trainers = {name: turn for name, turn in jobs.items() if name != FLOOR}
        for turn in trainers.values():
            turn("forget")
        for _ in range(options.rounds):
            for name, turn in jobs.items():
                steps[name].append(turn("step"))
        peaks = {name: turn("peak") for name, turn in trainers.items()}
    first, *others = ([loss for _, loss in steps[name][: WARM_STEPS + 2]] for name in trainers)
    for losses in others:
        torch.testing.assert_close(losses, first, rtol=0, atol=0.02 if options.bfloat16 else 1e-3)
    times = {name: [seconds for seconds, _ in own[WARM_STEPS:]] for name, own in steps.items()}
    report({name: statistics.median(own) * 1e3 for name, own in times.items()}, peaks)


def report(times, peaks):
    fastest = min((times[name] for name in PEERS if name in times), default=None)
    print(f"{'':16}{'ms':>7}{'MiB':>7}")
    for name, milliseconds in times.items():
        line = f"{name:16}{milliseconds:7.0f}" + (f"{peaks[name]:7.0f}" if name in peaks else "")
        if name in OURS and fastest:
            line += f"   {fastest / milliseconds:.2f} times the fastest peer's speed"
        if (peer := MEMORY_PEERS.get(name)) in peaks:
            line += f", {peaks[name] / peaks[peer]:.2f} of {peer}'s memory"
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sizes = {"layers": 6, "width": 512, "vocabulary": 16000, "batch": 4, "tokens": 256}
    for name, default in {**sizes, "ranks": 2, "rounds": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--bfloat16", action="store_true", help="under autocast")
    parser.add_argument("--checkpoint", action="store_true", help="checkpoint every layer")
    everyone = [*PEERS, *OURS, FLOOR]
    parser.add_argument("--only", nargs="+", choices=everyone, default=everyone, metavar="NAME")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--pipes", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.batch % options.ranks or options.width % (2 * HEAD):
        parser.error(f"--batch must be a multiple of --ranks, and --width of {2 * HEAD}")
    if not options.contender:
        return compare(options)
    serve = serve_floor if options.contender == FLOOR else serve_steps
    serve(sf.multidevice.Communicator.instance(), options)


if __name__ == "__main__":
    main()
