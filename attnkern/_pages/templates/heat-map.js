// A heat map. Its canvas has a pixel for each cell, and its labels are text beside it. A map that is too large scrolls,
// and keeps its labels in view.

const HEAT = [130, 87, 214], COLD = [217, 115, 40]; // for positive and negative values; both show on light and dark

// The opacity for a share of the largest value. The square root lets a weight of 1 / columns still show.
const depth = (share) => Math.sqrt(Math.min(1, Math.abs(share)));
const shade = (share) => `rgb(${(share < 0 ? COLD : HEAT).join(" ")} / ${depth(share).toFixed(3)})`;

// `share(row, column)` is from −1 to 1. With `dir` "rtl", column 0 is on the right.
function paintCells(canvas, height, width, share, dir = "ltr") {
  Object.assign(canvas, { width, height });
  const image = new ImageData(width, height), pixels = image.data;
  for (let row = 0; row < height; row++) {
    for (let column = 0; column < width; column++) {
      const value = share(row, column), at = 4 * (row * width + (dir === "rtl" ? width - 1 - column : column));
      const colour = value < 0 ? COLD : HEAT;
      [pixels[at], pixels[at + 1], pixels[at + 2], pixels[at + 3]] = [colour[0], colour[1], colour[2], 255 * depth(value)];
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}

class HeatMap {
  constructor(place, onPick) {
    Object.assign(this, { place, onPick });
    place.classList.add("map");
  }

  // `rows` and `columns` are labels. `value(row, column)` is drawn on a scale that ends at `largest`, and
  // `describe(row, column)` is shown under the pointer. `found` has the rows and columns to mark. With `whole`, the cells
  // shrink until all of them are in view, and have no labels.
  draw(map) {
    const { rows, columns, value, largest, dir, describe, found = {}, whole = false } = this.map = map;
    const labels = (name, texts, marks = []) => {
      const list = element("div", "", { class: name });
      if (!whole) texts.forEach((text, at) => {
        const label = list.appendChild(element("span", "", { title: text, dir: direction(text) }));
        label.append(marks.includes(at) ? element("mark", text) : text);
      });
      return list;
    };
    [this.names, this.heads] = [labels("rows", rows, found.rows), labels("columns", columns, found.columns)];
    this.heads.dir = dir;
    Array.from(this.names.children).forEach((name, row) => { name.onclick = () => this.onPick(row); });

    const canvas = this.canvas = element("canvas");
    paintCells(canvas, rows.length, columns.length, (row, column) => value(row, column) / largest, dir);
    // Where a cell has less than a pixel, neighbours are blended. Otherwise whole rows and columns would be dropped.
    if (whole && Math.max(rows.length, columns.length) > 300) canvas.style.imageRendering = "auto";
    const cellAt = (event) => {
      const box = canvas.getBoundingClientRect(), along = (share, count) => clamp(Math.floor(share * count), count);
      const column = along((event.clientX - box.left) / box.width, columns.length);
      return [along((event.clientY - box.top) / box.height, rows.length), this.fromLeft(column)];
    };
    canvas.onmousemove = (event) => { canvas.title = describe(...cellAt(event)); };
    canvas.onclick = (event) => this.onPick(...cellAt(event));

    this.frame = element("div", "", { class: "frame", hidden: "" });
    const [all, cells, picture] = ["", "cells", "cell-picture"].map((name) => element("div", "", { class: name }));
    picture.append(canvas, this.frame);
    cells.append(this.heads, picture);
    all.append(this.corner = element("div", "", { class: "corner" }), this.names, cells);
    all.style.cssText = `--rows: ${rows.length}; --columns: ${columns.length}`;
    const { scrollLeft, scrollTop } = this.place;
    this.place.classList.toggle("whole", whole);
    this.place.replaceChildren(all);
    this.place.scrollTo(scrollLeft, scrollTop);
  }

  fromLeft(column) {
    return this.map.dir === "rtl" ? this.map.columns.length - 1 - column : column;
  }

  // Frames a row, or only its cell in `column`, and scrolls the map until that cell is in view. The page stays still.
  pick(row, column, { wholeRow = false } = {}) {
    const [down, across] = [1 / this.map.rows.length, 1 / this.map.columns.length];
    const left = this.fromLeft(column) * across, percent = (share) => `${100 * share}%`;
    this.frame.hidden = false;
    Object.assign(this.frame.style, { top: percent(row * down), height: percent(down) },
      { left: percent(wholeRow ? 0 : left), width: percent(wholeRow ? 1 : across) });
    this.place.querySelectorAll(".picked").forEach((label) => label.classList.remove("picked"));
    this.names.children[row]?.classList.add("picked");
    this.heads.children[column]?.classList.add("picked");

    this.corner.style.height = `${this.heads.offsetHeight}px`;
    const [cells, outer] = [this.canvas, this.place].map((one) => one.getBoundingClientRect());
    const move = (start, size, from, to) => (start < from || start + size > to ? start + size / 2 - (from + to) / 2 : 0);
    this.place.scrollBy(
      move(cells.left + left * cells.width, across * cells.width,
        outer.left + this.names.offsetWidth, outer.left + this.place.clientWidth),
      move(cells.top + row * down * cells.height, down * cells.height,
        outer.top + this.heads.offsetHeight, outer.top + this.place.clientHeight));
  }
}

// What is compared scrolls as one.
function scrollTogether(places) {
  const given = new Map(), position = (place) => `${place.scrollLeft} ${place.scrollTop}`;
  for (const leader of places) {
    leader.addEventListener("scroll", () => {
      if (given.get(leader) === position(leader)) return; // it only followed another
      given.delete(leader);
      for (const other of places.filter((one) => one !== leader)) {
        other.scrollTo(leader.scrollLeft, leader.scrollTop);
        given.set(other, position(other));
      }
    });
  }
}

// The colours of a heat map or a token strip. Its ticks are evenly spaced in colour, so the middle is a quarter.
function drawScale(place, meaning, largest, format, signed = false) {
  const shares = signed ? [-1, -0.25, 0, 0.25, 1] : [0, 0.25, 1], ticks = element("span", "", { class: "ticks" });
  ticks.append(...shares.map((share) => element("span", format(share * largest))));
  ticks.style.backgroundImage = `linear-gradient(to right, ${shares.map(shade).join(", ")})`;
  place.classList.add("scale");
  place.replaceChildren(element("span", meaning), ticks);
}
