// The numbers: which weights a view shows, and their colors. Nothing here touches the page.
const range = (n) => Array.from({ length: n }, (_, i) => i);
const largestOf = (values) => values.reduce((most, x) => Math.max(most, Math.abs(x)), 1e-9);

function decoded(kind) {
  if (!kind.values) {
    const text = atob(kind.weights);
    const bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    kind.values = new Int16Array(bytes.buffer);
  }
  return kind.values;
}

// Returns an axis's items, which are tokens or words, and each token's item. A token that is left out has -1.
function itemsOf(axis, settings) {
  const items = [];
  const index = axis.tokens.map((label, token) => {
    const word = axis.words[token];
    const isPrefix = axis.prefix.includes(word);
    if (isPrefix && settings.hidePrefix) return -1;
    const startsWord = word !== axis.words[token - 1];
    if (startsWord || !settings.byWord) {
      items.push({ label: settings.byWord ? axis.wordLabels[word] : label, token, size: 0, startsWord, isPrefix });
    }
    const item = items.at(-1);
    item.size += 1;
    item.endsLine = axis.lineEnds.includes(token);
    return items.length - 1;
  });
  return { items, index };
}

// A word's keys are summed and its queries averaged, so that a row keeps its sum.
function computeMap(kind, settings) {
  const values = decoded(kind);
  const [layerCount, headCount, height, width] = kind.shape;
  const layers = settings.layer === "mean" ? range(layerCount) : [settings.layer];
  const heads = settings.head === "mean" ? range(headCount) : [settings.head];
  const rows = itemsOf(kind.rows, settings);
  const columns = itemsOf(kind.columns, settings);
  const weights = rows.items.map(() => new Array(columns.items.length).fill(0));
  const shownRows = range(height).filter((i) => rows.index[i] >= 0);
  const shownColumns = range(width).filter((j) => columns.index[j] >= 0);
  for (const layer of layers) {
    for (const head of heads) {
      for (const i of shownRows) {
        const start = ((layer * headCount + head) * height + i) * width;
        const row = weights[rows.index[i]];
        const factor = kind.step / (layers.length * heads.length * rows.items[rows.index[i]].size);
        for (const j of shownColumns) row[columns.index[j]] += values[start + j] * factor;
      }
    }
  }
  const isSigned = weights.some((row) => row.some((weight) => weight < 0));
  return { rows, columns, weights, isSigned, largest: largestOf(weights.map(largestOf)) };
}

// `share` runs from -1, which is red, through white to 1, which is blue.
function channels(share) {
  const full = share < 0 ? [178, 24, 43] : [8, 69, 148];
  return full.map((channel) => Math.round(255 + (channel - 255) * Math.abs(share)));
}

const color = (share) => `rgb(${channels(share)})`;

// Black or white, whichever has more contrast by WCAG's formula. That is never under 4.5.
function inkOn(share) {
  const linear = (x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4);
  const [red, green, blue] = channels(share).map((channel) => linear(channel / 255));
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue > 0.179 ? "#000" : "#fff";
}
