"""When `auto` prefers the cuda backend to triton."""

import json

import pytest
import torch

import attnkern
from attnkern import Compose
from attnkern.backends import _cuda_wins, _dispatch, _select

WIN = {"card": "Card", "dtype": "float32", "width": 8, "batch_heads": 4, "rows": 2, "keys": 16}
TABLE = _cuda_wins.parse({"format": 1, "wins": [WIN | {"modes": ["plain", "compose", "uniform"]}]})


@pytest.fixture
def picked(monkeypatch):
    """Pretends that the CPU is a card in the table. Lists what is picked, and runs the cpu backend in its place."""
    names = []

    def select(name, call):
        names.append(_select.select(name, call))
        return "cpu"

    monkeypatch.setattr(_select, "resolve", lambda name, *args: "triton" if name == "auto" else name)
    monkeypatch.setattr(_select, "refusal", lambda *args: None)
    monkeypatch.setattr(_cuda_wins, "table", lambda: TABLE)
    monkeypatch.setattr(_cuda_wins, "card", lambda device: "Card")
    monkeypatch.setattr(_dispatch, "select", select)
    return names


def inputs(batch=2, heads=2, rows=2, keys=16, width=8, value_width=None, dtype=torch.float32):
    sizes = ((rows, width), (keys, width), (keys, value_width or width))
    return [torch.randn(batch, heads, *size, dtype=dtype) for size in sizes]


def test_calls_within_a_measured_win_go_to_cuda(picked):
    attnkern.attention(*inputs())
    attnkern.attention(*inputs(batch=1, heads=4, rows=1, keys=3), counterfactual="uniform")
    attnkern.attention(*inputs(), compose=Compose(torch.rand(2, 2, 16)))
    with torch.no_grad():
        attnkern.attention(*(x.requires_grad_() for x in inputs()))
    assert picked == ["cuda"] * 4


@pytest.mark.parametrize(
    "call",
    [
        lambda: attnkern.attention(*inputs(batch=3)),
        lambda: attnkern.attention(*inputs(rows=3)),
        lambda: attnkern.attention(*inputs(keys=17)),
        lambda: attnkern.attention(*inputs(width=4)),
        lambda: attnkern.attention(*inputs(value_width=4)),
        lambda: attnkern.attention(*inputs(dtype=torch.float16)),
        lambda: attnkern.attention(*(x.mT.contiguous().mT for x in inputs())),
        lambda: attnkern.attention(*inputs(), counterfactual="only_max"),
        lambda: attnkern.attention(*inputs(), counterfactual="uniform", compose=Compose(torch.rand(2, 2, 16))),
        lambda: attnkern.attention(*inputs(), dropout_p=0.1),
        lambda: attnkern.attention(*inputs(), bias=torch.zeros(1, 1, 1, 1, requires_grad=True)),
        lambda: attnkern.attention(*inputs(), backend="triton"),
        lambda: attnkern.attention_weights(*inputs()[:2]),
        lambda: attnkern.counterfactuals(*inputs(), kinds=[None, "uniform"]),
        lambda: torch.vmap(attnkern.attention)(*(x[None] for x in inputs())),
    ],
)
def test_any_other_call_stays_on_triton(call, picked):
    call()
    assert picked == ["triton"]


@pytest.mark.parametrize(
    ("module", "name", "answer"),
    [(_cuda_wins, "card", "Another card"), (_cuda_wins, "table", {}), (_select, "refusal", "it was not built")],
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


def test_the_table_that_ships_can_be_read():
    stored = json.loads(_cuda_wins.PATH.read_text())
    assert bool(_cuda_wins.table()) == bool(stored["wins"])
    with pytest.raises(ValueError, match="has format 2"):
        _cuda_wins.parse(stored | {"format": 2})
