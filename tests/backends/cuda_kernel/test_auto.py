"""When `auto` prefers the cuda backend to triton."""

import pytest
import torch

import attnkern
from attnkern import Compose
from attnkern.backends import dispatch, tuned
from attnkern.backends import select as _select

WINS = {"float32, width 8, group 1, plain": [tuned.Size(4, 2, 16)]}
TUNED = tuned.Tuned({}, WINS)


@pytest.fixture
def picked(monkeypatch):
    """Pretends that the CPU is a card in the table. Lists what is picked, and runs the cpu backend in its place."""
    names = []

    def select(name, call):
        names.append(_select.select(name, call).replace("auto", "triton"))
        return "cpu"

    monkeypatch.setattr(_select, "resolve", lambda name, *args: "triton" if name == "auto" else name)
    monkeypatch.setattr(_select, "refusal", lambda *args: None)
    monkeypatch.setattr(tuned, "load", lambda device: TUNED)
    monkeypatch.setattr(dispatch, "select", select)
    return names


def inputs(batch=2, heads=2, rows=2, keys=16, width=8, value_width=None, dtype=torch.float32):
    sizes = ((rows, width), (keys, width), (keys, value_width or width))
    return [torch.randn(batch, heads, *size, dtype=dtype) for size in sizes]


def test_calls_within_a_measured_win_go_to_cuda(picked):
    attnkern.attention(*inputs())
    attnkern.attention(*inputs(batch=1, heads=4, rows=1, keys=3), counterfactual="uniform")
    attnkern.attention(*inputs(), compose=Compose(torch.rand(2, 2, 16)))
    attnkern.attention_weights(*inputs()[:2])
    attnkern.counterfactuals(*inputs(), kinds=[None, "only_max"])
    with torch.no_grad():
        attnkern.attention(*(x.requires_grad_() for x in inputs(keys=7)))
    assert picked == ["cuda"] * 6


@pytest.mark.parametrize(
    "call",
    [
        lambda: attnkern.attention(*inputs(batch=3)),
        lambda: attnkern.attention(*inputs(rows=3)),
        lambda: attnkern.attention(*inputs(keys=17)),
        lambda: attnkern.attention(*inputs(width=4)),
        lambda: attnkern.attention(inputs()[0], *inputs(heads=1)[1:], enable_gqa=True),
        lambda: attnkern.attention(*inputs(value_width=4)),
        lambda: attnkern.attention(*inputs(dtype=torch.float16)),
        lambda: attnkern.attention(*(x.mT.contiguous().mT for x in inputs())),
        lambda: attnkern.attention(*inputs(), dropout_p=0.1),
        lambda: attnkern.attention(*inputs(), bias=torch.zeros(1, 1, 1, 1, requires_grad=True)),
        lambda: attnkern.attention(*inputs(), backend="triton"),
        lambda: torch.vmap(attnkern.attention)(*(x[None] for x in inputs())),
    ],
)
def test_any_other_call_stays_on_triton(call, picked):
    call()
    assert picked == ["triton"]


@pytest.mark.parametrize(
    ("module", "name", "answer"),
    [(tuned, "load", tuned.Tuned({}, {})), (_select, "refusal", "it was not built")],
)
def test_so_does_a_machine_without_the_win(module, name, answer, picked, monkeypatch):
    monkeypatch.setattr(module, name, lambda *args: answer)
    attnkern.attention(*inputs())
    assert picked == ["triton"]


def test_the_table_neither_breaks_a_graph_nor_recompiles_it(picked):
    graphs = []

    def compiler(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(attnkern.attention, backend=compiler, fullgraph=True, dynamic=True)
    for keys in (5, 40):
        compiled(*inputs(keys=keys))
        assert picked.pop() == "triton"
    assert len(graphs) == 1
