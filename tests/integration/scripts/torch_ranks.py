"""Two local processes on gloo, each of which checks its results against one process's."""

import sys
from functools import partial

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import ogive as og
import ogive.torch as ogt
from ogive.torch.backend import regions
from ogive.torch.backend.compiler import compile_graph
from tests.integration.subjects import ROWS, SUBJECTS
from tests.integration.torch_subjects import gradients, loss, network, step, tensors


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check_data_parallel(wrap, network=network):
    x, rank = tensors(8)[0].detach(), dist.get_rank()
    expected, slopes = step(network(), x)
    model = wrap(network())
    y = model(x.chunk(2)[rank])
    (2 * loss(y)).backward()  # the ranks' gradients are averaged
    assert_close(y, expected.chunk(2)[rank])
    assert_close([whole(p.grad) for p in model.parameters()], list(slopes))


def shard_layers(model):
    for layer in model[:5]:
        fully_shard(layer)
    return fully_shard(model)


def shared_and_grouped():
    """Parameters that have fewer values than there are processes, or an odd number."""
    return torch.nn.Sequential(
        ogt.Activation("snake_beta", 6, shared="beta", groups=3, alpha=[0.5, 1.0, 2.0]),
        ogt.Activation("rms_norm", 6, groups=3),
    )


def plain_torch():
    torch.manual_seed(0)
    nn, width = torch.nn, tensors(8)[0].shape[-1]
    parts = nn.Linear(width, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 8)
    blocks = nn.Sequential(*parts), nn.Sequential(nn.RMSNorm(8), nn.SiLU(), nn.Linear(8, 2))
    return nn.Sequential(*blocks).to(tensors(8)[0].dtype)


def check_backend():
    def compile_blocks(model):
        for block in model:
            block.compile(backend=compile_graph)
        return shard_layers(model)

    regions.LARGE = dist._DEFAULT_FIRST_BUCKET_BYTES = 1  # so Dynamo cuts the graph into buckets
    for wrap in partial(DistributedDataParallel, bucket_cap_mb=1e-5), shard_layers:
        check_data_parallel(
            lambda model, wrap=wrap: torch.compile(wrap(model), backend=compile_graph), plain_torch
        )
    check_data_parallel(compile_blocks, plain_torch)


def check_dtensor(mesh, name, placements, rows, *, silent):
    f, inputs = SUBJECTS[name], tensors(rows)
    sharded = [
        distribute_tensor(t.detach(), mesh, [where]).requires_grad_()
        for t, where in zip(inputs, placements, strict=True)
    ]
    with CommDebugMode() as messages:
        y = f(*sharded)
    if silent:
        assert (messages.get_total_counts(), y.placements) == (0, placements[:1])
    loss(y.mul_(2).full_tensor()).backward()
    got = [torch.zeros(t.shape) if t.grad is None else whole(t.grad) for t in sharded]
    expected = 2 * f(*inputs)
    assert_close(
        (whole(y), *got), (expected, *gradients(loss(expected), inputs)), msg=lambda m: name + m
    )


def main(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    check_data_parallel(DistributedDataParallel)
    check_data_parallel(shard_layers)
    check_data_parallel(shard_layers, shared_and_grouped)
    check_backend()

    mesh = init_device_mesh("cpu", (2,))
    for name in SUBJECTS:
        across_rows = name == "log_softmax"
        check_dtensor(mesh, name, (Shard(0), Replicate()), 5, silent=not across_rows)
        local = across_rows or name not in {*ROWS, "coefficients"}
        if name != "maxout":  # a run would straddle the shards, which torch refuses to reshape
            check_dtensor(mesh, name, (Shard(1), Shard(0)), 4, silent=local)
    check_dtensor(mesh, "quadrature", (Shard(0), Replicate()), 1, silent=True)  # an empty shard

    x, p = (t.detach() for t in tensors())
    assert_close(whole(og.gelu(DTensor.from_local(x, mesh, [Partial()]))), og.gelu(2 * x))
    by_row = distribute_tensor(x, mesh, [Shard(0)])
    compiled = torch.compile(og.prelu, fullgraph=True, backend="aot_eager")
    assert_close(whole(compiled(by_row, distribute_tensor(p, mesh))), og.prelu(x, p))

    plain = p.clone().requires_grad_()
    (got,) = gradients(loss(whole(og.prelu(by_row, plain))), [plain])
    assert_close(got, gradients(loss(og.prelu(x, plain)), [plain])[0])
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (sys.argv[1],), nprocs=2, start_method="fork")
