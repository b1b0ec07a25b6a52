// The figure and the data of the present view, as files.

// A spreadsheet would run text that starts like a formula.
function csv(rows) {
  const field = (value) => (typeof value === "string" ? `"${value.replace(/^(?=\s*[=+\-@])/, "'").replaceAll('"', '""')}"` : value ?? "");
  return new Blob(["\ufeff", ...rows.map((row) => `${row.map(field).join(",")}\n`)], { type: "text/csv" });
}

function mapCsv({ site, level }) {
  const [rows, columns] = level === "tokens" ? [map.rows, map.columns]
    : [site.queries, site.keys].map((side) => side.members.map((_, group) => groupText(side, group)));
  return csv([["", ...columns], ...rows.map((name, row) => [name, ...columns.map((_, at) => map.value(row, at))])]);
}

function tokenCsv(view) {
  const [own, other] = sidesOf(view), place = (side, at) => [at + side.start, side.pieces[at]];
  return csv([["query", "query_token", "key", "key_token", "weight"], ...partnersOf(view, mapHead).map(({ at, weight }) => {
    const pair = [place(own, view.token), place(other, at)];
    return [...(view.look === "from" ? pair : pair.reverse()).flat(), weight];
  })]);
}

function headsCsv({ site, figures, order }) {
  const columns = {
    entropy: figures.entropy, first_token: figures.first, distance: figures.distance, change: figures.change,
    span: order === "span" && measured.values,
  };
  const names = Object.keys(columns).filter((name) => columns[name]);
  return csv([["layer", "head", ...names], ...site.heads.map((pair, index) => [...pair, ...names.map((name) => columns[name][index])])]);
}

// A small map has a label and a rectangle for each cell. A large one is a picture, with some rows and columns numbered.
function mapSvg({ site, index, version }) {
  const { rows, columns, value, largest } = map, labelled = Math.max(rows.length, columns.length) <= 100;
  const cell = labelled ? 12 : 600 / Math.max(rows.length, columns.length), margin = labelled ? 150 : 60;
  const [width, height] = [columns.length * cell, rows.length * cell];
  const node = (parent, tag, attributes, text = "") => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, given] of Object.entries(attributes)) made.setAttribute(name, given);
    made.textContent = text.replace(/[\p{Cc}\p{Cs}\ufffe\uffff]/gu, "\ufffd"); // which XML cannot hold
    return parent?.appendChild(made) ?? made;
  };
  const size = { width: margin + Math.max(width, 220) + 20, height: margin + height + 70 };
  const svg = node(null, "svg", { ...size, viewBox: `${-margin} ${-margin} ${size.width} ${size.height}`, "font-family": "sans-serif", "font-size": 10 });
  const paint = (share) => ({ fill: `rgb(${HEAT})`, "fill-opacity": depth(share).toFixed(3) });
  node(svg, "rect", { x: -margin, y: -margin, ...size, fill: "white" });
  if (labelled) {
    rows.forEach((_, row) => columns.forEach((_, at) => {
      if (value(row, at)) node(svg, "rect", { x: heatMap.fromLeft(at) * cell, y: row * cell, width: cell, height: cell, ...paint(value(row, at) / largest) });
    }));
  } else {
    node(svg, "image", { width, height, href: heatMap.canvas.toDataURL(), preserveAspectRatio: "none", "image-rendering": "optimizeSpeed", style: "image-rendering: pixelated" });
  }
  node(svg, "rect", { width, height, fill: "none", stroke: "#999", "stroke-width": 0.5 });
  const ticks = (texts) => [...texts.keys()].filter((at) => labelled || at % (10 * Math.ceil(5 / cell)) === 0);
  const name = (texts, at) => (labelled ? [...texts[at]].slice(0, 24).join("") : String(at));
  for (const row of ticks(rows)) node(svg, "text", { x: -4, y: (row + 0.5) * cell + 3.5, "text-anchor": "end" }, name(rows, row));
  for (const at of ticks(columns)) node(svg, "text", { transform: `translate(${(heatMap.fromLeft(at) + 0.5) * cell + 3.5} -4) rotate(-90)` }, name(columns, at));

  for (let step = 0; step < 40; step++) node(svg, "rect", { x: 4 * step, y: height + 12, width: 4, height: 8, ...paint(((step + 0.5) / 40) ** 2) });
  for (const share of [0, 0.25, 1]) node(svg, "text", { x: 160 * depth(share), y: height + 32, "text-anchor": "middle" }, percent(share * largest));
  const [run, weights] = version.split("-"), [layer, head] = site.heads[index];
  node(svg, "text", { y: height + 48 }, `Layer ${layer}, head ${head}: share of the row's weight`);
  node(svg, "text", { y: height + 61 }, `${SITES[site.name] ?? site.name}, ${WEIGHTS[weights]}${run === "edited" ? `, ${RUNS[run]}` : ""}`);
  return new Blob([new XMLSerializer().serializeToString(svg)], { type: "image/svg+xml" });
}

const FILES = { "map.svg": mapSvg, "map.csv": mapCsv, "token.csv": tokenCsv, "heads.csv": headsCsv };
for (const button of document.querySelectorAll("[data-file]")) {
  button.onclick = () => {
    const name = button.dataset.file, subject = name === "heads.csv" ? [] : [headName(view.site, view.index)];
    const download = [view.site.name, view.version, ...subject, name].join("-"), reader = new FileReader();
    reader.onload = () => element("a", "", { download, href: reader.result }).click();
    reader.readAsDataURL(FILES[name](view));
  };
}
