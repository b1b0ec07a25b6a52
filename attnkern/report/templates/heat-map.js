// A map over two sentences. The canvas has a pixel for each cell, and the labels are text beside it. A map that is too
// large scrolls, and never drops a label.

// `rows` has a list of values from −1 to 1 for each target token. `picked` is a row, and `found` has what to mark.
function drawMap(place, { source, target, rows, dir, picked = -1, found = {}, onPick }) {
  const labels = (name, tokens, marks = []) => {
    const list = element("div", "", { class: name });
    list.append(...tokens.map((token, at) => {
      const label = element("span", "", { title: token, dir: direction(token) });
      label.append(marks.includes(at) ? element("mark", bare(token)) : bare(token));
      return label;
    }));
    return list;
  };
  const [names, columns] = [labels("rows", target, found.target), labels("columns", source, found.source)];
  const column = (at) => (dir === "rtl" ? source.length - 1 - at : at);
  columns.dir = dir;

  const canvas = element("canvas", "", { width: source.length, height: target.length });
  const pen = canvas.getContext("2d"), style = getComputedStyle(place);
  const [positive, negative] = ["--heat", "--cold"].map((name) => style.getPropertyValue(name));
  rows.forEach((values, row) => values.forEach((value, at) => {
    pen.fillStyle = value < 0 ? negative : positive;
    pen.globalAlpha = 0.03 + 0.97 * Math.abs(value) ** 0.7; // so that a weight of 1 / columns still shows
    pen.fillRect(column(at), row, 1, 1);
  }));
  const cellAt = (event) => [
    clamp(Math.floor((event.offsetY / canvas.clientHeight) * target.length), target.length),
    column(clamp(Math.floor((event.offsetX / canvas.clientWidth) * source.length), source.length)),
  ];
  canvas.onmousemove = (event) => {
    const [row, at] = cellAt(event);
    canvas.title = `${target[row]} ← ${source[at]}: ${rows[row][at].toFixed(2)}`;
  };

  const cells = element("div", "", { class: "cells" }), whole = element("div");
  cells.append(columns, canvas);
  whole.append(names, cells);
  if (onPick) {
    names.children[picked].className = "picked";
    cells.append(element("div", "", { class: "frame", style: `--below: ${target.length - 1 - picked}` }));
    canvas.onclick = (event) => onPick(cellAt(event)[0]);
    Array.from(names.children).forEach((name, row) => { name.onclick = () => onPick(row); });
  }
  place.closest(".panels").style.cssText = `--columns: ${source.length}; --rows: ${target.length}`;
  const { scrollLeft, scrollTop } = place;
  place.replaceChildren(whole);
  place.scrollTo(scrollLeft, scrollTop);
  if (onPick) { // bring the picked row into view, and leave the page where it is
    const row = names.children[picked].getBoundingClientRect(), top = columns.getBoundingClientRect().bottom;
    const bottom = place.getBoundingClientRect().top + place.clientHeight;
    if (row.top < top || row.bottom > bottom) place.scrollTop += row.top - (top + bottom) / 2;
  }
}
