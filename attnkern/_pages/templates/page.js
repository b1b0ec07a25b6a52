"use strict";
// What every page's script needs. Users' text only ever goes on the page as text nodes.

const part = (id) => document.getElementById(id);
const clamp = (value, count) => Math.max(0, Math.min(count - 1, value));
const largestAt = (values) => values.reduce((best, value, at) => (value > values[best] ? at : best), 0);

// The bytes of several pieces, each base64 of zlib, end to end.
async function inflate(...pieces) {
  const blobs = await Promise.all(pieces.map((base64) => {
    const text = atob(base64), bytes = new Uint8Array(text.length);
    for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
    return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).blob();
  }));
  return new Uint8Array(await new Blob(blobs).arrayBuffer());
}

// `moves(event)` gives, for each key that does something, what `go` is called with.
function onKeys(place, moves, go) {
  place.addEventListener("keydown", (event) => {
    const move = moves(event)[event.key];
    if (move === undefined || event.defaultPrevented || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    go(move);
  });
}

function element(tag, text = "", attributes = {}) {
  const made = document.createElement(tag);
  made.textContent = text;
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

// By most of the letters, because the first may belong to a name in another script.
function direction(text) {
  const letters = text.match(/\p{L}/gu) ?? [];
  const backwards = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}]/u;
  return 2 * letters.filter((letter) => backwards.test(letter)).length > letters.length ? "rtl" : "ltr";
}
