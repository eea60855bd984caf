// Draws the contents of lanes.

/** @import { Camera } from "./camera.js" */
/** @import { Lane } from "./lane.js" */
import { GUTTER_PX } from "./camera.js";
import { colourOf, compact } from "./format.js";
import { firstEndingFrom } from "./lane.js";
import { ROW_PX } from "./layout.js";
import { palette } from "./theme.js";

export const LABEL_INK = "#14181d";
export const NARROWEST_LABEL_PX = 26;
const DIMMED = 0.22;

/** @type {Map<string, number>} */
const widths = new Map();

/** @param {Context} context @param {string} text @param {number} x @param {number} y @param {number} room */
export function fitText(context, text, x, y, room) {
  if (widths.size > 8192) widths.clear();
  const width = widths.get(text) ?? context.measureText(text).width;
  widths.set(text, width);
  const letters = Math.floor((text.length * room) / width) - 1;
  context.fillText(width <= room ? text : `${text.slice(0, Math.max(letters, 0))}…`, x, y, room);
}

/** @param {Context} context @param {Camera} camera @param {Item[]} items @param {number} top @param {number} alpha @param {number} reached */
function paintItems(context, camera, items, top, alpha, reached) {
  const right = GUTTER_PX + camera.width;
  for (let at = firstEndingFrom(items, camera.start); at < items.length; at++) {
    const item = items[at];
    if (item.start > camera.end) continue;
    const isOpen = item.end === Infinity;
    const x = Math.max(camera.x(item.start), GUTTER_PX - 1);
    const width = Math.min(camera.x(isOpen ? reached : item.end), right + 1) - x;
    const y = top + item.depth * ROW_PX;
    context.fillStyle = colourOf(item.label);
    context.globalAlpha = isOpen ? 0.6 * alpha : alpha;
    if (item.count > 1) {
      // A block is as tall as it is busy, which tells it from an activity.
      const height = (ROW_PX - 1) * (0.3 + 0.006 * item.value);
      context.fillRect(x, y + ROW_PX - 1 - height, Math.max(width, 1), height);
      continue;
    }
    context.fillRect(x, y, width > 4 ? width - 0.5 : Math.max(width, 1), ROW_PX - 1);
    if (width < NARROWEST_LABEL_PX) continue;
    context.globalAlpha = alpha < 1 ? 0.6 : 1;
    context.fillStyle = alpha < 1 || isOpen ? palette.ink : LABEL_INK;
    fitText(
      context,
      isOpen ? `${item.label} (open)` : item.label,
      x + 4,
      y + ROW_PX / 2,
      width - 7,
    );
  }
  context.globalAlpha = 1;
}

/** @param {Context} context @param {Camera} camera @param {Lane} lane @param {number} top @param {number} reached @param {boolean} isSearching */
export function paintSpans(context, camera, lane, top, reached, isSearching) {
  const alpha = isSearching ? DIMMED : 1;
  paintItems(context, camera, lane.items, top, alpha, reached);
  paintItems(context, camera, lane.open, top, alpha, reached);
  if (!isSearching) return;
  paintItems(context, camera, lane.matches, top, 1, reached);
  context.fillStyle = palette.found;
  for (const { start, end, depth } of lane.matches) {
    const [x, to] = [
      Math.max(camera.x(start), 0),
      Math.min(camera.x(end), GUTTER_PX + camera.width),
    ];
    if (to >= x) context.fillRect(x, top + (depth + 1) * ROW_PX - 4, Math.max(to - x, 2), 3);
  }
}

/** @param {Context} context @param {Camera} camera @param {Lane} lane @param {number} top @param {number} height @param {number} reached */
export function paintCounter(context, camera, { items, info }, top, height, reached) {
  const shown = items.slice(Math.max(firstEndingFrom(items, camera.start) - 1, 0));
  if (!shown.length) return;
  const values = shown.map((item) => item.value).filter(Number.isFinite);
  const [lowest, highest] = [Math.min(...values), Math.max(...values)];
  const [least, most] = [Math.min(lowest, 0), Math.max(highest, 0)];
  const y = (/** @type {number} */ value) => top + ((most - value) / (most - least || 1)) * height;
  context.globalAlpha = 0.65;
  shown.forEach(({ end, value }, at) => {
    const x = Math.max(camera.x(end), GUTTER_PX);
    const to = Math.min(camera.x(shown[at + 1]?.end ?? reached), GUTTER_PX + camera.width);
    const isNumber = Number.isFinite(value);
    context.fillStyle = isNumber ? colourOf(info.name) : palette.alarm;
    const [from, tall] = isNumber ? [y(value), y(0) - y(value) || 1] : [top, height];
    if (to >= x) context.fillRect(x, from, Math.max(to - x, 1), tall);
  });
  context.globalAlpha = 1;
  context.fillStyle = palette.ink;
  const range = values.length ? [`${compact(lowest)} to ${compact(highest)}`] : [];
  if (values.length < shown.length) range.push("not a number where red");
  context.fillText(range.join("; "), GUTTER_PX + 4, top + 7);
}

/**
 * How busy the busiest of these lanes is, in each of some equal parts of a stretch.
 * @param {Lane[]} lanes @param {Stretch} stretch @param {number} columns
 */
export function busyShares(lanes, { start, end }, columns) {
  const [shares, own] = [new Float32Array(columns), new Float32Array(columns)];
  const scale = columns / (end - start || 1);
  for (const lane of lanes.filter((lane) => lane.info.sort === "work")) {
    own.fill(0);
    for (const item of lane.items) {
      const from = Math.max((item.start - start) * scale, 0);
      const to = Math.min((item.end - start) * scale, columns);
      for (let at = Math.floor(from); at < to; at++)
        own[at] += ((Math.min(to, at + 1) - Math.max(from, at)) * item.value) / 100;
    }
    own.forEach((share, at) => (shares[at] = Math.max(shares[at], Math.min(share, 1))));
  }
  return shares;
}

/** @param {Context} context @param {Float32Array} shares @param {number} width @param {number} bottom @param {number} height */
export function paintShares(context, shares, width, bottom, height) {
  const step = width / shares.length;
  context.beginPath();
  context.moveTo(GUTTER_PX, bottom);
  shares.forEach((share, at) => {
    const y = bottom - (share && Math.max(share * height, 1));
    context.lineTo(GUTTER_PX + at * step, y);
    context.lineTo(GUTTER_PX + (at + 1) * step, y);
  });
  context.lineTo(GUTTER_PX + width, bottom);
  context.fillStyle = palette.busy;
  context.fill();
}
