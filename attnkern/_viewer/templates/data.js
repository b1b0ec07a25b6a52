// What the page holds. A head is unpacked only when it is picked.

const data = JSON.parse(part("data").textContent);
const number = (value) => value.toLocaleString("en");
const roughly = (share) => `${Number((100 * share).toPrecision(2))}%`;
const percent = (share) => (share > 0 && share < 0.001 ? `${(100 * share).toFixed(2)}%` : `${(100 * share).toFixed(1)}%`);

for (const site of data.sites) {
  for (const side of [site.queries, site.keys]) {
    Object.assign(side, data.texts[side.text], { length: side.groups.length });
    side.members = Array.from({ length: side.count }, () => []); // the tokens of each group
    side.groups.forEach((group, at) => side.members[group].push(at));
  }
  site.isCross = site.queries.text !== site.keys.text;
}

// A group's text. Its tokens need not be neighbours, as the special ones are not.
function groupText(side, group, most = Infinity) {
  const tokens = side.members[group].slice(0, most);
  const text = tokens.map((at, index) => (index && at !== tokens[index - 1] + 1 ? " … " : "") + side.pieces[at]).join("");
  return text.replace(/\s+/g, " ").trim() || "·";
}

// Where a map's colours end. The first row is left out, since a decoder's first token can only look at itself.
function largestCell(rows, columns, value) {
  let largest = 0;
  for (let row = Math.min(1, rows - 1); row < rows; row++) for (let at = 0; at < columns; at++) largest = Math.max(largest, value(row, at));
  return largest || 1;
}

const RECENT = 8;
const unpacked = new Map(); // the most recently used come last

// The stored numbers are three bytes each: all the low bytes, then the middle ones, then the high ones.
function unpack(name) {
  const values = unpacked.get(name) ?? inflate(part(`pack-${name}`).textContent).then((bytes) => {
    const count = bytes.length / 3, whole = new Int32Array(count);
    for (let at = 0; at < count; at++) whole[at] = bytes[at] | (bytes[count + at] << 8) | (bytes[2 * count + at] << 16);
    return whole;
  });
  unpacked.delete(name);
  unpacked.set(name, values);
  if (unpacked.size > RECENT) unpacked.delete(unpacked.keys().next().value);
  return values;
}

// Of every head: its thumbnail, and the mean share that a query gives to each group of keys.
async function loadOverview(site, version) {
  const values = await unpack(`${data.sites.indexOf(site)}-${version}`);
  const across = site.keys.thumbnail, cells = site.queries.thumbnail * across, each = cells + site.keys.count;
  return {
    thumbnail: (index, row, column) => values[index * each + row * across + column] / data.levels,
    received: (index, group) => values[index * each + cells + group] / data.levels,
  };
}

// One head in full, or null if the page does not hold it.
async function loadHead(site, version, index) {
  if (!site.held.includes(index)) return null;
  const values = await unpack(`${data.sites.indexOf(site)}-${version}-${index}`), figures = site.versions[version];
  const length = site.queries.length, top = length * figures.topK[index], totals = 2 * top + site.queries.count * site.keys.count;
  const entry = (at) => ({ query: at % length, key: values[at] - 1, weight: values[top + at] / data.levels });
  return {
    // A query's top keys, the largest first.
    row: (query) => Array.from({ length: figures.topK[index] }, (_, rank) => entry(rank * length + query)).filter(({ key }) => key >= 0),
    // The queries that have one of the keys from `first` to `last` among their top keys.
    column(first, last = first) {
      const found = [];
      for (let at = 0; at < top; at++) if (values[at] > first && values[at] <= last + 1) found.push(entry(at));
      return found;
    },
    recorded: values.subarray(0, length).reduce((count, key) => count + (key > 0), 0),
    cell: (row, column) => values[2 * top + row * site.keys.count + column] / data.levels,
    total: (query) => figures.largestTotal && (values[totals + query] / data.levels) * figures.largestTotal[index],
  };
}
