// Drawing a map on a canvas: whole, as a figure with its labels and scale, or small.
const INK = "#1c2329";
const MARK = "#b34700";
const PREFIX_INK = "#00694c";
const LONGEST_LABEL = 200;
const SCALE_WIDTH = 150;
const THUMBNAIL_CELLS = 48;
const font = (size, style = "") => `${style} ${size}px system-ui, sans-serif`;

// Returns a function from a place on the canvas to its row and column.
function drawFigure(canvas, map, { caption, cell, density, markedRow }) {
  const context = canvas.getContext("2d");
  const rows = map.rows.items;
  const columns = map.columns.items;
  const textWidth = (texts, size) => {
    context.font = font(size, "italic");
    return Math.ceil(largestOf(texts.map((text) => context.measureText(text).width)));
  };
  const labelSize = Math.min(13, cell);
  const margin = (items) => 10 + Math.min(LONGEST_LABEL, textWidth(items.map((item) => item.label), labelSize));
  const captionHeight = 18 * caption.length;
  const left = 18 + margin(rows);
  const top = captionHeight + 20 + margin(columns);
  const right = left + cell * columns.length;
  const bottom = top + cell * rows.length;
  const width = Math.max(right + 4, left + SCALE_WIDTH + 70, textWidth(caption, 13) + 8);
  const height = bottom + 46;
  const pixels = Math.min(density, 8000 / Math.max(width, height));
  Object.assign(canvas, { width: width * pixels, height: height * pixels });
  canvas.style.width = `${width}px`;
  context.scale(pixels, pixels);
  context.fillStyle = "#fff";
  context.fillRect(0, 0, width, height);

  map.weights.forEach((row, i) => row.forEach((weight, j) => {
    context.fillStyle = color(weight / map.largest);
    if (weight) context.fillRect(left + j * cell, top + i * cell, cell, cell);
  }));
  context.strokeStyle = "#9aa5ad";
  context.strokeRect(left, top, right - left, bottom - top);
  context.strokeStyle = MARK;
  if (markedRow !== undefined) context.strokeRect(left, top + markedRow * cell, right - left, cell);

  caption.forEach((line, i) => write(context, line, 2, 10 + 18 * i));
  write(context, "Keys", (left + right) / 2, captionHeight + 10, { align: "center" });
  write(context, "Queries", 8, (top + bottom) / 2, { align: "center", upward: true });
  const style = (item) => ({ size: labelSize, isPrefix: item.isPrefix, maxWidth: LONGEST_LABEL });
  rows.forEach((item, i) => write(context, item.label, left - 5, top + (i + 0.5) * cell, { ...style(item), align: "right" }));
  columns.forEach((item, j) => write(context, item.label, left + (j + 0.5) * cell, top - 5, { ...style(item), upward: true }));
  drawScale(context, map, left, bottom + 12);
  return (x, y) => [Math.floor((y - top) / cell), Math.floor((x - left) / cell)];
}

function write(context, text, x, y, { size = 13, align = "left", upward = false, isPrefix = false, maxWidth } = {}) {
  context.save();
  context.translate(x, y);
  if (upward) context.rotate(-Math.PI / 2);
  context.font = font(size, isPrefix ? "italic" : "");
  context.fillStyle = isPrefix ? PREFIX_INK : INK;
  context.textAlign = align;
  context.textBaseline = "middle";
  context.fillText(text, 0, 0, maxWidth);
  context.restore();
}

function drawScale(context, map, x, y) {
  const lowest = map.isSigned ? -1 : 0;
  for (const step of range(SCALE_WIDTH)) {
    context.fillStyle = color(lowest + ((1 - lowest) * step) / (SCALE_WIDTH - 1));
    context.fillRect(x + step, y, 1.5, 12);
  }
  context.strokeStyle = "#9aa5ad";
  context.strokeRect(x, y, SCALE_WIDTH, 12);
  for (const place of [0, 0.5, 1]) {
    const value = (lowest + (1 - lowest) * place) * map.largest;
    write(context, `${Number(value.toPrecision(2))}`, x + place * SCALE_WIDTH, y + 23, { size: 12, align: "center" });
  }
  write(context, "Weight", x + SCALE_WIDTH + 10, y + 6);
}

// A pixel shows the heaviest of its cells, so that a thin diagonal stays visible in a long text.
function drawThumbnail(canvas, map) {
  const height = Math.min(map.rows.items.length, THUMBNAIL_CELLS);
  const width = Math.min(map.columns.items.length, THUMBNAIL_CELLS);
  const heaviest = new Array(height * width).fill(0);
  map.weights.forEach((row, i) => row.forEach((weight, j) => {
    const pixel = Math.floor((i * height) / map.weights.length) * width + Math.floor((j * width) / row.length);
    if (Math.abs(weight) > Math.abs(heaviest[pixel])) heaviest[pixel] = weight;
  }));
  Object.assign(canvas, { width, height });
  const bytes = heaviest.flatMap((weight) => [...channels(weight / map.largest), 255]);
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(bytes), width), 0, 0);
}
