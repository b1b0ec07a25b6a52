// A store's view of a pair: its maps side by side, one for each method.

function show(pair) {
  const { source_tokens: source, tokens: target } = pair, levels = new Int8Array(pair.bytes.buffer);
  part("about").textContent = `Line ${pair.line}`;
  for (const side of ["source", "translation"]) {
    part(side).replaceChildren(...marked(pair[side], query()));
    part(side).dir = direction(pair[side]);
  }
  const [inSource, inTarget] = [source, target].map((tokens) => covered(asPieces(tokens), query()));
  document.querySelectorAll(".panels figure").forEach((panel, method) => {
    const rows = target.map((_, row) => {
      const first = (method * target.length + row) * source.length;
      return Array.from(levels.subarray(first, first + source.length), (level) => level / 127);
    });
    panel.querySelector("small").textContent = pair.flags[method].length ? `flagged: ${pair.flags[method].join(", ")}` : "";
    const found = { source: inSource, target: inTarget };
    drawMap(panel.querySelector(".map"), { source, target, rows, found, dir: direction(pair.source) });
  });
}

start({ show, state: () => ({}) });
