// The sentence browser. Only one page of the list is ever in the document, and only one pack is unpacked.

const PAGE = 12;
const part = (id) => document.getElementById(id);
const study = JSON.parse(part("study").textContent);
const packs = document.querySelectorAll("script.pack");
const entries = Array.from(document.querySelectorAll("script.index")).flatMap((index, pack) =>
  JSON.parse(index.textContent).map(([line, source, translation], place) => ({ line, source, translation, pack, place })));

let matches = entries, position = 0; // the list, and the open sentence's place in it
let sentence = null, step = 0; // the open sentence, and the picked token
let unpacked = { pack: -1 };

const clamp = (value, count) => Math.max(0, Math.min(count - 1, value));
const fold = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
const signed = (value) => (value < 0 ? "−" : "+") + Math.abs(value).toFixed(2);
const chosenKind = () => part("kinds").querySelector(":checked").value;
const keeps = (kind, at) =>
  kind === "aggregate" ? study.aggregated.some((one) => keeps(one, at)) : sentence.replaced_by[kind][at] === null;
const isCounted = (at) => !sentence.forced[at] && (sentence.predicted?.[at] ?? null) === null;

// A token's mark for a space is kept where it is all there is, or all that tells it from the original.
function spelled(token) {
  const original = sentence.chosen[step];
  return bare(token) === "·" || (token !== original && bare(token) === bare(original)) ? token : bare(token);
}

function select(list, options, picked) {
  options.forEach((option) => option.setAttribute("aria-selected", option === picked));
  list.setAttribute("aria-activedescendant", picked?.id ?? "");
}

async function load(entry) {
  if (unpacked.pack !== entry.pack) {
    const details = inflate(packs[entry.pack].textContent).then((bytes) => JSON.parse(new TextDecoder().decode(bytes)));
    unpacked = { pack: entry.pack, details };
  }
  const record = (await unpacked.details)[entry.place];
  const chosen = record.tokens.map((token, at) => record.predicted?.[at] ?? token);
  const winners = study.kinds.map((kind) => record.replaced_by[kind].map((token, at) => token ?? chosen[at]));
  return { ...entry, ...record, chosen, winners, bytes: record.attention && await inflate(record.attention) };
}

async function open(wanted) {
  position = clamp(wanted, matches.length);
  showList();
  const entry = matches[position];
  part("sentence").hidden = !entry;
  if (!entry) return;
  const loaded = await load(entry);
  if (entry !== matches[position]) return; // another was asked for meanwhile
  sentence = loaded;
  showSentence();
  pick(sentence.forced.indexOf(false));
}

function showList() {
  const first = position - (position % PAGE), page = matches.slice(first, first + PAGE);
  const options = page.map((entry, offset) => {
    const option = element("div", "", { role: "option", id: `line-${entry.line}` });
    const texts = [entry.source, entry.translation].map((text) => element("span", text, { dir: direction(text) }));
    option.append(element("span", entry.line), ...texts);
    option.onclick = () => open(first + offset);
    return option;
  });
  part("list").replaceChildren(...options);
  select(part("list"), options, options[position - first]);
  const [from, to, all] = [first + 1, first + page.length, matches.length].map((count) => count.toLocaleString("en"));
  part("count").textContent = page.length ? `${from}–${to} of ${all}` : "No sentence matches";
  for (const [id, start] of [["previous", first - PAGE], ["next", first + PAGE]]) {
    const exists = start >= 0 && start < matches.length;
    part(id).setAttribute("aria-disabled", !exists); // a disabled button would lose the focus
    part(id).onclick = () => exists && open(start);
  }
}

function showSentence() {
  const { tokens, pieces, words } = sentence;
  const notes = [sentence.source_cut && "source cut short", sentence.cut && "translation cut short"];
  part("about").textContent = [`Line ${sentence.line}`, ...notes.filter(Boolean)].join("; ");
  part("source").textContent = sentence.source;
  part("source").dir = direction(sentence.source);
  part("target").dir = direction(sentence.translation);
  part("target").replaceChildren(...tokens.flatMap((token, at) => {
    const piece = pieces[at], special = !piece && words[at] !== words[at - 1] && words[at] !== words[at + 1];
    const option = element("span", special ? token : piece.trim() || "·", { role: "option", id: `token-${at}`, title: token });
    if (special) option.dir = "ltr";
    option.onclick = () => pick(at);
    return [special || /^\s/.test(piece) ? " " : "", option, special || /\S\s+$/.test(piece) ? " " : ""];
  }));
  part("no-attention").hidden = Boolean(sentence.bytes);
}

function pick(wanted) {
  step = clamp(wanted, sentence.tokens.length);
  const choice = chosenKind(), options = Array.from(part("target").children);
  options.forEach((option, at) => {
    option.className = isCounted(at) ? `${sentence.classes[at]}${keeps(choice, at) ? " kept" : ""}` : "uncounted";
  });
  select(part("target"), options, options[step]);
  for (const input of part("kinds").querySelectorAll("input")) {
    const winner = sentence.replaced_by[input.value]?.[step];
    const outcome = sentence.forced[step] ? "forced" : keeps(input.value, step) ? "preserved" : "changed";
    input.nextElementSibling.replaceChildren(...(winner ? ["gives ", element("bdi", spelled(winner))] : [outcome]));
  }
  // The aggregate has no weights of its own: show a counterfactual that preserved the token, if one did.
  const kind = choice === "aggregate" ? study.aggregated.find((one) => keeps(one, step)) ?? study.aggregated[0] : choice;
  showPanels(kind);
}

function captions(kind) {
  if (sentence.forced[step]) return ["forced, and not tested", "forced, and not tested"];
  const logprob = sentence.logprob?.[step] ?? null, change = sentence.logprob_change?.[kind][step] ?? null;
  const original = [isCounted(step) ? `${sentence.classes[step]} word` : "not the reference's token, so not counted"];
  const changed = [keeps(kind, step) ? "preserved" : "not preserved"];
  const whose = isCounted(step) ? "" : "the reference's ";
  if (logprob !== null) original.push(`${whose}probability ${Math.exp(logprob).toFixed(2)}`);
  if (change !== null) changed.push(`${whose}log-probability ${signed(change)}`);
  if (kind === "random_permute" && sentence.permutations_preserved) {
    changed.push(`${sentence.permutations_preserved[step]} of ${study.permutations} permutations preserve it`);
  }
  return [original.join("; "), changed.join("; ")];
}

function showPanels(kind) {
  const planes = [0, 1 + study.kinds.indexOf(kind)], notes = captions(kind);
  const tokens = [sentence.chosen[step], sentence.winners[planes[1] - 1][step]];
  const weights = sentence.bytes && planes.map((plane) => weightsAt(sentence, plane, step));
  [part("original"), part("counterfactual")].forEach((panel, side) => {
    panel.querySelector(".name").textContent = side ? kind : "The original attention";
    panel.querySelector(".gives").textContent = spelled(tokens[side]);
    panel.querySelector(".gives").title = tokens[side];
    panel.querySelector("small").textContent = notes[side];
    const bars = panel.querySelector(".weights"), canvas = panel.querySelector("canvas");
    bars.hidden = canvas.hidden = !weights;
    if (!weights) return;
    drawWeights(bars, sentence, weights[side], Math.max(...weights.flat()) || 1); // one scale for both sides
    drawMap(canvas, sentence, planes[side], step, pick);
  });
}

function onKeys(list, moves, go) {
  list.addEventListener("keydown", (event) => {
    const target = { Home: 0, End: Infinity, ...moves() }[event.key];
    if (target === undefined || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    go(target);
  });
}

onKeys(part("list"), () => (
  { ArrowUp: position - 1, ArrowDown: position + 1, PageUp: position - PAGE, PageDown: position + PAGE }), open);
onKeys(part("target"), () => {
  const right = part("target").dir === "rtl" ? -1 : 1;
  return { ArrowLeft: step - right, ArrowRight: step + right, ArrowUp: step - 1, ArrowDown: step + 1 };
}, pick);

part("search").addEventListener("input", () => {
  const query = fold(part("search").value.trim());
  matches = entries.filter((entry) => (entry.folded ??= fold(`${entry.source}\n${entry.translation}`)).includes(query));
  open(0);
});
part("line").addEventListener("input", () => {
  const line = part("line").valueAsNumber;
  if (Number.isNaN(line)) return;
  part("search").value = "";
  matches = entries;
  const found = entries.findIndex((entry) => entry.line >= line); // that line may have been skipped
  open(found < 0 ? Infinity : found);
});
const redraw = () => sentence && !part("sentence").hidden && pick(step);
part("kinds").addEventListener("change", redraw);
addEventListener("resize", redraw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);

document.querySelector(".browser").hidden = false;
open(0);
