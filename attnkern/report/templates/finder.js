// The list of sentences, its search, and the page's address, which holds what is open. Only one page of the list is
// ever in the document, and only one pack of sentences is unpacked.
//
// A page gives `start` its view of a sentence:
//   show(record, wanted)  draws it. `wanted` has the address's fields, if it is opened from there.
//   state()               the fields that the view adds to the address.
//   narrow(wanted)        optional: null, or a shorter list that the address asks for, as
//                         { entries, first, caption, fields }.

const PAGE = 12;
const study = JSON.parse(part("study").textContent);
const packs = document.querySelectorAll("script.pack");
const entries = Array.from(document.querySelectorAll("script.index")).flatMap((index, pack) =>
  JSON.parse(index.textContent).map(([line, source, translation], place) => ({ line, source, translation, pack, place })));

let view, narrowed = null;
let matches = entries, position = 0; // the list, and the open sentence's place in it
let absent = null; // a line that was asked for and is not here
let unpacked = { pack: -1 };
let latest = 0; // counts the requests, so that a slow one gives way to the next
let lastCause = null;

const clamp = (value, count) => Math.max(0, Math.min(count - 1, value));
const query = () => fold(part("search").value.trim());

async function inflate(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function details(entry) {
  if (unpacked.pack !== entry.pack) {
    const records = inflate(packs[entry.pack].textContent).then((bytes) => JSON.parse(new TextDecoder().decode(bytes)));
    unpacked = { pack: entry.pack, records };
  }
  return (await unpacked.records)[entry.place];
}

async function load(entry) {
  const record = { ...entry, ...await details(entry) }, packed = record.attention ?? record.maps;
  return { ...record, bytes: packed && await inflate(packed) };
}

// A click is a step for the Back button. A run of typing or of arrow keys has one `cause`, and is one step.
function remember(cause = null) {
  const open = absent === null && matches[position], text = part("search").value;
  const fields = { line: absent ?? open?.line, ...(open && view.state()), search: text, ...narrowed?.fields };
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
  if (record) view.show(record, wanted);
  return true;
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
    option.onclick = () => open(first + offset);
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

async function followAddress(scroll) {
  const request = ++latest, wanted = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const shorter = await view.narrow?.(wanted);
  if (request !== latest) return;
  search(wanted.search ?? "");
  if (shorter) [narrowed, matches] = [shorter, shorter.entries];
  [absent, lastCause, part("line").value] = [null, "address", ""];
  const line = Number(wanted.line || NaN), hasLine = !Number.isNaN(line);
  if (!await display(hasLine ? locate(line) : shorter?.first ?? 0, { address: true, ...wanted })) return;
  if (shorter && !hasLine) remember("address"); // a link from a table gains its line and token
  if ((scroll && hasLine) || (shorter && !hasLine)) {
    part("browser").scrollIntoView();
    part("list").focus({ preventScroll: true });
  }
}

function onKeys(place, moves, go) {
  place.addEventListener("keydown", (event) => {
    const target = moves(event)[event.key];
    if (target === undefined || event.defaultPrevented || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    go(target);
  });
}

function start(given) {
  view = given;
  onKeys(part("list"), () => ({
    ArrowUp: position - 1, ArrowDown: position + 1, PageUp: position - PAGE, PageDown: position + PAGE,
    Home: 0, End: Infinity,
  }), (place) => open(place, "list"));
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
  };
  for (const link of document.querySelectorAll("nav a")) { // so that the address keeps the sentence
    link.onclick = (event) => {
      event.preventDefault();
      const section = part(link.hash.slice(1));
      section.tabIndex = -1;
      section.focus({ preventScroll: true });
      section.scrollIntoView();
    };
  }
  addEventListener("hashchange", () => followAddress(false));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => display(position, view.state()));
  document.querySelector(".browser").hidden = false;
  followAddress(true);
}
