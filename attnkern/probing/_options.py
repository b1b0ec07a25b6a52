"""What a user asks of the probe, checked as far as it can be without the model."""

from collections.abc import Sequence
from dataclasses import dataclass

from attnkern._core.call import BACKENDS
from attnkern._core.errors import InputError, check_choices, check_counts
from attnkern._core.interventions import COUNTERFACTUALS, check_name
from attnkern._core.selection import Selection, select_indices
from attnkern.corpus.text import is_text
from attnkern.probing._engine import PAPER_KINDS, Experiment, SweepCell
from attnkern.probing._search import Search


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `probe` that have these names."""

    prefix: str | None
    source_lang: str
    target_lang: str | None
    template: str | None = None
    chat: bool = False
    stop: tuple[str, ...] = ()
    keys: str | None = None
    layers: Selection
    heads: Selection
    kinds: tuple[str, ...]
    seed: int
    permutations: int
    sweep: str | None
    search: int | None = None
    forbid: int | None = None
    max_new_tokens: int | None
    max_source_tokens: int | None
    truncate: bool
    backend: str

    def __post_init__(self) -> None:
        check_name("backend", self.backend, BACKENDS)
        check_counts(max_new_tokens=self.max_new_tokens, max_source_tokens=self.max_source_tokens)
        check_counts(permutations=self.permutations, search=self.search, forbid=self.forbid)
        if self.forbid is not None and self.search is None:
            raise InputError("`forbid` says which keys a search may not use. Give `search` too, such as 20 steps.")
        if not isinstance(self.seed, int):
            raise TypeError(f"seed must be an int, not {type(self.seed).__name__}")
        if self.keys is not None:
            check_choices(keys=(self.keys, ("sentence", "all")))
        if not all(isinstance(text, str) and text and is_text(text) for text in self.stop):
            raise InputError(f"each `stop` must be some text, not {list(self.stop)!r}.")
        if self.sweep is not None:
            check_choices(sweep=(self.sweep, ("layers", "heads")))
        if self.permutations > 1 and "random_permute" not in self.kinds:
            raise InputError("`permutations` needs random_permute among the `kinds`.")

    def for_translation(self) -> tuple[str, str]:
        """Check that they suit a model with an encoder, and return its two languages."""
        given = {"template": self.template is not None, "chat": self.chat, "stop": self.stop}
        if names := [name for name, is_given in given.items() if is_given]:
            raise InputError(f"`{names[0]}` is for decoder-only models. This one has an encoder, and takes `prefix`.")
        if self.target_lang is None:
            raise InputError("give `target_lang`, the language that the model translates into, such as de.")
        return self.source_lang, self.target_lang

    def experiment(self, layer_count: int, head_count: int) -> Experiment:
        layers = select_indices("layers", self.layers, layer_count)
        heads = select_indices("heads", self.heads, head_count)
        if self.sweep and layer_count == head_count == 1:
            raise InputError("this model has one attention layer with one head, so there is nothing to `sweep`.")
        swept: Sequence[int | None] = {None: [], "layers": [None], "heads": heads}[self.sweep]
        cells = tuple(SweepCell(layer, head) for layer in layers for head in swept)
        search = None if self.search is None else Search(self.search, self.forbid or 1)
        return Experiment(layers, heads, self.kinds, self.seed, self.permutations, cells, search)


def select_kinds(selection: str | Sequence[str] | None) -> tuple[str, ...]:
    if selection is None or selection == "all":
        return PAPER_KINDS
    names = [name.strip() for name in selection.split(",")] if isinstance(selection, str) else list(selection)
    if not names or any(name not in COUNTERFACTUALS for name in names):
        raise InputError(f"`kinds` must name some of {', '.join(COUNTERFACTUALS)}, not {selection!r}.")
    return tuple(kind for kind in COUNTERFACTUALS if kind in names)
