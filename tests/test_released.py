"""What release 0.1.0 documented, and the files that it wrote, still work. Only add to these lists.

In a listing, `f(a b=)` takes `a` at that place and by that name, and `b` by name.
"""

import inspect
import re
from operator import attrgetter

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardfuse as sf
from shardfuse.__main__ import _parser
from shardfuse.launch.job import Job, detect_job, meeting_point
from shardfuse.multidevice.simulator import simulate
from shardfuse.options import read_options, shows_progress
from shardfuse.runtime.reference.evaluate import evaluate_reference
from tests.frontend.pytorch.one_device import whole
from tests.launchers import SAVED

MEMBERS = {
    "sf": """
        FusionDefinition Fusion FusionExecutorCache(fusion options) FusionGuard(fusion) ops
        translate_fusion(fusion) execute_with_dtensors(fd in_dtensors) PythonProfiler
        LRUCache(max_fusions) LruFusionCache trace(path) show_sharding(shape=) version()
        compute_tensor_descriptor(sizes strides) ShardfuseError CommunicatorBackend MemoryType
        Val Expr TensorView TensorDomain IterDomain DeviceMesh(devices names) Plan ShardedTensor
        KernelExecutor schedule P(stored=) Split(name parts block) shard(tensor mesh spec)
        from_local(local mesh spec shape) compile(fn out_specs= overlap= microbatches=)
        constrain(x spec mesh) parallelize(module mesh plan in_specs=) full_state_dict(module)
        meta_parameters() load_safetensors(module path) plans.gpt2(config axis vocabulary)
        plans.llama(config axis vocabulary) ir.StatementGuard(fusion)
        pytorch_utils.torch_dtype_to_nvfuser_dtype pytorch_utils.python_scalar_to_nvfuser_dtype
        pytorch_utils.retry_on_oom_or_skip_test""",
    "sf.multidevice": """
        Communicator.instance() DeviceMesh(devices names) shard_tensor(tensor tv) Sharding
        MultiDeviceExecutor(fusion params) MultiDeviceExecutor.run(self args)
        MultiDeviceExecutorParams""",
    "sf.segmenter": """
        SegmentCandidateFinder.segment(fusion inputs options can_merge=)
        SegmentedFusion.load(path fusion) SegmentCandidateFinderOptions(
        only_segment_resharding_exprs= run_combine_reductions= run_herrmann_merge= run_final_merge=
        run_translate_welford= rules_off= max_ops_per_group=)""",
    "sf.DataType": """
        Bool Int8 UInt8 Int16 Int32 Int UInt64 Index Float Double Half BFloat16 Float8_e4m3fn
        Float8_e5m2 Float8_e8m0fnu ComplexFloat ComplexDouble Float4_e2m1fn Float4_e2m1fn_x2
        Null""",
    "sf.ParallelType": "mesh_x mesh_y mesh_z mesh_w stream",
    "fd": """
        define_tensor(shape contiguity dtype is_cpu stride_order sizes= strides= static_sizes=)
        from_pytorch(tensor static_sizes) define_scalar(value dtype) define_vector(size)
        add_output(alias_input=) validate(inputs reference_outputs device) check(inputs)
        execute(inputs device= save_repro_inputs= _enable_options= _disable_options=)
        explain(inputs) segment(inputs) repro_script_for(inputs) last_repro_script()
        manual_execute""",
    "fd.fusion": "inputs() outputs() vals() add_input add_output print_math() print_kernel()",
    "fd.fec": """
        execute explain check segment fusion() is_compiled(inputs) get_cuda_kernel(inputs)
        get_scheduled_ir(inputs) get_output_shardings()""",
    "fd.ops": """
        exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sigmoid sin cos tan asin acos atan
        sinh cosh tanh asinh acosh atanh erf erfc erfinv erfcinv lgamma atan2 nextafter add mul
        addcmul neg sub div pow lerp truediv fmod mod remainder minimum maximum ceil floor round
        trunc relu sign clamp frac threshold silu abs real imag complex eq ne logical_and logical_or
        logical_not isnan isinf isfinite isreal lt le gt ge isposinf isneginf signbit bitwise_and
        bitwise_or bitwise_xor bitwise_not gcd bitwise_left_shift bitwise_right_shift
        logical_right_shift where cast(arg dtype) sum(arg dims keepdim dtype)
        prod(arg dims keepdim dtype) max(arg dims keepdim) min(arg dims keepdim)
        any(arg dims keepdim) all(arg dims keepdim) mean(arg dims keepdim) argmax(arg dim keepdim)
        argmin(arg dim keepdim) var(arg dims correction keepdim) welford(arg dims)
        var_mean(arg dims correction keepdim) softmax(arg dim) cumsum(arg dim init)
        cross_entropy(input target ignore_index reduction) cumprod(arg dim init) cummax cummin
        topk(arg k dim largest sorted) argsort(arg dim descending stable) size(arg dim) shape(arg)
        set(arg) segment_set(arg) stride_order(arg stride_order) broadcast(arg is_broadcast_dim)
        expand(arg shape) broadcast_in_dim(arg shape broadcast_dims) reshape(arg new_shape)
        squeeze(arg dims squeeze_expanded) permute(arg dims) select(arg index dim)
        slice(arg start_indices end_indices strides manual_normalization) triu(arg diagonal)
        cat(tensors dim manual_padding) pad(arg pad_widths value) full(shape fill_value dtype)
        iota(length start step dtype) index_select(arg index dim) gather(arg index dim)
        take_along_axis(arg index dim) scatter(arg index src dim) scatter_add(arg index src dim)
        embedding_fwd(input weight padding_idx max_norm norm_type scale_grad_by_freq sparse)
        segment_sum(data segment_ids num_segments) one_hot(arg num_classes) matmul(arg1 arg2)
        csr_gather(indptr indices dense) csr_row_sum(indptr values) linear(arg1 arg2 bias)
        grouped_mm(mat1 mat2 offsets) scaled_mm(mat1 mat2 scale1 scale2 alpha bias beta dtype)
        sdpfa_fwd(query key value bias mask dropout_p is_causal scale)
        sdpfa_bwd(grad_output query key value output logsumexp dropout_p is_causal philox_seed
        philox_offset scale) uniform(minval maxval shape rng_seed= rng_offset= dtype=)
        normal(mean std shape rng_seed= rng_offset= dtype=) rand_like randn_like
        cutlass_nvfp4_grouped_mm nv_block_quantize nv_grouped_block_quantize
        preprocess_grouped_matmul_input_sf""",
    "tv": """
        is_tensor() is_symbolic() dtype() definition() uses() ndim size(dim) shape() axis(index)
        domain() get_loop_domain() get_logical_domain() get_root_domain() has_root()
        set_device_mesh(mesh) split(axis factor inner_split) inner_split outer_split
        merge(axis_o axis_i) reorder(old2new) swizzle1d(x parallel_type) swizzle(x y) rfactor(axes)
        set_memory_type(memory_type) set_allocation_domain(new_allocation_domain new_contiguity)
        commit_loop_to_logical()""",
    "expr": "input(index) output(index)",
    "axis": "parallelize(parallel_type) extent() is_reduction()",
    "job": """
        rank() size() local_rank() local_size() barrier() device() process_group() adopt(group)""",
    "mesh": "size shape axis_size(axis) shard_tensor(tensor axis)",
    "sharding": "mesh axis_sharded_on(parallel_type)",
    "lru": "cache_compile(fusion) num_fusions() stats()",
    "profile": "segments kernel_time_ms host_time_ms compile_time_ms kernel_profiles",
    "kernel_profile": "scheduler name segment_id time_ms input_bytes output_bytes",
    "plan": "html(path) collectives kernels library_calls",
    "collective": "kind mesh_axes nbytes cause is_staged is_overlapped",
    "kernel": "scheduler ops bytes_moved cpu_source cuda_source",
    "library_call": "op source",
    "segmented": "fusion groups edges validate() draw(path) save(path)",
    "group": "id scheduler exprs inputs outputs as_fusion()",
    "edge": "producer consumer value",
    "sharded": "local shape dtype mesh spec full() reshard(spec mesh) to_dtensor()",
    "compiled": "explain check",
    "parallel": "explain check",
}
DUMPS = """
    python_definition fusion_ir_original fusion_ir_concretized transform_propagator fusion_ir
    fusion_ir_math pre_segmenter_logging fusion_ir_preseg segmented_fusion fusion_ir_presched
    segmenter_logging host_ir host_ir_lowering cpu_kernel cuda_kernel fusion_args launch_param
    communication"""
FLAGS = {
    "NVFUSER_DUMP": DUMPS,
    "NVFUSER_ENABLE": "cuda_graph overlap",
    "NVFUSER_DISABLE": "stitch horizontal recompute",
    "SHARDFUSE_DUMP_RANKS": "0,2-3",
    "SHARDFUSE_DUMP_DIR": "dumps",
    "SHARDFUSE_TRANSPORT": "nccl mpi gloo",
    "SHARDFUSE_LINK_GBITS": "25",
    "SHARDFUSE_TIMEOUT": "30",
    "SHARDFUSE_CACHE_DIR": "kernels",
    "CXX": "clang++",
}


@pytest.fixture(scope="module")
def owners():
    """An object of each kind that a user gets hold of."""

    def make(job):
        mesh = sf.DeviceMesh(range(2), names=["tp"])
        with sf.FusionDefinition() as fd:
            tv = fd.define_tensor([4, 4])
            fd.add_output(total := fd.ops.sum(fd.ops.matmul(tv, tv), [0]))
            tv.set_device_mesh(mesh)
            tv.outer_split(0, 2).axis(0).parallelize(sf.ParallelType.mesh_x)
        with sf.PythonProfiler() as profiler:
            fd.execute(inputs := [torch.ones(2, 4)])
        plan, segmented = fd.explain(inputs), fd.segment(inputs)
        return {
            **{"sf": sf, "job": job, "mesh": mesh, "fd": fd, "tv": tv, "plan": plan},
            "expr": total.definition(),
            "axis": tv.axis(0),
            "sharding": fd.fec.get_output_shardings()[0],
            "lru": sf.LRUCache(1),
            "profile": profiler.profile,
            "kernel_profile": profiler.profile.kernel_profiles[0],
            "collective": plan.collectives[0],
            "kernel": plan.kernels[0],
            "library_call": plan.library_calls[0],
            "segmented": segmented,
            "group": segmented.groups[0],
            "edge": segmented.edges[0],
            "sharded": sf.shard(torch.ones(2), mesh, sf.P("tp")),
            "compiled": sf.compile(torch.neg),
            "parallel": sf.parallelize(torch.nn.Linear(2, 2), mesh, {}),
        }

    return simulate(2, make)[0]


@pytest.mark.parametrize("owner", MEMBERS)
def test_members_and_their_parameters(owners, owner):
    root, *path = owner.split(".")
    for name, listed in re.findall(r"([\w.]+)(\([^)]*\))?", MEMBERS[owner]):
        member = attrgetter(".".join([*path, name]))(owners[root])
        if listed:
            parameters, words = inspect.signature(member).parameters, listed[1:-1].split()
            placed = [word for word in words if not word.endswith("=")]
            assert list(parameters)[: len(placed)] == placed, name
            assert {word.rstrip("=") for word in words} <= set(parameters), name


@pytest.mark.parametrize("flag", FLAGS)
def test_each_value_of_a_flag_is_read(flag):
    for value in FLAGS[flag].split():
        assert read_options({flag: value}) != read_options({})


def test_the_other_variables_are_read():
    assert shows_progress(False, {"SHARDFUSE_PROGRESS": "1"})
    assert not shows_progress(True, {"SHARDFUSE_PROGRESS": "0"})
    assert read_options({"SHARDFUSE_DUMP_RANKS": "all"}) == read_options({})
    ranks = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    assert (job := detect_job(ranks)) == Job("torchrun", 3, 4, 1, 2)
    for prefix in ("", "NVFUSER_"):
        meeting = {f"{prefix}MASTER_ADDR": "localhost", f"{prefix}MASTER_PORT": "1234"}
        assert meeting_point(job, meeting) == ("localhost", 1234)


@pytest.mark.parametrize(
    "line",
    [
        "run -n 4 script.py ARGS",
        "run -n 2 --launcher torchrun -m shardfuse demo",
        "explain -n 1024 --rank 3 --html plan.html script.py",
        "demo",
        "doctor",
    ],
)
def test_commands(line):
    assert _parser().parse_args(line.split()).command == line.split()[0]


def many_ops(ranks):
    """With each kind of attribute that a file holds. Two ranks shard the rows."""
    with sf.FusionDefinition() as fd:
        x, ops = fd.define_tensor([4, 6]), fd.ops
        best, places = ops.topk(x, 2, 1, largest=False)
        heads = ops.reshape(x, [1, 1, 4, 6])
        for output in (
            ops.cat([best, ops.gather(ops.cumsum(x, 1), places, 1)], 1),
            ops.pad(ops.slice(ops.permute(x, [1, 0]), [1, 0], [5, 4]), [0, 0, 1, 2], 3.0),
            ops.scatter_add(x, places, best, 1),
            ops.add(ops.welford(x, [0])[1], ops.iota(6)),
            ops.linear(ops.softmax(x, 0), x),
            ops.sdpfa_fwd(heads, heads, heads, is_causal=True, scale=0.25)[0],
        ):
            fd.add_output(whole := ops.set(output))
            if ranks > 1:
                whole.set_device_mesh(sf.DeviceMesh(range(ranks)))
        if ranks > 1:
            x.set_device_mesh(sf.DeviceMesh(range(ranks)))
            x.outer_split(0, ranks).axis(0).parallelize(sf.ParallelType.mesh_x)
    return fd


WHOLE = torch.arange(24.0).view(4, 6).sin()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_fusion_that_it_saved_opens_and_runs(ranks):
    def run(job):
        fusion, path = many_ops(ranks).fusion, SAVED / f"v1_many_ops_{ranks}.json"
        saved = sf.FusionExecutorCache(sf.segmenter.SegmentedFusion.load(path, fusion))
        found = saved.execute([WHOLE.chunk(ranks)[job.rank()]])
        torch.testing.assert_close(found, evaluate_reference(fusion, [WHOLE]))

    simulate(ranks, run)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_that_it_saved_opens():
    """Two ranks wrote it, by P(None, Split("tp", parts=3)). Its pickle names no class of ours."""
    assert b"shardfuse" not in (SAVED / "checkpoint" / ".metadata").read_bytes()
    state = {"weight": sf.shard(torch.zeros(4, 6), sf.DeviceMesh([0], ["tp"]), sf.P("tp"))}
    dcp.load(state, checkpoint_id=SAVED / "checkpoint", no_dist=True)
    torch.testing.assert_close(state["weight"].full(), WHOLE)
    sf.load_checkpoint(SAVED / "checkpoint", model := torch.nn.Linear(6, 4, bias=False))
    torch.testing.assert_close(model.weight, WHOLE)


def trained(mesh, plan):
    """Its optimizer has taken a step, in which each gradient was its parameter."""
    model = torch.nn.Linear(6, 4)
    model.load_state_dict({"weight": WHOLE, "bias": WHOLE[:, 0]})
    model = sf.parallelize(model, mesh, plan)
    optimizer = torch.optim.AdamW(model.parameters(), 0.25)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    scheduler.step()
    return model, optimizer, scheduler


@pytest.mark.parametrize("folder", ["checkpoint_of_train", "checkpoint_v1"])
def test_a_run_that_was_saved_resumes(folder):
    """Two ranks wrote each from `trained`, by P(None, Split("tp", parts=3)).

    The first is laid out as that release's examples/train.py did it, and the second is
    save_checkpoint's first format.
    """

    def load(job):
        mesh, is_v1 = sf.DeviceMesh([0, 1], ["tp"]), folder == "checkpoint_v1"
        model = sf.parallelize(torch.nn.Linear(6, 4), mesh, {"*": sf.P("tp")})
        optimizer = torch.optim.AdamW(model.parameters(), 1.0)
        extra = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 9)} if is_v1 else {}
        values = sf.load_checkpoint(SAVED / folder, model, optimizer, **extra)
        assert values == ({"rank": job.rank(), "seen": {1: (), 2: {}}} if is_v1 else {})
        assert optimizer.param_groups[0]["lr"] == (0.125 if is_v1 else 1.0)
        found = [model.state_dict(), optimizer.state_dict()["state"]]
        *expected, scheduler = trained(mesh, {})
        torch.testing.assert_close(
            whole(found), whole([expected[0].state_dict(), expected[1].state_dict()["state"]])
        )
        assert all(x.state_dict() == scheduler.state_dict() for x in extra.values())

    assert not any(b"shardfuse.frontend" in x.read_bytes() for x in (SAVED / folder).iterdir())
    simulate(2, load)
