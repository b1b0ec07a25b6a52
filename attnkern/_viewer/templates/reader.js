// The text, shaded by where the picked token looks or by who looks at it, and those tokens in a list.

const MOST_LISTED = 50, CONTEXT = 8; // tokens

const strips = Object.fromEntries(Object.entries(data.texts).map(([name, { pieces }]) => {
  const strip = new TokenStrip(part(name), { dots: false, onPick: (at, event) => pickToken(name, at, event.shiftKey) });
  strip.setText(pieces);
  return [name, strip];
}));

// The picked token's side, and the side of the tokens that are shaded.
const sidesOf = ({ site, look }) => (look === "from" ? [site.queries, site.keys] : [site.keys, site.queries]);

function pickToken(text, at, extending = false) {
  const { site, token, look } = view, start = data.texts[text].start, amongKeys = text === site.keys.text;
  if (extending && amongKeys && sidesOf(view)[0].text === text) {
    getSelection().removeAllRanges();
    return go({ span: [Math.min(token, at) + start, Math.max(token, at) + start].join("-"), order: "span" });
  }
  // While the heads are ordered by a span, it follows the picked token.
  const span = view.order === "span" && amongKeys ? { span: null } : {};
  go({ token: at + start, look: site.isCross ? (amongKeys ? "to" : "from") : look, cell: null, ...span });
}

// The tokens on the other side, the largest weight first.
function partnersOf({ look, token }, head) {
  if (!head) return [];
  if (look === "from") return head.row(token).map(({ key, weight }) => ({ at: key, weight }));
  return head.column(token).map(({ query, weight }) => ({ at: query, weight })).sort((one, other) => other.weight - one.weight);
}

function drawReader(view, head) {
  const { site, figures, index, token, span } = view, [own, other] = sidesOf(view), [layer, headNumber] = site.heads[index];
  part("head-name").textContent = `Layer ${layer}, head ${headNumber}`;
  part("head-figures").textContent = ["entropy", "first", "distance", "change"].filter((order) => figures[order])
    .map((order) => `${ORDERS[order].name} ${ORDERS[order].format(figures[order][index])}`).join(" · ");
  part("absent").hidden = Boolean(head);
  part("absent").textContent = "This head did not fit in the page. To see it, run attnkern view with "
    + `--heads ${layer}.${headNumber}, or to_html with heads={${layer}: [${headNumber}]}.`;

  const partners = partnersOf(view, head), weights = new Map(partners.map(({ at, weight }) => [at, weight]));
  const largest = partners[0]?.weight || 1;
  const paint = (shownAt = -1) => Object.entries(strips).forEach(([name, strip]) => {
    const weightAt = (at) => (name === other.text && weights.get(at)) || 0;
    const marksSpan = name === site.keys.text && (view.order === "span" || view.cell);
    strip.paint({
      picked: name === own.text ? token : -1,
      share: (at) => weightAt(at) / largest,
      className: (at) => (marksSpan && span[0] <= at && at <= span[1] ? "in-span" : "")
        + (name === other.text && at === shownAt ? " shown" : ""),
      title: (at) => `Token ${at + data.texts[name].start}${weightAt(at) ? `: ${percent(weightAt(at))}` : ""}`,
    });
  });
  for (const name of ["text", "source"]) part(name).hidden = name !== own.text && name !== other.text;
  paint();
  part("text-scale").hidden = !partners.length;
  drawScale(part("text-scale"), "Share of the weight", largest, roughly);

  const picked = element("button", "", { title: "Show it in the text" });
  picked.append(element("bdi", shown(own.pieces[token])));
  picked.onclick = () => strips[own.text].reveal(token, true);
  part("summary").replaceChildren(picked, ` (token ${number(token + own.start)}) `, head ? describePartners(view, head, partners) : "");
  part("partners").replaceChildren(...partners.slice(0, MOST_LISTED).map((partner) => {
    const item = element("li"), button = item.appendChild(partnerButton(view, partner));
    button.onclick = () => {
      strips[other.text].reveal(partner.at, true);
      paint(partner.at);
      part(other.text).scrollIntoView({ block: "nearest" });
    };
    return item;
  }));
  if (site.isCross && partners.length) strips[other.text].reveal(partners[0].at);
}

function describePartners({ figures, index, look, token }, head, partners) {
  const count = partners.length, top = figures.topK[index];
  if (look === "to") {
    return `is among the top ${top} keys of ${number(count)} token${count === 1 ? "" : "s"}.`
      + (count > MOST_LISTED ? ` The ${MOST_LISTED} that give it most are listed, and token.csv has them all.` : "");
  }
  if (!count) return "has no weights here. It was not an input to the model, was not recorded, or may look at no key.";
  if (!figures.wholeRows) return `looks most at these ${count} keys. The shares are among them alone: what they leave out was not recorded.`;
  const held = Math.min(1, partners.reduce((sum, { weight }) => sum + weight, 0)), total = head.total(token);
  return `gives ${(100 * held).toFixed(1)}% of its weight to ${count === 1 ? "this key" : `these ${count} keys`}, which leaves out `
    + `${(100 - 100 * held).toFixed(1)}%.${total === null ? "" : ` Its weighted row sums to ${total.toPrecision(3)}.`}`;
}

function partnerButton(view, { at, weight }) {
  const other = sidesOf(view)[1], gap = at - view.token, button = element("button");
  const away = view.site.isCross ? "" : gap ? `, ${number(Math.abs(gap))} ${gap < 0 ? "back" : "ahead"}` : ", itself";
  const near = (from, to) => other.pieces.slice(Math.max(0, from), to).join("").replace(/\s+/g, " ");
  const [before, after] = [near(at - CONTEXT, at).slice(-14), near(at + 1, at + 1 + 2 * CONTEXT)];
  const [lead, text, trail] = pieceParts(other.pieces[at]), context = element("span", "", { dir: direction(before + text + after) });
  context.append(before + lead, element("mark", text), trail + after);
  button.append(element("span", percent(weight)), element("span", `token ${number(at + other.start)}${away}`), context);
  return button;
}

// Picks the next token, from `skip` after the picked one, at which the searched text begins.
function findNext(skip) {
  const own = sidesOf(view)[0], wanted = part("search").value.trim().toLowerCase();
  own.lowered ??= own.pieces.map((piece) => piece.toLowerCase());
  const whole = own.lowered.join(""), from = own.lowered.slice(0, view.token + skip).join("").length;
  let left = whole.includes(wanted, from) ? whole.indexOf(wanted, from) : whole.indexOf(wanted);
  part("search").setCustomValidity(left < 0 ? "Not in the text" : "");
  if (left < 0 && skip) part("search").reportValidity();
  if (!wanted || left < 0) return;
  const at = own.lowered.findIndex((piece) => (left -= piece.length) < 0);
  go({ token: at + own.start, cell: null }, { cause: "search" });
}
