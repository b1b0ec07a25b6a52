"""A study's TOML file, checked whole before any work starts."""

import dataclasses
import itertools
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnkern._core.errors import InputError, check_choices, check_counts
from attnkern._fitting import Recipe, check_seed
from attnkern._runs.methods import BASELINE, CONTROLS, METHODS, REDUCTIONS
from attnkern._runs.runs import Json
from attnkern.corpus.address import anchor
from attnkern.corpus.pairs import Filters
from attnkern.student._options import Guidance, MarianShape, choose_size

SPLITS = ("train", "valid", "test")
BUNDLED = Path(__file__).with_name("studies")

_NUMBER = (int, float)
_KEYS: dict[str, dict[str, Any]] = {
    "the study": {
        "title": str, "size": str, "beams": int, "shape": dict, "training": dict, "attribution": dict, "filters": dict,
        "task": list, "grid": list,
    },
    "[training]": {"epochs": int, "batch_size": int, "learning_rate": _NUMBER, "patience": int},
    "[attribution]": {
        "reduce": str, "steps": int, "samples": int, "seed": int, "exact_softmax": bool, "batch_size": int,
        "shard_size": int, "truncate": bool,
    },
    "[filters]": {"min_tokens": int, "max_tokens": int, "max_ratio": _NUMBER, "max_distance": _NUMBER},
    "[[task]]": {
        "name": str, "teacher": str, "source_lang": str, "target_lang": str, "prefix": str,
        **dict.fromkeys(SPLITS, dict),
    },
    "a split": {"source": str, "target": str, "skip": int, "take": int},
    "[[grid]]": {"seed": (int, list), **{field.name: (str, list) for field in dataclasses.fields(Guidance)}},
}  # fmt: skip


@dataclass(frozen=True)
class Text:
    source: str
    target: str | None = None
    skip: int = 0  # lines at the start
    take: int | None = None  # lines after those


@dataclass(frozen=True)
class Task:
    name: str
    teacher: str
    source_lang: str
    target_lang: str
    prefix: str | None
    texts: dict[str, Text]


@dataclass(frozen=True)
class GridCell:
    guidance: Guidance
    seed: int
    labels: Json  # as the report shows them, with None for what does not apply

    @property
    def name(self) -> str:
        """`attention.multiply.encoder.seed-0`, with any other option that is not the default before the seed."""
        usual = dataclasses.asdict(Guidance(BASELINE, heads="all", layers="all"))
        parts = [
            value if key in ("method", "op", "site") else f"{key}-{value}"
            for key, value in self.labels.items()
            if value is not None and (key in ("method", "op", "site") or value != usual[key])
        ]
        return ".".join([*parts, f"seed-{self.seed}"])


@dataclass(frozen=True)
class Study:
    title: str
    size: str
    shape: MarianShape
    recipe: Recipe
    beams: int
    attribution: Json
    filters: Filters
    tasks: list[Task]
    cells: list[GridCell]

    @property
    def settings(self) -> Json:
        """What all its students share, whatever their task."""
        return {
            **{name: dataclasses.asdict(getattr(self, name)) for name in ("filters", "shape", "recipe")},
            "attribution": {name: value for name, value in self.attribution.items() if name != "batch_size"},
        }


def read_study(path: Path) -> Study:
    """`path` may also be the name of a bundled study."""
    bundled = {file.stem: file for file in sorted(BUNDLED.glob("*.toml"))}
    path = path if path.is_file() else bundled.get(str(path), path)
    try:
        return _study(tomllib.loads(path.read_text(encoding="utf-8-sig")), path)
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}. Give a TOML file, or {' or '.join(bundled)}."
        ) from None
    except (InputError, tomllib.TOMLDecodeError, UnicodeError) as error:
        raise InputError(f"in {path}: {error}") from None


def _study(table: Json, path: Path) -> Study:
    _check(table, "the study", needs=("task", "grid"))
    size, beams = table.get("size", "tiny"), table.get("beams", 1)
    shape, recipe = choose_size(size, table.get("shape"), **_check(table.get("training", {}), "[training]"))
    attribution = {"exact_softmax": True, **_check(table.get("attribution", {}), "[attribution]")}
    check_choices(reduce=(attribution.get("reduce", "mean"), REDUCTIONS))
    check_counts(
        beams=beams, **{name: attribution.get(name) for name in ("steps", "samples", "batch_size", "shard_size")}
    )
    filters = Filters(**_check(table.get("filters", {}), "[filters]"))
    tasks = [_task(task, path.parent) for task in table["task"]]
    if len({task.name.lower() for task in tasks}) < len(tasks):
        raise InputError("two tasks have the same name. Give each its own.")
    cells = [cell for grid in table["grid"] for cell in _cells(grid, shape)]
    # Each seed gets a baseline, and the first comes before the students that are compared with it.
    baselines = [_cell({"method": BASELINE, "seed": cell.seed}, shape) for cell in cells]
    named = {cell.name: cell for pair in zip(baselines, cells, strict=True) for cell in pair}
    return Study(
        table.get("title", path.stem), size, shape, recipe, beams, attribution, filters, tasks, [*named.values()]
    )


def _task(table: Json, folder: Path) -> Task:
    _check(table, "[[task]]", needs=("teacher", "source_lang", "target_lang", *SPLITS))
    name = table.get("name", f"{table['source_lang']}-{table['target_lang']}")
    if not re.fullmatch(r"\w[\w-]{0,63}", name) or name.lower() == "tables":
        raise InputError(f"{name!r} cannot name a task's folder. Give a name of letters, digits and dashes.")
    texts = {}
    for split in SPLITS:
        given = _check(table[split], "a split", needs=("source",))
        if given.get("skip", 0) < 0:
            raise InputError(f"skip must be at least 0, not {given['skip']}.")
        check_counts(take=given.get("take"), skip=given.get("skip") or None)
        given |= {side: anchor(given[side], folder) for side in ("source", "target") if side in given}
        texts[split] = Text(**given)
    local = folder / table["teacher"]
    teacher = str(local) if local.is_dir() else table["teacher"]
    return Task(name, teacher, table["source_lang"], table["target_lang"], table.get("prefix"), texts)


def _cells(grid: Json, shape: MarianShape) -> Iterator[GridCell]:
    axes = {key: x if isinstance(x, list) else [x] for key, x in _check(grid, "[[grid]]", needs=("method",)).items()}
    for key, values in axes.items():
        if not values or (key != "seed" and not all(isinstance(value, str) for value in values)):
            raise InputError(f'{key} in [[grid]] must list at least one choice, and indices as text such as "0,2".')
    return (_cell(dict(zip(axes, values, strict=True)), shape) for values in itertools.product(*axes.values()))


def _cell(options: Json, shape: MarianShape) -> GridCell:
    check_seed(seed := options.pop("seed", 0))
    check_choices(method=(options["method"], (*METHODS, BASELINE, *CONTROLS)))
    guidance = Guidance(**options)
    labels = dataclasses.asdict(guidance)
    if (injection := guidance.injection(shape)) is None:
        return GridCell(guidance, seed, {**dict.fromkeys(labels), "method": BASELINE})
    labels["heads"] = _label(injection["heads"] or range(shape.heads), shape.heads)
    labels["layers"] = _label(injection["layers"], shape.layers)
    return GridCell(guidance, seed, labels if guidance.site == "encoder" else {**labels, "rows": None})


def _label(indices: Sequence[int], count: int) -> str:
    """One name for each choice, however it was written."""
    if len(indices) == count:
        return "all"
    return "even" if list(indices) == list(range(0, count, 2)) else ",".join(map(str, indices))


def _check(table: Any, where: str, needs: Sequence[str] = ()) -> Json:
    known: Mapping[str, Any] = _KEYS[where]
    if not isinstance(table, dict):
        raise InputError(f"{where} must be a table, not {table!r}.")
    for key, value in table.items():
        if key not in known:
            raise InputError(f"{where} has no key {key!r}. Its keys are {', '.join(known)}.")
        kinds = known[key] if isinstance(known[key], tuple) else (known[key],)
        if type(value) not in kinds:
            raise InputError(f"{key} in {where} must be {' or '.join(kind.__name__ for kind in kinds)}, not {value!r}.")
    if missing := [key for key in needs if not table.get(key)]:
        raise InputError(f"{where} needs {' and '.join(missing)}.")
    return table
