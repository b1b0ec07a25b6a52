"""What a probe ran and left out, in words, and its results for a terminal."""

from collections.abc import Iterable, Sequence

from attnkern._runs.runs import Json
from attnkern.report import _probe_sweep
from attnkern.report._finding import finding
from attnkern.report._kinds import classes, is_classified
from attnkern.report._probe_tables import without_repeats
from attnkern.report._tables import counted, figure, percentage, to_text, wrapped


def spans(indices: Sequence[int]) -> str:
    """`0-2,5` for 0, 1, 2 and 5."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][-1] == index - 1:
            runs[-1][1:] = [index]
        else:
            runs.append([index])
    return ",".join("-".join(map(str, run)) for run in runs)


def facts(summary: Json) -> dict[str, str]:
    """What was run."""
    settings, inputs = summary["settings"], summary["inputs"]
    used = dict.fromkeys(f"{entry['backend']} (device {entry['device']})" for entry in summary["environments"])
    prefix = f", with the prefix {settings['prefix']!r}" if settings["prefix"] else ""
    task, site = f"{settings['source_lang']} to {settings['target_lang']}{prefix}", "cross-attention"
    if "template" in settings:
        task, site = (
            f"the {'chat message' if settings['chat'] else 'prompt'} {settings['template']!r}",
            "self-attention",
        )
        if stop := settings["decoding"]["stop"]:
            task += f", answered up to {' or '.join(map(repr, stop))}"
    changed = f"{site} in layers {spans(settings['layers'])}, heads {spans(settings['heads'])}"
    if "permutations" in settings:
        changed += f"; {settings['permutations']:,} permutations"
    if settings.get("search"):
        changed += f"; a search of {counted(settings['search'], 'step')}, with the top {settings['forbid']} forbidden"
    return {
        "Model": f"{inputs['model']} in {settings['dtype']}",
        "Task": task,
        "Source": f"{inputs['source']}; {counted(summary['sentences']['probed'], 'sentence')} probed",
        **({"Target": f"forced to the reference, {inputs['reference']}"} if "reference" in settings else {}),
        "Changed": changed,
        "Keys": _keys(summary),
        "Backend": ", then ".join(used),
    }


def _keys(summary: Json) -> str:
    """Whose weights were changed. It can decide the finding."""
    settings, outside = summary["settings"], summary.get("outside_sentence")
    if settings.get("keys") == "sentence":
        text = "the sentence alone"
    else:
        text = "all, that is the whole " + ("prompt" if "template" in settings else "input")
    if outside is None:
        return text
    text += f"; {figure(100 * outside['weight'])}% of the weight lay outside the sentence"
    partial = outside["counted"] < summary["tokens"]["counted"]["all"]
    return f"{text}, in the {counted(outside['counted'], 'token')} that recorded it" if partial else text


def subject(summary: Json) -> str:
    """The model, for a caption. Whose weights were changed can decide the finding, so that is named too."""
    settings = summary["settings"]
    task = "" if "template" in settings else f", {settings['source_lang']} to {settings['target_lang']}"
    keys = ", on the sentence alone" if settings.get("keys") == "sentence" else ""
    layers = f"layer{'s' * (len(settings['layers']) > 1)} {spans(settings['layers'])}"
    return f"{summary['inputs']['model']}{task}, {layers}{keys}"


def remarks(summary: Json) -> list[str]:
    """Whatever was left out, cut short or caught in a loop."""
    settings = summary["settings"]
    longest, cap = settings["max_source_tokens"], settings["decoding"]["max_new_tokens"]
    either = f", or a reference of over {cap:,}" if "reference" in settings else ""
    fates = {
        "blank": ("blank line", "skipped"),
        "too_long": ("sentence", f"skipped for having over {longest:,} tokens{either}"),
        "source_cut": ("sentence", f"cut to {longest:,} tokens"),
        "cut": ("translation", f"cut at {cap:,} tokens, and counted that far"),
    }
    found = []
    for name, (noun, fate) in fates.items():
        if count := summary["sentences"].get(name):
            found.append(f"{counted(count, noun)} {fate}: {_lines(summary['first_lines'][name])}")
    if repeats := summary.get("repeats"):
        total = summary["tokens"]["counted"]["all"]
        share = f"{total - repeats['without']['tokens']['counted']['all']:,} of the {total:,} tokens"
        looping = counted(repeats["sentences"], "translation")
        found.append(f"{looping} caught in a loop that repeats, with {share}: {_lines(repeats['first_lines'])}")
    if summary["forced_tokens"]:
        found.append(f"{counted(summary['forced_tokens'], 'forced token')} not counted")
    if count := summary.get("mispredicted_tokens"):
        found.append(f"{counted(count, 'reference token')} not counted, because the model prefers another there")
    if not is_classified(settings):
        language = f" for {settings['target_lang']!r}" if settings["target_lang"] else ""
        found.append(
            f"Rates are not split into function and content words, as there is no list{language}. Give "
            "--function-words FILE, with one word on each line, or --target-lang en, de, fr or ar"
        )
    if settings["unused_penalties"]:
        found.append(f"Not applied from the model's generation config: {', '.join(settings['unused_penalties'])}")
    return found


def _lines(numbers: Sequence[int]) -> str:
    listed = ", ".join(map(str, numbers[:10])) + (", ..." if len(numbers) > 10 else "")
    return f"line{'s' * (len(numbers) > 1)} {listed}"


def describe(summary: Json) -> str:
    units, labels = (summary["tokens"], summary["words"]), classes(summary)
    width = max(16, *map(len, units[0]["preserved"]))

    def line(name: str, cells: Iterable[str]) -> str:
        return f"{name:<{width}}" + "".join(f"{cell:>10}" for cell in cells)

    def share(unit: Json, row: str, label: str) -> float | None:
        return percentage(unit["preserved"][row][label], unit["counted"][label]) if row in unit["preserved"] else None

    lines = [f"{name + ':':<9}{fact}" for name, fact in facts(summary).items()]
    if len(labels) > 1:
        lines += ["", f"{'':<{width}}  {' tokens ':-^28}  {' whole words ':-^28}", line("% preserved", [*labels] * 2)]
    else:
        lines += ["", line("% preserved", ("tokens", "words"))]
    for row in units[0]["preserved"]:
        lines.append(line(row, (figure(share(unit, row, label)) for unit in units for label in labels)))
    lines.append(line("out of", (f"{unit['counted'][label]:,}" for unit in units for label in labels)))
    lines += ["", wrapped([*finding(summary), *_probe_sweep.finding(summary)])]
    for table in (*without_repeats(summary).tables, *_probe_sweep.sheet(summary).tables[:1]):
        lines += ["", to_text(table, details=False)]
    if found := remarks(summary):
        lines += ["", *found]
    return "\n".join(lines)
