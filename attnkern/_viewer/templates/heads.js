// All layers and heads at once, in the order that the reader chose.

const ORDERS = {
  layer: { name: "layer and head", about: "Layers run down and heads across." },
  entropy: {
    name: "entropy", rising: true, format: (value) => value.toFixed(2),
    about: "Entropy, in nats, is how spread out the raw weights are: 0 for one key, and 2.3 for ten alike. The sharpest come first.",
  },
  first: { name: "weight on the first token", format: percent, about: "The mean share that a token gives to the first one." },
  distance: {
    name: "distance", format: (value) => value.toFixed(value < 10 ? 1 : 0),
    about: "How many tokens away the top keys are, by weight, without the first token.",
  },
  span: { name: "weight on a span", format: percent, about: "The mean share that a token gives to the underlined span." },
  change: {
    name: "change under the edit", format: percent,
    about: "The mean share that the edit moved from one column of the sentence map to another.",
  },
};

const ordersOf = (figures) => Object.keys(ORDERS).filter((order) => ["layer", "span"].includes(order) || figures[order]);
const headName = (site, index) => site.heads[index].join(".");

// The groups that the span is made of, or null if it cuts one.
function wholeGroups({ keys }, [first, last]) {
  const groups = [...new Set(keys.groups.slice(first, last + 1))];
  return groups.every((group) => keys.members[group][0] >= first && keys.members[group].at(-1) <= last) ? groups : null;
}

// Each head's figure for the order, with null where the page cannot tell, and what to say of them.
async function measureHeads({ site, version, figures, order, span }, overview) {
  const partial = " It counts only the top keys, so it may be too low.";
  if (order === "layer") return { note: "" };
  if (order !== "span") {
    return { values: figures[order], note: order === "first" && !(site.firstIsAlone && figures.wholeMap) ? partial : "" };
  }
  const choose = " Pick a token to take its sentence, or shift-click another to take all between.";
  const groups = wholeGroups(site, span);
  if (groups) {
    const values = site.heads.map((_, index) => groups.reduce((sum, group) => sum + overview.received(index, group), 0));
    return { values, note: (figures.wholeMap ? "" : partial) + choose };
  }
  const values = [];
  for (const index of site.heads.keys()) {
    const head = await loadHead(site, version, index);
    values.push(head && head.column(...span).reduce((sum, { weight }) => sum + weight, 0) / head.recorded);
  }
  return { values, note: partial + choose };
}

let tiles = [], tilesOf = null, measured = {}, measuredFor = null;
let shownOrder = []; // the heads as they stand in the list

function makeTiles(site, overview) {
  return site.heads.map((_, index) => {
    const tile = element("div", "", { role: "option", id: `head-${headName(site, index).replace(".", "-")}` });
    const canvas = element("canvas"), size = [site.queries.thumbnail, site.keys.thumbnail];
    const value = (row, column) => overview.thumbnail(index, row, column), largest = largestCell(...size, value);
    paintCells(canvas, ...size, (row, column) => value(row, column) / largest);
    tile.classList.toggle("omitted", !site.held.includes(index));
    tile.append(canvas, element("span", headName(site, index)), element("span"));
    tile.onclick = () => go({ head: headName(site, index) }, { show: "reader" });
    return tile;
  });
}

// Resolves to a function that draws, so that a request that was overtaken draws nothing.
async function prepareHeads(view) {
  const { site, version, order, span } = view, overview = await loadOverview(site, version);
  const subject = [site.name, version], request = [...subject, order, order === "span" && span].join();
  const found = request === measuredFor ? measured : await measureHeads(view, overview);
  return () => {
    if (tilesOf !== subject.join()) [tiles, tilesOf] = [makeTiles(site, overview), subject.join()];
    if (request !== measuredFor) {
      [measured, measuredFor] = [found, request];
      arrangeHeads(site, ORDERS[order]);
    }
    tiles.forEach((tile, index) => tile.setAttribute("aria-selected", index === view.index));
    part("heads").setAttribute("aria-activedescendant", tiles[view.index].id);
  };
}

function arrangeHeads(site, { about, format, rising }) {
  const { values, note } = measured, place = part("heads");
  tiles.forEach((tile, index) => {
    const [layer, head] = site.heads[index], figure = values?.[index] == null ? "" : format(values[index]);
    tile.lastChild.textContent = figure;
    tile.title = `Layer ${layer}, head ${head}${figure && ": "}${figure}`;
    tile.style.gridArea = "";
  });
  part("about-order").textContent = `${about}${note} A thumbnail has tokens down and their keys across, on a scale of its own.`
    + (values ? " Under it are its layer.head and its figure." : "");
  place.classList.toggle("by-layer", !values);
  shownOrder = [...site.heads.keys()];
  if (values) {
    const rank = (index) => (values[index] === null ? Number.MAX_VALUE : rising ? values[index] : -values[index]);
    place.replaceChildren(...shownOrder.sort((one, other) => rank(one) - rank(other)).map((index) => tiles[index]));
    return;
  }
  const [layers, heads] = [0, 1].map((axis) => [...new Set(site.heads.map((pair) => pair[axis]))].sort((a, b) => a - b));
  const label = (text, row, column) => {
    const made = element("span", text, { "aria-hidden": "true" });
    made.style.gridArea = `${row} / ${column}`;
    return made;
  };
  site.heads.forEach(([layer, head], index) => {
    tiles[index].style.gridArea = `${layers.indexOf(layer) + 2} / ${heads.indexOf(head) + 2}`;
  });
  place.style.cssText = `--layers: ${layers.length}; --heads: ${heads.length}`;
  const every = Math.ceil(heads.length / 20); // so that the numbers do not run together
  place.replaceChildren(...tiles, ...layers.map((layer, at) => label(layer, at + 2, 1)),
    ...heads.flatMap((head, at) => (at % every ? [] : [label(head, 1, at + 2)])));
}

// The head that an arrow key leads to.
function headMoves({ site, index }) {
  const at = shownOrder.indexOf(index), { left } = tiles[index].getBoundingClientRect();
  const column = shownOrder.filter((one) => Math.abs(tiles[one].getBoundingClientRect().left - left) < 2);
  const inColumn = column.indexOf(index), name = (one) => headName(site, one ?? index);
  return {
    ArrowLeft: name(shownOrder[at - 1]), ArrowRight: name(shownOrder[at + 1]),
    ArrowUp: name(column[inColumn - 1]), ArrowDown: name(column[inColumn + 1]),
  };
}
