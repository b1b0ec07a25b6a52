// The probe's view of a sentence: its tokens, and for the picked one the original and a counterfactual attention.

let sentence = null, step = 0; // the open sentence, and the picked token
let found = {}; // the tokens on each side that were searched for

const radios = Array.from(part("kinds").querySelectorAll("input"));
const chosenKind = () => radios.find((radio) => radio.checked).value;
const keeps = (kind, at, record = sentence) => kind === "aggregate"
  ? study.aggregated.some((one) => keeps(one, at, record)) : record.replaced_by[kind][at] === null;
const isCounted = (at, record = sentence) => !record.forced[at] && (record.predicted?.[at] ?? null) === null;

function probability(logprob) {
  const value = Math.exp(logprob);
  return value < 0.001 ? value.toExponential(0).replace("-", "−") : value.toFixed(value < 0.01 || value > 0.99 ? 3 : 2);
}

// A token's mark for a space is kept where it is all there is, or all that tells it from the original.
function spelled(token) {
  const original = sentence.chosen[step];
  return bare(token) === "·" || (token !== original && bare(token) === bare(original)) ? token : bare(token);
}

// The stored bytes are [plane, target, source], and a weight is (byte / 255) ** 2. Plane 0 is the original.
function weightsAt(plane, row) {
  const width = sentence.source_tokens.length, first = (plane * sentence.tokens.length + row) * width;
  return Array.from(sentence.bytes.subarray(first, first + width), (byte) => (byte / 255) ** 2);
}

// Each place of an entry of the top lists in a sentence, as its tokens. The first is one that was preserved, if any was.
function occurrences(record, { with: text, unit, class: label, kind }) {
  const items = new Map();
  record.tokens.forEach((_, at) => {
    const key = unit === "words" ? record.words[at] : at;
    if (!record.forced[at]) items.set(key, [...items.get(key) ?? [], at]);
  });
  const spelling = (item) => (unit === "words" && item.map((at) => record.pieces[at]).join("").trim()) || record.tokens[item[0]];
  const shown = radios.some((radio) => radio.value === kind) ? kind : chosenKind();
  return Array.from(items.values())
    .filter((item) => spelling(item) === text && item.every((at) => isCounted(at, record)))
    .filter((item) => label === "all" || record.classes[item[0]] === label)
    .map((item) => ({ item, kept: item.every((at) => keeps(shown, at, record)) }))
    .sort((one, other) => other.kept - one.kept);
}

async function narrow(wanted) {
  if (wanted.with === undefined) return null;
  const fields = { with: wanted.with, unit: wanted.unit, class: wanted.class }, having = [], kept = [];
  for (const entry of entries) {
    const [first] = occurrences(await details(entry), wanted);
    if (first) having.push(entry), kept.push(first.kept);
  }
  const caption = [`With the ${wanted.unit === "words" ? "word" : "token"} `, element("bdi", wanted.with)];
  return { entries: having, first: kept.indexOf(true), caption, fields };
}

function show(record, wanted) {
  const chosen = record.tokens.map((token, at) => record.predicted?.[at] ?? token);
  const winners = study.kinds.map((kind) => record.replaced_by[kind].map((token, at) => token ?? chosen[at]));
  sentence = { ...record, chosen, winners };
  if (wanted.address) {
    (radios.find((radio) => radio.value === wanted.kind) ?? radios.find((radio) => radio.defaultChecked)).checked = true;
  }
  found = {
    source: covered(asPieces(sentence.source_tokens ?? []), query()), // attnkern 0.1.0 stored none
    target: narrowed ? occurrences(sentence, narrowed.fields)[0].item : covered(sentence.pieces, query()),
  };
  showSentence();
  step = clamp(Number.parseInt(wanted.token ?? firstPick()) || 0, sentence.tokens.length);
  showToken();
}

// The word that was searched for. If only the source has it, the token that gives it most weight.
function firstPick() {
  if (found.target.length) return found.target[0];
  if (!found.source.length || !sentence.bytes) return sentence.forced.indexOf(false);
  const totals = sentence.tokens.map((_, row) =>
    weightsAt(0, row).reduce((sum, weight, at) => sum + weight * found.source.includes(at), 0));
  return totals.indexOf(Math.max(...totals));
}

function pick(wanted, cause = null) {
  if (part("sentence").hidden) return;
  step = clamp(wanted, sentence.tokens.length);
  showToken();
  remember(cause);
}

function showSentence() {
  const { tokens, pieces, words } = sentence;
  const notes = [sentence.source_cut && "source cut short", sentence.cut && "translation cut short"];
  part("about").textContent = [`Line ${sentence.line}`, ...notes.filter(Boolean)].join("; ");
  part("source").replaceChildren(...marked(sentence.source, query()));
  part("source").dir = direction(sentence.source);
  part("target").dir = direction(sentence.translation);
  part("target").replaceChildren(...tokens.flatMap((token, at) => {
    const piece = pieces[at], special = !piece && words[at] !== words[at - 1] && words[at] !== words[at + 1];
    const text = special ? token : piece.trim() || "·", option = element("span", "", { role: "option", id: `token-${at}`, title: token });
    option.append(found.target.includes(at) ? element("mark", text) : text);
    if (special) option.dir = "ltr";
    option.onclick = () => pick(at);
    return [special || /^\s/.test(piece) ? " " : "", option, special || /\S\s+$/.test(piece) ? " " : ""];
  }));
  part("no-attention").hidden = Boolean(sentence.bytes);
}

function showToken() {
  const choice = chosenKind(), options = Array.from(part("target").children);
  options.forEach((option, at) => {
    option.className = isCounted(at) ? `${sentence.classes[at]}${keeps(choice, at) ? " kept" : ""}` : "uncounted";
  });
  select(part("target"), options, options[step]);
  for (const input of radios) {
    const winner = sentence.replaced_by[input.value]?.[step];
    const outcome = sentence.forced[step] ? "forced" : keeps(input.value, step) ? "preserved" : "changed";
    input.nextElementSibling.replaceChildren(...(winner ? ["gives ", element("bdi", spelled(winner))] : [outcome]));
  }
  // The aggregate has no weights of its own: show a counterfactual that preserved the token, if one did.
  const kind = choice === "aggregate" ? study.aggregated.find((one) => keeps(one, step)) ?? study.aggregated[0] : choice;
  showPanels(kind);
}

function captions(kind) {
  if (sentence.forced[step]) return [["forced, and not tested"], ["forced, and not tested"]];
  const logprob = sentence.logprob?.[step] ?? null, change = sentence.logprob_change?.[kind][step] ?? null;
  const label = sentence.classes[step], word = sentence.words[step];
  const inWord = `${[step - 1, step + 1].some((at) => sentence.words[at] === word) ? "part of a " : ""}${label} word`;
  const original = [isCounted(step) ? inWord : "not the reference's token, so not counted"];
  const changed = [keeps(kind, step) ? "preserved" : "not preserved"];
  // Both sides give the probability of the translation's own token, whichever token wins.
  const of = (text) => ["; probability of ", element("bdi", spelled(sentence.tokens[step])), ` ${text}`];
  if (logprob !== null) original.push(...of(probability(logprob)));
  if (logprob !== null && change !== null) changed.push(...of(`${probability(logprob + change)}, from ${probability(logprob)}`));
  if (kind === "random_permute" && sentence.permutations_preserved) {
    changed.push(`; ${sentence.permutations_preserved[step]} of ${study.permutations} permutations preserve it`);
  }
  return [original, changed];
}

function drawWeights(place, weights, tallest) {
  place.dir = direction(sentence.source);
  place.replaceChildren(...sentence.source_tokens.map((token, column) => {
    const bar = element("span", bare(token), { title: `${token}: ${weights[column].toFixed(3)}`, dir: direction(token) });
    bar.style.setProperty("--weight", weights[column] / tallest);
    return bar;
  }));
}

function showPanels(kind) {
  const planes = [0, 1 + study.kinds.indexOf(kind)], notes = captions(kind);
  const tokens = [sentence.chosen[step], sentence.winners[planes[1] - 1][step]];
  const weights = sentence.bytes && planes.map((plane) => weightsAt(plane, step));
  [part("original"), part("counterfactual")].forEach((panel, side) => {
    panel.querySelector(".name").textContent = side ? kind : "The original attention";
    panel.querySelector(".gives").textContent = spelled(tokens[side]);
    panel.querySelector(".gives").title = tokens[side];
    panel.querySelector("small").replaceChildren(...notes[side]);
    const bars = panel.querySelector(".weights"), map = panel.querySelector(".map");
    bars.hidden = map.hidden = !weights;
    if (!weights) return;
    drawWeights(bars, weights[side], Math.max(...weights.flat()) || 1); // one scale for both sides
    drawMap(map, {
      source: sentence.source_tokens,
      target: sentence.tokens.with(step, tokens[side]),
      rows: sentence.tokens.map((_, row) => (row === step ? weights[side] : weightsAt(0, row))),
      dir: direction(sentence.source),
      picked: step,
      onPick: (row) => pick(row),
    });
  });
  part("python").hidden = !weights || sentence.forced[step];
  part("python").lastElementChild.textContent = `open_probe(folder).plot(${sentence.line}, ${step}, "${kind}")`;
}

// Left and right step through the tokens from anywhere in the browser, except where a field needs them.
onKeys(document.querySelector(".browser"), (event) => {
  const right = part("target").dir === "rtl" ? -1 : 1;
  const along = event.target.matches("input") ? {} : { ArrowLeft: step - right, ArrowRight: step + right };
  return event.target === part("target") ? { ...along, ArrowUp: step - 1, ArrowDown: step + 1, Home: 0, End: Infinity } : along;
}, (wanted) => pick(wanted, "token"));

part("kinds").addEventListener("change", () => pick(step, "kind"));
part("sentence").addEventListener("click", (event) => {
  if (!event.detail) return; // a key made this click
  const radio = event.target.closest("label")?.control;
  if (radio) {
    event.preventDefault(); // or the radio button would take the focus, and the arrow keys with it
    radio.checked = true;
    pick(step);
  }
  if (radio || getSelection().isCollapsed) part("target").focus({ preventScroll: true });
});

start({ show, narrow, state: () => ({ token: step, kind: chosenKind() }) });
