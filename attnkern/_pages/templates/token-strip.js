// A text as it reads, whose tokens can be shaded and picked. Of a long text, only the tokens near the view are elements;
// the rest is plain text, which the browser lays out quickly and can still search.

const RUN = 200; // tokens that become elements together
const FEW_TOKENS = 1000; // a text with no more is all elements

// A piece of text as the space before it, what is shown of it, and the space after it. A line break gets a sign, and
// with `dots` so does any other piece that has nothing to show.
function pieceParts(piece, dots = true) {
  const text = piece.trim(), [before, after] = [/^\s*/, /\s*$/].map((edge) => piece.match(edge)[0]);
  if (!text && piece.includes("\n")) return ["", "↵", ""];
  if (!text) return dots ? [piece && " ", "·", ""] : ["", piece, ""];
  return [before.replace(/[\r\n]+/g, " "), text, after.includes("\n") ? "" : after];
}
const shown = (piece) => pieceParts(piece)[1];

class TokenStrip {
  // With `onPick(at, event)` it is a list box, and its tokens have the ids `${prefix}-${at}`. Without `dots`, the bytes of
  // an unfinished character take no room, and so do not break up its word.
  constructor(place, { onPick = null, prefix = place.id, dots = true } = {}) {
    Object.assign(this, { place, onPick, prefix, dots, runs: [], look: {}, live: new Set() });
    place.classList.add("strip");
    if (onPick) place.addEventListener("click", (event) => {
      const token = event.target.closest("[data-at]");
      if (token) onPick(Number(token.dataset.at), event);
    });
    this.watcher = new IntersectionObserver((changes) => {
      for (const { target, isIntersecting } of changes) (isIntersecting ? this.wake : this.rest).call(this, target.run);
    }, { root: place, rootMargin: "300px" });
  }

  // `pieces` is the text that each token adds. Each line runs in the direction of its own script.
  setText(pieces) {
    Object.assign(this, { pieces, runs: [], look: {}, live: new Set() });
    this.watcher.disconnect();
    const lines = document.createDocumentFragment();
    for (let start = 0, stop = 1; start < pieces.length; start = stop++) {
      while (stop < pieces.length && !pieces[stop - 1].includes("\n")) stop++;
      const line = lines.appendChild(element("div", "", { dir: direction(pieces.slice(start, stop).join("")) }));
      line.append(pieces[start - 1]?.match(/\n([ \t]*)$/)?.[1] ?? ""); // an indentation that came with the line break
      for (let first = start; first < stop; first += RUN) {
        const node = line.appendChild(element("token-run"));
        this.runs.push(node.run = { node, first, stop: Math.min(stop, first + RUN) });
      }
    }
    for (const run of this.runs) {
      if (pieces.length <= FEW_TOKENS) this.wake(run);
      else this.rest(run), this.watcher.observe(run.node);
    }
    this.place.replaceChildren(lines);
  }

  rest(run) {
    if (run.first <= this.look.picked && this.look.picked < run.stop) return;
    this.live.delete(run);
    run.node.textContent = this.pieces.slice(run.first, run.stop).map((piece) => pieceParts(piece, this.dots).join("")).join("");
  }

  wake(run) {
    if (this.live.has(run)) return;
    this.live.add(run);
    run.node.replaceChildren(...this.pieces.slice(run.first, run.stop).flatMap((piece, offset) => {
      const [before, text, after] = pieceParts(piece, this.dots), at = run.first + offset;
      const token = element("span", text, { "data-at": at, ...(this.onPick && { role: "option", id: `${this.prefix}-${at}` }) });
      if (/^<.+>$|^\[.+\]$/.test(text)) token.dir = "ltr"; // or a right-to-left line would turn </s> round
      return [before, token, after];
    }));
    this.paintRun(run);
  }

  // All optional: the `picked` token, and for each token its `share` of the deepest shade, `className` and `title`.
  paint(look) {
    this.look = look;
    for (const run of this.live) this.paintRun(run);
    if (this.onPick) this.place.setAttribute("aria-activedescendant", look.picked >= 0 ? `${this.prefix}-${look.picked}` : "");
  }

  paintRun(run) {
    const { picked, share, className, title } = this.look;
    Array.from(run.node.children).forEach((token, offset) => {
      const at = run.first + offset, value = share?.(at) ?? 0;
      token.className = `${className?.(at) ?? ""}${depth(value) > 0.7 ? " deep" : ""}`;
      token.style.backgroundColor = value ? shade(value) : "";
      if (!token.textContent) token.style.boxShadow = value ? `0 0 0 2px ${shade(value)}` : "";
      token.title = title?.(at) ?? "";
      if (this.onPick) token.setAttribute("aria-selected", at === picked);
    });
  }

  // Scrolls the strip until a token is in view, or to its middle. The page stays still.
  reveal(at, centre = false) {
    const run = this.runs.find((one) => one.first <= at && at < one.stop);
    if (!run) return;
    this.wake(run);
    const [token, outer] = [run.node.children[at - run.first], this.place].map((one) => one.getBoundingClientRect());
    if (centre || token.top < outer.top || token.bottom > outer.bottom) {
      this.place.scrollTop += (token.top + token.bottom - outer.top - outer.bottom) / 2;
    }
  }
}
