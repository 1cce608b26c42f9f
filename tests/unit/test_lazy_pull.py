"""A forward pass waits for each parameter as late as it can, and no later."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from ps.step.lazy_pull import LazyPull


class Unseen(torch.autograd.Function):
    """Stands for a C++ extension."""

    @staticmethod
    def forward(context, x, weight):
        with torch._C.DisableTorchFunction():
            return x * weight


def run(forward, parameters, model=None):
    """Weights arrive in order, and each pass's are its number. Returns the last pass's events."""
    shards = {parameter: [i] for i, parameter in enumerate(parameters)}
    arrivals = LazyPull(model or nn.Identity(), shards, enabled=True)

    def incoming(value):
        for shard, parameter in enumerate(parameters):
            parameter.detach().fill_(value)
            events.append(shard)
            yield shard

    for value in (0, 1, 2, 3):
        events = []
        arrivals.expect(incoming(value))
        output = arrivals.run(lambda events=events: forward(events))
    return output.item(), events


def test_each_operation_waits_only_for_its_own():
    a, b, c = (nn.Parameter(torch.zeros(1)) for _ in range(3))

    def forward(events):
        x = a * 1
        events.append("a used")
        x = torch.cat([x, b]).prod()
        events.append("b used")
        return torch.mul(x, other=c)

    assert run(forward, [a, b, c]) == (27, [0, "a used", 1, "b used", 2])


def test_a_parameter_whose_use_cannot_be_seen_is_waited_for_first():
    a, b = (nn.Parameter(torch.zeros(1)) for _ in range(2))
    assert run(lambda _: Unseen.apply(torch.ones(1), b) * a, [a, b])[0] == 9


def test_a_view_that_the_model_has_kept():
    a = nn.Parameter(torch.zeros(1))
    view = a.detach().view(1, 1)
    assert run(lambda _: view.clone() * a, [a])[0] == 9


def test_a_scripted_function_before_a_visible_use():
    a = nn.Parameter(torch.zeros(1))
    unit = torch.jit.CompilationUnit("def copy(x):\n    return x.detach().clone()\n")
    with ThreadPoolExecutor(1) as pool:  # torch notes by thread that a script has run
        assert pool.submit(run, lambda _: unit.copy(a) * a, [a]).result()[0] == 9


def test_attention_in_eval_mode_is_never_watched():
    a = nn.Parameter(torch.zeros(1))

    def forward(_):
        return a * torch.overrides.has_torch_function([a])

    assert run(forward, [a], nn.MultiheadAttention(2, 1))[0] == 3
    assert run(forward, [a], nn.MultiheadAttention(2, 1).eval())[0] == 0
