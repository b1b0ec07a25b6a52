// The picked head as a map, sentence by sentence or token by token, and the way from a cell to its text.

const MOST_TOKENS = 512; // on a side of a map of tokens
const heatMap = new HeatMap(part("map"), (row, column) => pickCell(row, column));
let map = null, mapOf = null, mapHead = null;

const levelsOf = ({ queries, keys }) => {
  if (Math.max(queries.length, keys.length) > MOST_TOKENS) return ["sentences"];
  return queries.count > 5 ? ["sentences", "tokens"] : ["tokens", "sentences"];
};

// The labels of its rows and columns, and its cells.
function mapFor({ site: { queries, keys }, level }, head) {
  if (level === "sentences") {
    const [rows, columns] = [queries, keys].map((side) => side.members.map((_, group) => groupText(side, group, 24)));
    return { rows, columns, value: head.cell };
  }
  const cells = new Float64Array(queries.length * keys.length);
  for (const { query, key, weight } of head.column(0, keys.length)) cells[query * keys.length + key] = weight;
  return { rows: queries.pieces.map(shown), columns: keys.pieces.map(shown), value: (row, column) => cells[row * keys.length + column] };
}

function drawMap(view, head) {
  const { site, level, whole, figures, cell } = view;
  part("map-section").hidden = !head;
  for (const button of document.querySelectorAll("[data-file]")) button.hidden = !head && button.dataset.file !== "heads.csv";
  if (!head) return;
  mapHead = head;
  if (mapOf !== [site.name, view.version, view.index, level, whole].join()) {
    mapOf = [site.name, view.version, view.index, level, whole].join();
    const { rows, columns, value } = map = mapFor(view, head);
    map.largest = largestCell(rows.length, columns.length, value);
    map.dir = direction(site.keys.pieces.slice(0, 2000).join(""));
    part("map").classList.toggle("sentences", level === "sentences");
    heatMap.draw({ ...map, whole, describe: (row, at) => `${rows[row]}\n→ ${columns[at]}\n${percent(value(row, at))}` });
    drawScale(part("map-scale"), "Share of the row's weight", map.largest, roughly);
  }
  part("about-map").textContent = (level === "tokens" ? "Each row is a token, with its top keys across."
    : "Each row is a sentence or a group, and shows where its tokens look on average.")
    + (level === "sentences" && !figures.wholeMap ? " It counts only the top keys. Record pooled to count them all." : "");

  const [own] = sidesOf(view), place = level === "tokens" ? view.token : own.groups[view.token];
  if (cell) heatMap.pick(...cell);
  else if (view.look === "from") heatMap.pick(place, largestAt(map.columns.map((_, at) => map.value(place, at))), { wholeRow: true });
  else heatMap.pick(largestAt(map.rows.map((_, at) => map.value(at, place))), place);
  drawCell(view);
}

function drawCell({ site, level, cell }) {
  if (!cell) return part("cell").replaceChildren(element("p", "Pick a cell to go to its text.", { class: "note" }));
  const quote = (side, at) => {
    const text = level === "tokens" ? shown(side.pieces[at]) : groupText(side, at);
    const button = element("button", text, { dir: direction(text), title: "Show it in the text" });
    button.onclick = () => {
      strips[side.text].reveal(level === "tokens" ? at : side.members[at][0], true);
      part(side.text).scrollIntoView({ block: "center" });
    };
    return button;
  };
  const share = map.value(...cell), amount = share || level === "sentences" ? percent(share) : "less than its top keys get";
  part("cell").replaceChildren(quote(site.queries, cell[0]), element("p", `gives ${amount} to`), quote(site.keys, cell[1]));
}

// Picks the token of the row that looks most at the column, and takes the column as the span.
function pickCell(row, column = largestAt(map.columns.map((_, at) => map.value(row, at)))) {
  const { queries, keys } = view.site, byToken = view.level === "tokens";
  const [from, to] = byToken ? [[row], [column]] : [queries.members[row], keys.members[column]];
  const given = from.map((query) => mapHead.row(query).reduce((sum, { key, weight }) => sum + weight * to.includes(key), 0));
  const span = [to[0], to.at(-1)].map((at) => at + keys.start).join("-");
  go({ cell: `${row}-${column}`, token: from[largestAt(given)] + queries.start, look: "from", span }, { show: "cell" });
}
