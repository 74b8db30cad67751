"""What only the TPU's compiler prints, in small texts written here, so that it is covered without libtpu.

The mesh is 4 x 4. Partition n is at data = n // 4 and model = n % 4, and each host holds one value of `data`.
"""

from dataclasses import replace

import pytest

from tests.support.topologies import slice_info
from tpunb.arrays.layout import MeshInfo
from tpunb.planning.hlo.traffic import read_traffic
from tpunb.planning.records import Compiled
from tpunb.views.programs.comms import CommsView

SLICE = slice_info("v6e-16")
MESH = MeshInfo(("data", "model"), (4, 4), tuple(range(16)))
OVER_DATA = "channel_id=1, replica_groups=[4,4]<=[4,4]T(1,0), use_global_device_ids=true"
OVER_MODEL = "channel_id=2, replica_groups=[4,4]<=[16], use_global_device_ids=true"
TILED = "{1,0:T(8,128)(2,1)S(1)}"


def read(entry, *computations, tables=""):
    text = "\n".join(
        ["HloModule jit_step, num_partitions=16", tables, *computations, computation("ENTRY %main", entry)]
    )
    return read_traffic(Compiled(text, MESH), SLICE.type, SLICE.devices, lambda file: file == "train.py")


def computation(name, body):
    return f"{name} (p: f32[]) -> f32[] {{\n{body}\n}}"


def summary(traffic):
    assert not traffic.unread
    return [(op.kind, op.axes, op.nbytes, op.count) for op in traffic.ops]


@pytest.mark.parametrize(
    "groups",
    [
        "{{0,4,8,12},{1,5,9,13},{2,6,10,14},{3,7,11,15}}",
        "[4,4]<=[4,4]T(1,0)",
        "mesh['axis_0'=4,'axis_1'=4] {'axis_0'}",
    ],
)
def test_tiled_layouts_add_no_bytes_however_the_groups_are_spelled(groups):
    traffic = read(f"""
  %x = bf16[64,256]{TILED} parameter(0)
  ROOT %sum = bf16[64,256]{TILED} all-reduce(%x), channel_id=1, replica_groups={groups}, use_global_device_ids=true, to_apply=%add
""")
    assert summary(traffic) == [("all-reduce", ("data",), 64 * 256 * 2, 1)] and traffic.ops[0].crosses_hosts


def test_a_start_and_its_done_are_one_collective_of_the_results_size():
    traffic = read(f"""
  %x = f32[8,128]{TILED} parameter(0)
  %begun = (f32[8,128]{TILED}, f32[32,128]{TILED}) all-gather-start(%x), {OVER_MODEL}, dimensions={{0}}
  %whole = f32[32,128]{TILED} all-gather-done(%begun)
  %sent = (f32[8,128]{TILED}, f32[8,128]{TILED}, u32[]{{:S(2)}}, u32[]{{:S(2)}}) collective-permute-start(%x), channel_id=3, source_target_pairs={{{{0,4}},{{4,8}},{{8,12}},{{12,0}}}}
  %moved = f32[8,128]{TILED} collective-permute-done(%sent)
  ROOT %both = (f32[32,128], f32[8,128]) tuple(%whole, %moved)
""")
    assert summary(traffic) == [
        ("collective-permute", ("data",), 8 * 128 * 4, 1),  # whose hops take longer
        ("all-gather", ("model",), 32 * 128 * 4, 1),
    ]


def test_an_all_reduce_in_an_all_reduce_scatter_fusion_is_a_reduce_scatter():
    fused = f"""
  %input = f32[512,256]{TILED} parameter(0)
  %sum = f32[512,256]{TILED} all-reduce(%input), {OVER_DATA}, to_apply=%add
  ROOT %part = f32[128,256]{TILED} dynamic-slice(%sum, %row, %zero), dynamic_slice_sizes={{128,256}}
"""
    entry = f"""
  %grad = f32[512,256]{TILED} parameter(0)
  ROOT %fusion.1 = f32[128,256]{TILED} fusion(%grad), kind=kCustom, calls=%all-reduce-scatter.1
"""
    traffic = read(entry, computation("%all-reduce-scatter.1", fused))
    assert summary(traffic) == [("reduce-scatter", ("data",), 128 * 256 * 4, 1)]


def test_a_collective_that_several_fusions_carry_forward_counts_once():
    def fused(number, chain):
        gather = f'ROOT %g = f32[32,128] all-gather(%x), {OVER_MODEL}, frontend_attributes={{chain_id="{chain}"}}'
        return computation(f"%part{number}", f"  %x = f32[8,128] parameter(0)\n  {gather}")

    entry = "\n".join(f"  %f{n} = f32[32,128] fusion(%x), kind=kCustom, calls=%part{n}" for n in range(4))
    traffic = read(entry, *(fused(number, chain) for number, chain in enumerate([0, 0, 0, 1])))
    assert summary(traffic) == [("all-gather", ("model",), 32 * 128 * 4, 2)]


def test_a_collective_on_a_sparse_core():
    offloaded = f"  %x = f32[8,128] parameter(0)\n  ROOT %sum = f32[8,128] all-reduce(%x), {OVER_DATA}, to_apply=%add"
    entry = """
  %begun = ((f32[8,128]), f32[8,128], u32[]) custom-call-start(%x), async_execution_thread="sparsecore", called_computations={%offloaded}
  ROOT %sum = f32[8,128] custom-call-done(%begun)
"""
    assert summary(read(entry, computation("%offloaded", offloaded))) == [("all-reduce", ("data",), 8 * 128 * 4, 1)]


@pytest.mark.parametrize(
    ("bound", "direction", "trips"),
    [
        ("constant(11)", "LT", len(range(2, 11, 3))),
        ("get-tuple-element(%state), index=2", "LT", len(range(2, 20, 3))),  # carried round the loop unchanged
        ("get-tuple-element(%state), index=1", "LT", None),  # the body changes it
        ("constant(11)", "NE", None),
    ],
)
def test_the_length_of_a_loop_is_read_from_its_counter(bound, direction, trips):
    state = "(s32[]{:T(128)}, f32[8,128], s32[]{:T(128)})"
    counter = f"  %state = {state} parameter(0)\n  %i = s32[] get-tuple-element(%state), index=0"
    condition = f"{counter}\n  %bound = s32[] {bound}\n  ROOT %go = pred[] compare(%i, %bound), direction={direction}"
    body = f"""{counter}
  %stride = s32[] constant(3)
  %next = s32[] add(%i, %stride)
  %x = f32[8,128] get-tuple-element(%state), index=1
  %sum = f32[8,128] all-reduce(%x), {OVER_MODEL}, to_apply=%add
  %stop = s32[] get-tuple-element(%state), index=2
  ROOT %after = {state} tuple(%next, %sum, %stop)
"""
    entry = f"""
  %x = f32[8,128] parameter(0)
  %two = s32[] constant(2)
  %first = s32[] copy(%two)
  %stop = s32[] constant(20)
  %start = {state} tuple(%first, %x, %stop)
  ROOT %loop = {state} while(%start), condition=%condition, body=%body
"""
    traffic = read(entry, computation("%condition", condition), computation("%body", body))
    assert summary(traffic) == [("all-reduce", ("model",), 8 * 128 * 4, trips)]
    assert traffic.has_open_loops == (trips is None)


@pytest.mark.parametrize(
    ("left", "right", "result", "attributes", "flops"),
    [
        ("64,128", "128,512", "64,512", "dim_labels=bf_io->bf", 2 * 64 * 128 * 512),
        # Four products side by side: the window's holes keep each to its own batch.
        (
            "4,256,128",
            "4,128,32",
            "4,256,32",
            "window={size=4 stride=3 lhs_dilate=4}, dim_labels=0bf_0io->0bf",
            4 * 2 * 256 * 128 * 32,
        ),
        # One input with each of eight matrices: all of the window but one place is padding.
        (
            "256,128,1",
            "128,8,32",
            "256,8,32",
            "window={size=8 pad=7_7 rhs_reversal=1}, dim_labels=bf0_i0o->b0f",
            8 * 2 * 256 * 128 * 32,
        ),
    ],
)
def test_products_that_are_written_as_convolutions(left, right, result, attributes, flops):
    traffic = read(f"""
  %a = bf16[{left}] parameter(0)
  %b = bf16[{right}] parameter(1)
  ROOT %product = f32[{result}] convolution(%a, %b), {attributes}
""")
    assert (traffic.flops, traffic.unread) == (flops, ())


@pytest.mark.parametrize("communicates", [False, True])
def test_a_kernel_is_noted_and_listed_as_unread_if_it_communicates(communicates):
    config = f'{{"custom_call_config":{{"body":"TUxJUg==","has_communication":{str(communicates).lower()}}}}}'
    traffic = read(
        f'  ROOT %attention = f32[8,128] custom-call(%x), custom_call_target="tpu_custom_call", backend_config={config}'
    )
    assert traffic.unknown_kernels and not traffic.ops
    assert [line.partition(" ")[0] for line in traffic.unread] == ["attention"] * communicates


def test_the_source_is_the_innermost_line_of_the_users():
    tables = """
FileNames
1 "train.py"
2 "site-packages/flax/linear.py"

FunctionNames
1 "Model.layer"
2 "Linear.__call__"

FileLocations
1 {file_name_id=1 function_name_id=1 line=26 end_line=26 column=4 end_column=9}
2 {file_name_id=2 function_name_id=2 line=400 end_line=400 column=4 end_column=9}

StackFrames
1 {file_location_id=1 parent_frame_id=1}
2 {file_location_id=2 parent_frame_id=2}
"""
    metadata = 'metadata={op_name="jit(step)/transpose(jvp(layer))/dot_general" stack_frame_id=2}'
    (op,) = read(f"  ROOT %sum = f32[8] all-reduce(%x), {OVER_DATA}, to_apply=%add, {metadata}", tables=tables).ops
    assert (op.source.file, op.source.line, op.source.function) == ("train.py", 26, "layer")
    assert op.origin == "dot_general (backward)"


def test_a_send_and_a_recv_between_slices_are_one_collective_that_comes_first():
    def network(kind, meeting):
        names = f'_xla_host_transfer_handler_name="xla_megascale_runtime",_xla_host_transfer_rendezvous="{meeting}"'
        kind = kind and f',_xla_megascale_transfer_type="{kind}",_xla_megascale_target="{{1,2}}x{{0:7}}"'
        return f"is_host_transfer=true, frontend_attributes={{{names}{kind}}}"

    small, large = (f"(bf16[{rows},128]{TILED}, u32[]{{:S(2)}}, token[])" for rows in (8, 16))
    entry = f"""
  %send = {small} send(%x, %token), channel_id=3, {network("ALL_REDUCE", "psum.7_0")}
  %recv = {small} recv(%token), channel_id=4, {network("ALL_REDUCE", "psum.7_0")}
  %send-done = token[] send-done(%send), channel_id=3, {network("ALL_REDUCE", "psum.7_0")}
  %recv-done = (bf16[8,128], token[]) recv-done(%recv), channel_id=4, {network("ALL_REDUCE", "psum.7_0")}
  %send.1 = {small} send(%x, %token), channel_id=5, {network("ALL_GATHER", "gather.1_0")}
  %recv.1 = {large} recv(%token), channel_id=6, {network("", "gather.1_0")}
  %recv.2 = {large} recv(%token), channel_id=7, {network("SOMETHING_NEW", "new.1_0")}
  %printed = {small} send(%x, %token), channel_id=8, is_host_transfer=true
  ROOT %sum = f32[4096,128] all-reduce(%y), {OVER_MODEL}, to_apply=%add
"""
    devices = [replace(device, slice=device.id // 8) for device in SLICE.devices]
    traffic = read_traffic(Compiled(computation("ENTRY %main", entry), MESH), SLICE.type, devices, bool)
    assert [(op.kind, op.axes, op.nbytes, op.crosses_slices, op.seconds is None) for op in traffic.ops] == [
        ("all-gather", ("data",), 16 * 128 * 2, True, True),
        ("all-reduce", ("data",), 8 * 128 * 2, True, True),
        ("all-reduce", ("model",), 4096 * 128 * 4, False, False),
    ]
    assert [line.partition(" ")[0] for line in traffic.unread] == ["recv.2"]
    lead = repr(CommsView(SLICE, "step()", traffic)).partition("\n\n")[0]
    assert "time of the collectives is unknown" in lead and "between slices is the all-gather of bf16[16,128]" in lead
