"""Each use of torch's internals does what we rely on it for, and no other module has one."""

import ast
import inspect
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from optfactory import _torch_private as private
from optfactory._checkpoint import dcp
from tests.ranks import run_on_ranks


def new_sgd(model=None):
    return torch.optim.SGD((model or nn.Linear(2, 2)).parameters(), momentum=0.5)


def test_no_other_module_imports_a_private_part_of_torch():
    found = [
        f"{path.name}: {text}"
        for path in Path(private.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute | ast.ImportFrom) and path.name != "_torch_private.py"
        for text in [ast.unparse(node).removeprefix("from ")]
        if text.startswith(("torch.", "nn.", "dist.")) and "._" in text.replace(".__", "")
    ]
    assert found == []


def test_the_base_classes_cover_their_families():
    assert all(
        issubclass(cls, private.NormWithStatistics)
        for cls in (nn.BatchNorm2d, nn.InstanceNorm1d, nn.SyncBatchNorm)
    )
    assert all(issubclass(cls, private.Convolution) for cls in (nn.Conv1d, nn.ConvTranspose3d, nn.LazyConv2d))


def test_members_keep_repeats_and_gaps():
    layer = nn.Linear(1, 1, bias=False)
    assert private.members(layer) == ({"weight": layer.weight, "bias": None}, {})
    assert private.members(nn.Sequential(layer, layer)) == ({}, {"0": layer, "1": layer})


def test_lazy_values():
    tensors = torch.ones(2), torch._efficientzerotensor(2), torch.ones(2)._neg_view()
    assert list(map(private.has_lazy_values, tensors)) == [False, True, True]


def test_the_layout_check():
    check, like = private.layout_check([torch.ones(2, 2)]), torch.zeros(2, 2)
    assert [check(tensor) for tensor in (like, like.t(), like.double(), like[:1])] == [
        True,
        False,
        False,
        False,
    ]


def test_what_is_kept_from_the_compiler():
    def inner(x):
        return x + torch.compiler.is_compiling()

    def outer(x):
        return inner(x), torch.compiler.is_compiling()

    def run(function):
        torch.compiler.reset()
        value, flag = torch.compile(lambda x: function(x), backend="eager")(torch.zeros(()))
        return value.item(), flag

    assert run(outer) == (1, True)
    assert run(private.never_compiled(outer)) == (0, False)
    assert run(private.not_compiled_itself(lambda x: (inner(x), None))) == (1, None)


def test_step_hooks_can_be_taken_off_and_put_on():
    optimizer, calls = new_sgd(), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("hook"))
    private.step_without_hooks(torch.optim.SGD)(optimizer)
    private.with_step_hooks(lambda _: calls.append("step"))(optimizer)
    assert calls == ["hook", "step"]


def test_the_hook_tables_are_all_that_torch_makes():
    empty = object.__new__(torch.optim.SGD)
    private.add_hook_tables(empty)
    assert vars(empty).keys() == {key for key in vars(new_sgd()) if key.endswith("_hooks")}


def test_hooks_that_are_set_aside_do_not_fire_and_come_back():
    optimizer, calls = new_sgd(), []
    optimizer.register_state_dict_pre_hook(calls.append)
    with private.hooks_set_aside(optimizer, "state_dict") as hooks:
        optimizer.state_dict()
    assert (hooks, calls) == (([calls.append], []), [])
    optimizer.state_dict()
    assert calls == [optimizer]


def test_step_hooks_can_be_set_aside():
    optimizer, calls = new_sgd(), []
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    with private.hooks_set_aside(optimizer, "step"):
        optimizer.step()
    optimizer.step()
    assert calls == ["after"]


def test_norms_and_products_of_many_tensors_at_once():
    tensors = [torch.full((4,), 300.0, dtype=torch.float16), torch.zeros(0, dtype=torch.float16)]
    norms = torch.stack(private.each_norm(tensors, torch.float32))
    torch.testing.assert_close(norms, torch.tensor([600.0, 0.0]))
    private.multiply_each(tensors, torch.tensor(0.5))
    assert tensors[0].tolist() == [150] * 4


def test_copies_and_differences_of_many_tensors_at_once():
    targets, sources = [torch.zeros(2), torch.zeros(3)], [torch.ones(2), torch.ones(3)]
    private.copy_each(targets, sources)
    private.subtract_each(targets, [3 * source for source in sources])
    assert torch.cat(targets).tolist() == [-2] * 5


def test_the_watch_sees_the_peak_of_new_memory_and_not_views_or_old_tensors():
    old = torch.ones(1000)
    with private.AllocationWatch() as watch:
        old.add_(1).view(10, 100).add(1).add(1).add(1)
    assert watch.peak == 8000


def test_a_callback_follows_the_backward_pass_that_asked_for_it():
    weights, events = [torch.ones((), requires_grad=True) for _ in range(2)], []
    for weight in weights:
        weight.register_post_accumulate_grad_hook(lambda _: events.append(private.backward_id()))
    weights[1].register_hook(lambda _: private.call_after_backward(lambda: events.append("end")))
    for _ in range(2):
        (weights[0] * weights[1]).backward()
    first, second = events[0], events[3]
    assert events == [first, first, "end", second, second, "end"]
    assert first != second


def test_a_scaler_shows_whether_it_has_been_used():
    scaler = torch.amp.GradScaler("cpu")
    assert not private.has_scaled_a_loss(scaler)
    scaler.scale(torch.ones(()))
    assert private.has_scaled_a_loss(scaler)


def test_a_scheduler_looks_for_its_mark_between_reading_and_setting_the_rates():
    source = inspect.getsource(torch.optim.lr_scheduler.LRScheduler.__init__)
    assert (
        source.index("self.base_lrs")
        < source.index(f'hasattr(opt.step, "{private.SCHEDULER_MARK}")')
        < source.index("_initial_step()")
    )


def test_dcp_is_recognised():
    model, seen = nn.Linear(2, 2), []
    optimizer = new_sgd(model)
    optimizer.register_state_dict_pre_hook(lambda _: seen.append((dcp.is_calling(), dcp._is_loading())))
    optimizer.register_load_state_dict_post_hook(lambda _: seen.append((dcp.is_calling(), dcp._is_loading())))
    optimizer.state_dict()
    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer))
    assert seen == [(False, False), (True, False), (True, True)]


def parallel_facts():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    model = nn.Linear(2, 2)
    model.bias.requires_grad_(False)
    ddp = nn.parallel.DistributedDataParallel(model)
    facts = [len(private.ddp_parameters(ddp)), private.ddp_averaged(ddp) == {model.weight}]
    facts.append(private.ddp_may_be_left_early(ddp))
    Join([joined := nn.parallel.DistributedDataParallel(nn.Linear(2, 2))])
    facts.append(private.ddp_may_be_left_early(joined))
    private.ddp_detach(ddp)
    ddp(torch.full((2,), float(dist.get_rank()))).sum().backward()
    facts.append(model.weight.grad[0, 0].item() == dist.get_rank())

    first = FullyShardedDataParallel(nn.Linear(2, 3), use_orig_params=True, device_id=torch.device("cpu"))
    flat = FullyShardedDataParallel(nn.Linear(2, 3), device_id=torch.device("cpu"))
    facts += [
        sorted(private.fsdp1_shapes(first).values()),
        [*map(private.is_fsdp1_shard, first.parameters())],
        [*map(private.is_fsdp1_flat_parameter, (*first.parameters(), *flat.parameters()))],
    ]

    second = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=False)
    second(torch.ones(2))
    private.refresh_fsdp2(second)
    return [*facts, type(second.weight).__name__, private.collective_device(None)]


def test_ddp_and_fsdp():
    assert (
        run_on_ranks(parallel_facts)
        == [
            [2, True, False, True, True, [(3,), (3, 2)], [True, True], [False, False, True], "DTensor", "cpu"]
        ]
        * 2
    )


def gathered_and_sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=False)
    shard, before = model.weight, private.fsdp2_shards(model)
    model(torch.ones(2))
    return before, model.weight is shard, private.fsdp2_shards(model)[model.weight] is shard


def test_a_gathered_parameter_leads_back_to_its_shard():
    assert run_on_ranks(gathered_and_sharded) == [({}, False, True)] * 2


def test_sparse_entries_need_no_coalescing():
    table = nn.Embedding(5, 1, sparse=True)
    table(torch.tensor([3, 1, 3])).sum().backward()
    indices, values = private.sparse_entries(table.weight.grad)
    assert (indices.tolist(), values.tolist()) == ([[3, 1, 3]], [[1], [1], [1]])


def sum_after_skipped_collectives():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    sharded = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Shard(0)])
    if dist.get_rank() == 0:  # The other rank would take any of these for its own sum below.
        with private.collectives_skipped():
            dist.all_reduce(torch.ones(3), group=dist.new_group([0, 1]))
            dist.all_gather([torch.ones(3), torch.ones(3)], torch.ones(3))
            dist.barrier()
            assert sharded.full_tensor().shape == (4,)
    dist.all_reduce(total := torch.tensor(1.0 + dist.get_rank()))
    return total.item()


def test_skipped_collectives_reach_no_other_rank():
    assert run_on_ranks(sum_after_skipped_collectives) == [3, 3]


def test_both_kinds_of_gradient_hook_are_seen():
    params = [torch.ones(1, requires_grad=True) for _ in range(3)]
    params[1].register_hook(print)
    params[2].register_post_accumulate_grad_hook(print)
    assert list(map(private.has_gradient_hooks, params)) == [False, True, True]
