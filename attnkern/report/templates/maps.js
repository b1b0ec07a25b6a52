// A store's view of a pair: its maps side by side, one for each method.

const panels = Array.from(document.querySelectorAll(".panels figure"));
const maps = panels.map((panel) => new HeatMap(panel.querySelector("div"), (row) => pick(row)));
scrollTogether(maps.map((map) => map.place));

function show() {
  const { source_tokens: source, tokens, flags } = sentence, levels = new Int8Array(sentence.bytes.buffer);
  const [columns, rows] = [source, tokens].map((side) => covered(asPieces(side), query()));
  part("about").textContent = `Line ${sentence.line}`;
  target.setText(asPieces(tokens));
  maps.forEach((map, method) => {
    const value = (row, column) => levels[(method * tokens.length + row) * source.length + column] / 127;
    const describe = (row, column) => `${tokens[row]} ← ${source[column]}: ${value(row, column).toFixed(2)}`;
    panels[method].querySelector("small").textContent = flags[method].length ? `flagged: ${flags[method].join(", ")}` : "";
    map.draw({
      rows: tokens.map(bare), columns: source.map(bare), value, largest: 1, describe, found: { rows, columns },
      dir: direction(sentence.source),
    });
  });
  const format = (value) => String(value).replace("-", "−");
  drawScale(part("scale"), "Share of the row's largest magnitude", 1, format, levels.some((level) => level < 0));
  sentence.found = rows;
  return rows[0] ?? 0;
}

function showRow() {
  const column = standsOut((row, at) => maps.reduce((sum, { map }) => sum + Math.abs(map.value(row, at)), 0));
  target.paint({ picked: step, className: (at) => (sentence.found.includes(at) ? "found" : "") });
  maps.forEach((map) => map.pick(step, column, { wholeRow: true }));
}

start({ show, showToken: showRow, state: () => ({}) });
