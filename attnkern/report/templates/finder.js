// The list of sentences, its search, and the page's address, which holds what is open. Only one page of the list is
// ever in the document, and only one pack of sentences is unpacked.
//
// A page gives `start` its view of a sentence:
//   show(wanted)          draws `sentence`, and returns the token to pick. `wanted` has the address's fields, if it is
//                         opened from there.
//   showToken()           draws the picked token, `step`.
//   state()               the fields that the view adds to the address.
//   narrow(wanted)        optional: null, or a shorter list that the address asks for, as
//                         { entries, first, caption, fields }.

const PAGE = 12;
const study = JSON.parse(part("study").textContent);
const packs = document.querySelectorAll("script.pack");
const entries = Array.from(document.querySelectorAll("script.index")).flatMap((index, pack) =>
  JSON.parse(index.textContent).map(([line, source, translation], place) => ({ line, source, translation, pack, place })));

const target = new TokenStrip(part("target"), { prefix: "token", onPick: (at) => (pick(at), bringIntoView(false)) });

let view, narrowed = null;
let sentence = null, step = 0; // the open sentence, and the picked token
let matches = entries, position = 0; // the list, and the open sentence's place in it
let absent = null; // a line that was asked for and is not here
let unpacked = { pack: -1 };
let latest = 0; // counts the requests, so that a slow one gives way to the next
let lastCause = null;

const query = () => fold(part("search").value.trim());

async function details(entry) {
  if (unpacked.pack !== entry.pack) {
    const records = inflate(packs[entry.pack].textContent).then((bytes) => JSON.parse(new TextDecoder().decode(bytes)));
    unpacked = { pack: entry.pack, records };
  }
  return (await unpacked.records)[entry.place];
}

async function load(entry) {
  const record = { ...entry, ...await details(entry) };
  return { ...record, bytes: record.planes.length ? await inflate(...record.planes) : null };
}

// A click is a step for the Back button. A run of typing or of arrow keys has one `cause`, and is one step.
function remember(cause = null) {
  const open = absent === null && matches[position], text = part("search").value;
  const fields = { line: absent ?? open?.line, ...(open && { token: step, ...view.state() }), search: text, ...narrowed?.fields };
  const address = `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => (value ?? "") !== ""))}`;
  if (address === location.hash) return;
  history[cause !== null && cause === lastCause ? "replaceState" : "pushState"](null, "", address);
  lastCause = cause;
}

// Resolves to whether it is still the latest request.
async function display(place, wanted = {}) {
  const request = ++latest;
  position = clamp(place, matches.length);
  showList();
  const entry = absent === null && matches[position], record = entry && await load(entry);
  if (request !== latest) return false;
  part("sentence").hidden = !record;
  if (!record) return true;
  sentence = record;
  part("source").replaceChildren(...marked(sentence.source, query()));
  part("source").dir = direction(sentence.source);
  const first = view.show(wanted);
  showToken(Number.parseInt(wanted.token ?? first) || 0);
  return true;
}

function showToken(wanted) {
  step = clamp(wanted, sentence.tokens.length);
  view.showToken();
  target.reveal(step);
}

// The source token that matters to the picked one. It is measured against the other rows, since a prefix or an end token
// may have most weight in all of them.
function standsOut(value) {
  const usual = (at) => sentence.tokens.reduce((sum, _, row) => sum + value(row, at), 0) / (sentence.tokens.length + 1);
  return largestAt(sentence.source_tokens.map((_, at) => value(step, at) - usual(at)));
}

function pick(wanted, cause = null) {
  if (part("sentence").hidden) return;
  showToken(wanted);
  remember(cause);
}

// Scrolls the page to the picked token and its maps: `always`, or only if one of them is out of view.
function bringIntoView(always) {
  if (part("sentence").hidden) return part("absent").scrollIntoView({ block: "center" });
  const box = (selector) => document.querySelector(selector).getBoundingClientRect();
  if (!always && box("#target").top >= 0 && box(".panels").bottom <= innerHeight) return;
  const fits = box(".panels").bottom - box("#sentence").top <= innerHeight;
  scrollBy(0, fits ? box("#sentence").top : box("#source").bottom);
}

async function open(place, cause = null) {
  absent = null;
  part("line").value = "";
  if (await display(place)) remember(cause);
}

function select(list, options, picked) {
  options.forEach((option) => option.setAttribute("aria-selected", option === picked));
  list.setAttribute("aria-activedescendant", picked?.id ?? "");
}

function showList() {
  const first = position - (position % PAGE), page = matches.slice(first, first + PAGE);
  const options = page.map((entry, offset) => {
    const option = element("div", "", { role: "option", id: `line-${entry.line}` });
    option.append(element("span", entry.line), ...[entry.source, entry.translation].map((text) => {
      const line = element("span", "", { dir: direction(text) });
      line.append(...marked(text, query(), 16));
      return line;
    }));
    option.onclick = () => open(first + offset).then(() => bringIntoView(false));
    return option;
  });
  part("list").replaceChildren(...options);
  select(part("list"), options, absent === null ? options[position - first] : undefined);
  const [from, to, all] = [first + 1, first + page.length, matches.length].map((count) => count.toLocaleString("en"));
  part("count").textContent = page.length ? `${from}–${to} of ${all}` : "No sentence matches";
  for (const [id, start] of [["previous", first - PAGE], ["next", first + PAGE]]) {
    const exists = start >= 0 && start < matches.length;
    part(id).setAttribute("aria-disabled", !exists); // a disabled button would lose the focus
    part(id).onclick = () => exists && open(start);
  }
  part("narrowed").hidden = !narrowed;
  part("narrowed").firstElementChild.replaceChildren(...narrowed?.caption ?? []);
  part("absent").hidden = absent === null;
  part("absent").textContent = Number.isInteger(absent) && absent >= 1 && absent <= study.lines
    ? `Line ${absent} is not on this page. The remarks at the top say what was left out.`
    : `There is no line ${absent}. The input has lines 1 to ${study.lines}.`;
}

function search(text) {
  if (part("search").value !== text) part("search").value = text; // or the caret would jump
  narrowed = null;
  const wanted = query();
  matches = !wanted ? entries
    : entries.filter((entry) => (entry.folded ??= fold(`${entry.source}\n${entry.translation}`)).includes(wanted));
}

// The place of a line in the list, or of the next one if it is absent.
function locate(line) {
  if (!matches.some((entry) => entry.line === line)) search("");
  const found = matches.findIndex((entry) => entry.line >= line);
  absent = matches[found]?.line === line ? null : line;
  return found < 0 ? Infinity : found;
}

async function followAddress() {
  const request = ++latest, wanted = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const shorter = await view.narrow?.(wanted);
  if (request !== latest) return;
  search(wanted.search ?? "");
  if (shorter) [narrowed, matches] = [shorter, shorter.entries];
  [absent, lastCause, part("line").value] = [null, "address", ""];
  const line = Number(wanted.line || NaN), hasLine = !Number.isNaN(line);
  if (!await display(hasLine ? locate(line) : shorter?.first ?? 0, { address: true, ...wanted })) return;
  if (shorter && !hasLine) remember("address"); // a link from a table gains its line and token
  if (shorter || hasLine) {
    part("list").focus({ preventScroll: true });
    bringIntoView(true);
  }
}

// Left and right step through the tokens while the sentences are in view, unless the focus is on something that needs them.
function tokenMoves({ target: place }) {
  const { top, bottom } = part("browser").getBoundingClientRect(), inside = part("browser").contains(place);
  if (!sentence || place.matches("select, .wide, [type=radio]") || (!inside && (bottom < 0 || top > innerHeight))) return {};
  const [back, on] = direction(sentence.translation) === "rtl" ? ["ArrowRight", "ArrowLeft"] : ["ArrowLeft", "ArrowRight"];
  const along = { [back]: step - 1, [on]: step + 1 };
  if (place === part("target")) return { ...along, ArrowUp: step - 1, ArrowDown: step + 1, Home: 0, End: Infinity };
  if (place !== part("search")) return along;
  // The caret comes first. At the end of the text it has no use for the key that leads on.
  const forwards = place.matches(":dir(rtl)") ? "ArrowLeft" : "ArrowRight";
  return place.selectionStart === place.value.length ? { [forwards]: along[forwards] } : {};
}

function start(given) {
  view = given;
  onKeys(document.querySelector(".finder"), ({ target: place }) => (place === part("line") ? {} : {
    ArrowUp: position - 1, ArrowDown: position + 1, PageUp: position - PAGE, PageDown: position + PAGE,
    ...(place === part("list") && { Home: 0, End: Infinity }),
  }), (place) => open(place, "list"));
  const toTokens = () => part("target").focus({ preventScroll: true });
  onKeys(document, tokenMoves, (wanted) => {
    if (document.activeElement.matches("input")) toTokens();
    pick(wanted, "token");
  });
  onKeys(document.querySelector(".fields"), () => ({ Enter: true }), () => (toTokens(), bringIntoView(false)));
  part("search").addEventListener("input", () => {
    search(part("search").value);
    open(0, "search");
  });
  part("line").addEventListener("input", async () => {
    const line = part("line").valueAsNumber;
    if (Number.isNaN(line)) return absent !== null && !part("line").validity.badInput && open(position, "line");
    search("");
    if (await display(locate(line))) remember("line");
  });
  part("narrowed").lastElementChild.onclick = () => {
    const current = matches[position];
    search("");
    open(entries.indexOf(current));
    part("list").focus({ preventScroll: true }); // the button is gone
  };
  for (const link of document.querySelectorAll("nav a")) { // so that the address keeps the sentence
    link.onclick = (event) => {
      event.preventDefault();
      const section = part(link.hash.slice(1));
      section.tabIndex = -1;
      (section === part("browser") ? part("list") : section).focus({ preventScroll: true });
      section.scrollIntoView();
    };
  }
  addEventListener("hashchange", followAddress);
  document.querySelector(".browser").hidden = false;
  addEventListener("load", followAddress); // once the pictures above have taken their room
}
