// What is in view, which the page's address holds. Every control calls `go`, and `draw` then draws all that changed.

const SITES = { encoder: "the encoder's own", decoder: "the decoder's own", cross: "from the output to the source" };
const WEIGHTS = { raw: "raw", norm: "norm-weighted", weighted: "weighted" };
const RUNS = { plain: "without the edit", edited: "with the edit" };
const LOOKS = { from: "Where the token looks", to: "Who looks at the token" };
const LEVELS = { sentences: "Sentence by sentence", tokens: "Token by token" };
const ABOUT_WEIGHTS = {
  norm: "Norm-weighted attention multiplies each weight by the length of what its key adds to the head's output. Each row is then scaled to 100%.",
  weighted: "Each weight is multiplied by a weight that was given for its key. Each row is then scaled to 100%.",
};
const hasAddress = location.protocol !== "about:"; // a notebook's frame has none

let fields = {}; // as the address has them. Any may be missing, or make no sense.
let view = null; // what they come to
let latest = 0, lastCause = null;

function resolve() {
  const among = (options, wanted) => (options.includes(wanted) ? wanted : options[0]);
  const site = data.sites.find(({ name }) => name === fields.site) ?? data.sites[0];
  const versions = site.versionNames.map((name) => name.split("-"));
  const runs = [...new Set(versions.map(([run]) => run))], run = among(runs, fields.run);
  const kinds = versions.filter(([one]) => one === run).map(([, weights]) => weights), weights = among(kinds, fields.weights);
  const version = `${run}-${weights}`, figures = site.versions[version];
  const options = { site: data.sites.map(({ name }) => name), run: runs, weights: kinds, order: ordersOf(figures), look: ["from", "to"], level: levelsOf(site) };
  const [order, look, level] = ["order", "look", "level"].map((name) => among(options[name], fields[name]));

  const named = site.heads.findIndex((pair) => pair.join(".") === fields.head), index = named < 0 ? site.held[0] ?? 0 : named;
  const pair = (text) => (/^\d+-\d+$/.test(text ?? "") ? text.split("-").map(Number) : null);
  const { queries, keys } = site, own = look === "from" ? queries : keys;
  const token = clamp(/^\d+$/.test(fields.token ?? "") ? fields.token - own.start : Math.floor(Math.min(own.length, 120) * 0.75), own.length);
  const sentence = keys.members[keys.groups[own.text === keys.text ? token : Math.min(1, keys.length - 1)]];
  const span = pair(fields.span)?.map((at) => clamp(at - keys.start, keys.length)).sort((a, b) => a - b) ?? [sentence[0], sentence.at(-1)];
  const [down, across] = [queries, keys].map((side) => (level === "tokens" ? side.length : side.count));
  const cell = pair(fields.cell)?.map((at, axis) => clamp(at, axis ? across : down)) ?? null;
  const whole = fields.whole === undefined ? Math.max(down, across) > 100 : fields.whole === "1";
  return { site, run, weights, version, figures, order, look, level, index, token, span, cell, whole, options };
}

// `show` is a part to scroll to: "reader" or "cell" only if it is out of view, and "link" always.
async function draw(show = null) {
  const request = ++latest, next = resolve();
  const [drawHeads, head] = await Promise.all([prepareHeads(next), loadHead(next.site, next.version, next.index)]);
  if (request !== latest) return;
  const moved = !view || ["site", "look", "token"].some((name) => view[name] !== next[name]);
  view = next;
  part("viewer").hidden = false;
  drawMenus();
  drawHeads();
  drawReader(view, head);
  drawMap(view, head);
  const text = sidesOf(view)[0].text;
  if (moved || show === "link") strips[text].reveal(view.token);
  if (show === "link") part("viewer").scrollIntoView();
  if (show === "cell") part("cell").scrollIntoView({ block: "nearest" });
  else if (show && part(text).getBoundingClientRect().bottom > innerHeight) part("reader").scrollIntoView();
  if (show === "link" && view.cell) part("map-section").scrollIntoView({ block: "nearest" });
}

function drawMenus() {
  const orders = Object.fromEntries(Object.entries(ORDERS).map(([order, { name }]) => [order, name]));
  const names = { site: SITES, run: RUNS, weights: WEIGHTS, order: orders, look: LOOKS, level: LEVELS };
  for (const [name, options] of Object.entries(view.options)) {
    const menu = part(name);
    if (Array.from(menu.options, ({ value }) => value).join() !== options.join()) {
      menu.replaceChildren(...options.map((value) => new Option(names[name][value] ?? value, value)));
    }
    menu.value = name === "site" ? view.site.name : view[name];
    (menu.closest("label") ?? menu).hidden = options.length < 2;
  }
  part("whole").checked = view.whole;
  part("link").textContent = "Copy a link to this view";
  part("about-weights").textContent = ABOUT_WEIGHTS[view.weights] ?? "";
}

// A change of null drops that field. A click is a step for the Back button, and so is a run of keys with one `cause`.
function go(changes, { show = null, cause = null } = {}) {
  const now = resolve(), start = sidesOf(now)[0].start;
  const all = { head: headName(now.site, now.index), token: now.token + start, ...fields, ...changes };
  fields = Object.fromEntries(Object.entries(all).filter(([, value]) => value !== null).map(([name, value]) => [name, String(value)]));
  if (hasAddress) history[cause !== null && cause === lastCause ? "replaceState" : "pushState"](null, "", `#${new URLSearchParams(fields)}`);
  lastCause = cause;
  return draw(show);
}

function followAddress() {
  [fields, lastCause] = [Object.fromEntries(new URLSearchParams(location.hash.slice(1))), null];
  draw(location.hash.length > 1 ? "link" : null);
}

// What a menu's new value makes meaningless.
const DROPPED = { site: { token: null, span: null, cell: null, level: null, whole: null }, level: { cell: null, whole: null }, look: { cell: null } };
for (const name of ["site", "run", "weights", "order", "look", "level"]) {
  part(name).onchange = () => go({ [name]: part(name).value, ...DROPPED[name], ...(name === "look" && view.site.isCross && { token: null }) });
}
part("whole").onchange = () => go({ whole: Number(part("whole").checked) });
part("search").oninput = () => findNext(0);
onKeys(part("search"), () => ({ Enter: 1 }), findNext);
onKeys(part("heads"), () => headMoves(view), (head) => go({ head }, { cause: "head" })
  .then(() => tiles[view.index].scrollIntoView({ block: "nearest" })));

// Left and right step through the tokens, unless the focus is on something that needs them.
onKeys(document, ({ target: place }) => {
  const typing = place === part("search") && place.selectionStart < place.value.length;
  if (!view || typing || place.matches("select")) return {};
  const now = resolve(), own = sidesOf(now)[0];
  const right = part(`${own.text}-${view.token}`)?.closest("div").dir === "rtl" ? -1 : 1;
  const to = (at) => clamp(at, own.length) + own.start;
  if (place === part("search")) return { ArrowRight: to(now.token + right) };
  const along = { ArrowLeft: to(now.token - right), ArrowRight: to(now.token + right) };
  return place === part(own.text) ? { ...along, Home: to(0), End: to(Infinity) } : along;
}, (token) => {
  if (document.activeElement === part("search")) part(sidesOf(view)[0].text).focus({ preventScroll: true });
  go({ token, cell: null }, { cause: "token" });
});

part("link").hidden = !hasAddress;
part("link").onclick = async () => {
  await go({}, { cause: lastCause });
  const copied = await navigator.clipboard?.writeText(location.href).then(() => true, () => false);
  part("link").textContent = copied ? "Copied. Send the file with it." : "Copy the page's address: it leads to this view.";
};

if (part("omitted")) {
  const count = (name) => number(data.sites.reduce((sum, site) => sum + site[name].length, 0));
  const listed = (site) => site.held.toSorted((a, b) => a - b).map((index) => headName(site, index)).join(", ") || "none";
  part("omitted").querySelector("summary").textContent = `This page holds ${count("held")} of the ${count("heads")} heads in full. See which, and how to choose`;
  part("omitted").querySelector("p:last-child").textContent = data.sites
    .map((site) => `${data.sites.length > 1 ? `${site.name}: ` : ""}${listed(site)}.`).join(" ");
}
addEventListener("hashchange", followAddress);
followAddress();
