"use strict";
// One sentence's attention: unpacking it, and drawing it. Users' text only ever goes in as text nodes.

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

const bare = (token) => token.replace(/^[▁Ġ]/, "") || "·";

async function inflate(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

// The stored bytes are [plane, target, source], and a weight is (byte / 255) ** 2. Plane 0 is the original.
function weightsAt(sentence, plane, step) {
  const width = sentence.source_tokens.length;
  const start = (plane * sentence.tokens.length + step) * width;
  return Array.from(sentence.bytes.subarray(start, start + width), (byte) => (byte / 255) ** 2);
}

function drawWeights(place, sentence, weights, tallest) {
  place.dir = direction(sentence.source);
  place.replaceChildren(...sentence.source_tokens.map((token, column) => {
    const title = `${token}: ${weights[column].toFixed(3)}`;
    const bar = element("span", bare(token), { title, dir: direction(token) });
    bar.style.setProperty("--weight", weights[column] / tallest);
    return bar;
  }));
}

// Rows are the translation's tokens and columns the source's. Only the row of `step` comes from `plane`.
function drawMap(canvas, sentence, plane, step, pick) {
  const rows = sentence.tokens.length, columns = sentence.source_tokens.length;
  const style = getComputedStyle(canvas), room = canvas.previousElementSibling.clientWidth;
  const [left, top] = [76, 62];
  const across = Math.min(22, (room - left - 2) / columns), down = Math.max(2, Math.min(14, 560 / rows));
  const height = top + rows * down + 2, mirrored = direction(sentence.source) === "rtl";
  const x = (column) => left + (mirrored ? columns - 1 - column : column) * across;

  canvas.width = room * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  canvas.style.width = `${room}px`;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.fillStyle = style.getPropertyValue("--heat");
  for (let row = 0; row < rows; row++) {
    weightsAt(sentence, row === step ? plane : 0, row).forEach((weight, column) => {
      pen.globalAlpha = 0.03 + 0.97 * weight ** 0.7; // so that a weight of 1 / columns still shows
      pen.fillRect(x(column), top + row * down, across - (across > 6), down - (down > 6));
    });
  }
  pen.globalAlpha = 1;
  pen.fillStyle = pen.strokeStyle = style.color;
  pen.strokeRect(left - 0.5, top + step * down - 0.5, columns * across, down);

  pen.textBaseline = "middle";
  pen.textAlign = "right";
  sentence.tokens.forEach((token, row) => {
    if (down < 9 && row !== step) return;
    const winner = plane > 0 && row === step ? sentence.winners[plane - 1][row] : sentence.chosen[row];
    pen.font = `${row === step ? "bold " : ""}11px ${style.fontFamily}`;
    pen.fillText(bare(row === step ? winner : token), left - 5, top + (row + 0.5) * down, left - 6);
  });
  if (across >= 8) {
    pen.font = `${Math.min(11, across)}px ${style.fontFamily}`;
    pen.textAlign = "left";
    pen.rotate(-Math.PI / 2);
    sentence.source_tokens.forEach((token, column) => pen.fillText(bare(token), 4 - top, x(column) + across / 2, top - 5));
  }
  canvas.onclick = (event) => event.offsetY >= top && pick(Math.floor((event.offsetY - top) / down));
}
