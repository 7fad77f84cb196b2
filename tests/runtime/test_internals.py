"""What the package takes torch's private names to do."""

import re
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import torchpipes
from tests.support import run_code
from torchpipes.runtime import internals


def test_views_share_a_count_of_changes_in_place():
    tensor = torch.zeros(4)
    before = internals.change_count(tensor)
    tensor.relu()
    assert internals.change_count(tensor) == before
    tensor[:2].relu_()
    assert internals.change_count(tensor) > before


def test_a_view_knows_its_base():
    tensor = torch.zeros(4)
    assert internals.base_of(tensor[1:].view(3, 1)) is internals.base_of(tensor) is tensor


def test_results_that_a_gradient_needs_are_told_from_others():
    x = torch.ones(2, requires_grad=True)
    assert [internals.is_saved_for_backward(y) for y in (x.relu(), x.exp(), x + 1, x)] == [True, True, False, False]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_the_fused_kernel_takes_the_optimizers_own_steps(kind):
    values = {"lr": 0.1, "weight_decay": 0.3, "amsgrad": True, "betas": (0.8, 0.9)}
    theirs, ours = torch.nn.Parameter(torch.ones(20)), torch.ones(20)
    reference = kind([theirs], **values)
    made = internals.new_optimizer(kind, [{"params": [torch.nn.Parameter(torch.ones(1))]}], values)
    assert type(made) is kind
    assert made.state_dict() == reference.state_dict()
    moments, count = [[torch.zeros(20)] for _ in range(3)], [torch.zeros(())]
    for number in range(3):
        theirs.grad = torch.linspace(-1, 2 - number, 20)
        reference.step()
        internals.count_up(count)
        internals.fused_adam(made.param_groups[0], [ours], [theirs.grad], *moments, count)
    torch.testing.assert_close(ours, theirs.detach())


def test_a_default_fit_never_imports_the_compiler():
    code = (
        "import sys, torchpipes as tp;"
        "tp.lrn('regr.mlp', epochs=1, device='cpu').train(tp.as_task_regr({'x': [1., 2.], 'y': [1., 3.]}, 'y'));"
        "print('torch._dynamo' in sys.modules)"
    )
    assert run_code(code) == "False\n"


def test_a_noted_step_calms_schedulers():
    calm, worried = (torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]) for _ in range(2))
    internals.note_step(calm)
    torch.optim.lr_scheduler.StepLR(calm, 1).step()
    with pytest.warns(UserWarning, match="before"):
        torch.optim.lr_scheduler.StepLR(worried, 1).step()


@pytest.mark.parametrize(
    "register",
    [
        lambda layer: layer.register_forward_hook(print),
        lambda layer: layer.register_forward_pre_hook(print),
        lambda layer: layer.register_full_backward_hook(print),
        lambda layer: layer.register_full_backward_pre_hook(print),
        lambda layer: layer.weight.register_hook(print),
        lambda layer: layer.weight.register_post_accumulate_grad_hook(print),
        lambda layer: torch.nn.modules.module.register_module_forward_hook(print),
    ],
)
def test_hooks_are_seen(register):
    layer = torch.nn.Linear(1, 1)
    with register(layer):
        assert internals.is_watched(layer)
    assert not internals.is_watched(layer)


def test_hooks_and_replacements_of_the_optimizers_step_are_seen():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for register in (optimizer.register_step_post_hook, register_optimizer_step_pre_hook):
        assert not internals.is_step_customised(optimizer)
        with register(print):
            assert internals.is_step_customised(optimizer)
    optimizer.step = print
    assert internals.is_step_customised(optimizer)


def test_no_other_file_calls_a_private_function_of_torch():
    files = Path(torchpipes.__file__).parent.rglob("*.py")
    pattern = re.compile(r"\b(torch|aten)(\.\w+)*\._[a-zA-Z]")
    assert [path.name for path in files if pattern.search(path.read_text(encoding="utf-8"))] == ["internals.py"]
