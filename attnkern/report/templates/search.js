// Finding words in a sentence and in its tokens.

const bare = (token) => token.replace(/^[▁Ġ]/, "") || "·";
// Tokens as the text that each adds. A vocabulary with no mark for a space has a token for each word.
const asPieces = (tokens) => tokens.some((token) => /^[▁Ġ]/.test(token))
  ? tokens.map((token) => token.replace(/[▁Ġ]/g, " ")) : tokens.map((token) => ` ${token}`);
const fold = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replaceAll("ς", "σ");

// The indices of the pieces that a folded query covers in their joined text. A whole word goes before a part of one.
function covered(pieces, query) {
  const folded = pieces.map(fold), text = folded.join(""), starts = [];
  if (!query) return [];
  for (let at = text.indexOf(query); at >= 0; at = text.indexOf(query, at + 1)) starts.push(at);
  const isEdge = (at) => !/[\p{L}\p{N}]/u.test(text[at] ?? "");
  const start = starts.find((at) => isEdge(at - 1) && isEdge(at + query.length)) ?? starts[0];
  const owners = folded.flatMap((piece, index) => Array(piece.length).fill(index));
  return start === undefined ? [] : [...new Set(owners.slice(start, start + query.length))];
}

// The text as nodes, with the query marked. At most `lead` characters are kept before it, so that a short line shows it.
function marked(text, query, lead = Infinity) {
  const letters = text.match(/\P{M}\p{M}*|\p{M}+/gu) ?? [], found = covered(letters, query);
  if (!found.length) return [text];
  const [start, stop] = [found[0], found.at(-1) + 1], join = (...range) => letters.slice(...range).join("");
  return [start > lead ? `…${join(start - lead, start)}` : join(0, start), element("mark", join(start, stop)), join(stop)];
}
