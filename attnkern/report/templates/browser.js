// The probe's view of a sentence: its tokens, and for the picked one the original and a counterfactual attention.

let found = {}; // the tokens on each side that were searched for

const radios = Array.from(part("kinds").querySelectorAll("input"));
const panels = [part("original"), part("counterfactual")];
const strips = panels.map((panel) => new TokenStrip(panel.querySelector(".weights")));
const maps = panels.map((panel) => new HeatMap(panel.querySelector("[role=img]"), (row) => pick(row)));
[strips, maps].forEach((pair) => scrollTogether(pair.map((one) => one.place)));

const chosenKind = () => radios.find((radio) => radio.checked).value;
const keeps = (kind, at, record = sentence) => kind in study.unions
  ? study.unions[kind].some((one) => keeps(one, at, record)) : record.replaced_by[kind][at] === null;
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

function show(wanted) {
  sentence.chosen = sentence.tokens.map((token, at) => sentence.predicted?.[at] ?? token);
  if (wanted.address) {
    (radios.find((radio) => radio.value === wanted.kind) ?? radios.find((radio) => radio.defaultChecked)).checked = true;
  }
  found = {
    source: covered(asPieces(sentence.source_tokens ?? []), query()), // the first release stored none
    target: narrowed ? occurrences(sentence, narrowed.fields)[0].item : covered(sentence.pieces, query()),
  };
  showSentence();
  return firstPick();
}

// The word that was searched for. If only the source has it, the token that gives it most weight.
function firstPick() {
  if (found.target.length) return found.target[0];
  if (!found.source.length || !sentence.bytes) return sentence.forced.indexOf(false);
  const totals = sentence.tokens.map((_, row) =>
    weightsAt(0, row).reduce((sum, weight, at) => sum + weight * found.source.includes(at), 0));
  return largestAt(totals);
}

function showSentence() {
  const { tokens, pieces, words } = sentence;
  const notes = [sentence.source_cut && "source cut short", sentence.cut && "translation cut short"];
  part("about").textContent = [`Line ${sentence.line}`, ...notes.filter(Boolean)].join("; ");
  const isSpecial = (at) => !pieces[at] && words[at] !== words[at - 1] && words[at] !== words[at + 1];
  target.setText(tokens.map((token, at) => (isSpecial(at) ? ` ${token} ` : pieces[at])));
  if (sentence.bytes) strips.forEach((strip) => strip.setText(asPieces(sentence.source_tokens)));
  part("no-attention").hidden = Boolean(sentence.bytes);
}

function showChoice() {
  const choice = chosenKind();
  const fate = (at) => (isCounted(at) ? `${sentence.classes[at]}${keeps(choice, at) ? " kept" : ""}` : "uncounted");
  target.paint({
    picked: step, className: (at) => fate(at) + (found.target.includes(at) ? " found" : ""), title: (at) => sentence.tokens[at],
  });
  for (const input of radios) {
    const winner = sentence.replaced_by[input.value]?.[step];
    const outcome = sentence.forced[step] ? "forced" : keeps(input.value, step) ? "preserved" : "changed";
    input.nextElementSibling.replaceChildren(...(winner ? ["gives ", element("bdi", spelled(winner))] : [outcome]));
  }
  const [label, row] = [part("kinds").querySelector("label:has(:checked)"), part("kinds")].map((one) => one.getBoundingClientRect());
  part("kinds").scrollLeft += Math.min(0, label.left - row.left) + Math.max(0, label.right - row.right); // on a narrow screen
  // A union has no weights of its own: show a part that preserved the token, if one did.
  const parts = study.unions[choice] ?? [choice];
  showPanels(parts.find((one) => keeps(one, step)) ?? parts[0]);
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
  const steps = sentence.search_steps?.[step];
  if (kind === "search") changed.push(steps === null ? "; the closest attempt" : `; found after ${steps} step${steps === 1 ? "" : "s"}`);
  return [original, changed];
}

function showPanels(kind) {
  const notes = captions(kind), tokens = [sentence.chosen[step], sentence.replaced_by[kind][step] ?? sentence.chosen[step]];
  panels.forEach((panel, side) => {
    panel.querySelector(".name").textContent = side ? kind : "The original";
    panel.querySelector(".gives").textContent = spelled(tokens[side]);
    panel.querySelector(".gives").title = tokens[side];
    panel.querySelector("small").replaceChildren(...notes[side]);
    strips[side].place.hidden = maps[side].place.hidden = !sentence.bytes;
  });
  part("python").hidden = !sentence.bytes || sentence.forced[step];
  part("python").lastElementChild.textContent = `open_probe(folder).plot(${sentence.line}, ${step}, "${kind}")`;
  part("scale").hidden = !sentence.bytes;
  if (sentence.bytes) showWeights(kind, tokens);
}

// Both sides have one scale, and scroll to the source token that matters in the original.
function showWeights(kind, tokens) {
  const source = sentence.source_tokens, original = sentence.tokens.map((_, row) => weightsAt(0, row));
  const sides = [original, original.with(step, weightsAt(1 + study.kinds.indexOf(kind), step))];
  const largest = Math.max(...sides.flat().map((row) => Math.max(...row))) || 1, column = standsOut((row, at) => original[row][at]);
  sides.forEach((rows, side) => {
    const names = sentence.tokens.with(step, tokens[side]), weight = (row, at) => `${source[at]}: ${rows[row][at].toFixed(3)}`;
    strips[side].paint({ share: (at) => rows[step][at] / largest, title: (at) => weight(step, at) });
    strips[side].reveal(column);
    maps[side].draw({
      rows: names.map(bare), columns: source.map(bare), value: (row, at) => rows[row][at], largest,
      dir: direction(sentence.source), describe: (row, at) => `${names[row]} ← ${weight(row, at)}`,
    });
    maps[side].pick(step, column, { wholeRow: true });
  });
  drawScale(part("scale"), "Attention weight", largest, (value) => (value ? value.toFixed(2) : "0"));
}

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

start({ show, showToken: showChoice, narrow, state: () => ({ kind: chosenKind() }) });
