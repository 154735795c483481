"""When `CudaGraphCache` captures, replays and invalidates, with graphs emulated on the CPU."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from centernet2.inference.backends import cuda_graphs


class EmulatedGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays operators on the captured tensors and Python constants."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        output = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, output))
        return output

    def replay(self):
        for operator, args, kwargs, output in self.calls:
            output.copy_(operator(*args, **kwargs))


class UserLinear(nn.Linear):
    pass


@pytest.fixture(autouse=True)
def emulate_graphs(monkeypatch):
    @contextmanager
    def capture(pool):
        with EmulatedGraph() as graph:
            yield graph

    monkeypatch.setattr(cuda_graphs, "_capture", capture)
    monkeypatch.setattr(cuda_graphs, "_use_side_stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    with torch.no_grad():
        yield


class Harness:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(3, 2), nn.LeakyReLU(0.5))
        self.cache = cuda_graphs.CudaGraphCache(self.model)
        self.python_call_count = 0

    def compute(self, inputs):
        self.python_call_count += 1
        return {"y": self.model(inputs["x"]) + inputs["shift"]}

    def run(self, *row_counts):
        """Check the results only at the end, when later replays could have overwritten them."""
        batches = [{"shift": torch.randint(9, (1,)), "x": torch.randn(n, 3)} for n in row_counts]
        self.cache.signature.refresh()
        results = [self.cache.run(self.compute, batch)["y"] for batch in batches]
        expected = [self.model(batch["x"]) + batch["shift"] for batch in batches]
        torch.testing.assert_close(results, expected)


def test_each_shape_is_captured_once_after_one_warm_up():
    harness = Harness()
    harness.run(50, 50, 7, 50, 7, 7)
    assert (harness.python_call_count, len(harness.cache)) == (3, 2)
    harness.run(500, 7)  # A larger input reallocates the input buffer and clears the cache.
    assert (harness.python_call_count, len(harness.cache)) == (5, 2)


def test_lru_graph_is_evicted(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MAX_GRAPHS", 2)
    harness = Harness()
    harness.run(9, 9, 8, 9, 7, 9)
    assert (harness.python_call_count, len(harness.cache)) == (4, 2)


@pytest.mark.parametrize(
    ("change", "keeps_graph"),
    [
        (lambda model: model[0].weight.data[1, 1].add_(5), True),
        (lambda model: setattr(model[0], "bias", nn.Parameter(torch.full((2,), 7.0))), False),
        (lambda model: setattr(model[1], "negative_slope", -3.0), False),
        (lambda model: model.append(nn.Tanh()), False),
        (lambda model: model.register_forward_hook(lambda *call: -call[2]), False),
    ],
)
def test_replays_follow_changes_to_the_model(change, keeps_graph):
    harness = Harness()
    harness.run(20, 20)
    change(harness.model)
    harness.run(20, 20, 20)
    assert harness.python_call_count == (2 if keeps_graph else 4)


def test_function_with_host_sync_runs_eagerly():
    harness = Harness()
    harness.model.register_forward_hook(lambda *call: call[2] * call[2].sum().item())
    harness.run(4, 4, 4, 5)
    assert (harness.python_call_count, len(harness.cache)) == (5, 0)


def test_function_with_buffer_assignment_is_not_replayed():
    harness = Harness()
    harness.model.register_buffer("last_output", None)
    harness.model.register_forward_hook(lambda model, _, y: setattr(model, "last_output", y))
    for _ in range(4):
        harness.model.last_output = None
        harness.cache.signature.refresh()
        x = torch.randn(4, 3)
        y = harness.cache.run(harness.compute, {"x": x, "shift": torch.zeros(1)})["y"]
        assert torch.equal(harness.model.last_output, y)


def test_signature_detects_user_modules_and_hooks():
    harness = Harness()
    signature = harness.cache.signature
    assert not signature.has_user_code
    handle = harness.model[0].register_forward_pre_hook(lambda *_: None)
    signature.refresh()
    assert signature.has_user_code
    handle.remove()
    signature.refresh()
    assert not signature.has_user_code
    harness.model[0] = UserLinear(3, 2)
    signature.refresh()
    assert signature.has_user_code
