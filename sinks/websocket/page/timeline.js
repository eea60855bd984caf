// Draws the lanes on a canvas. The work follows the pixels and not the number of spans.

import { colourOf, duration, shortName } from "./format.js";

export const GUTTER_PX = 190;
const AXIS_PX = 22;
const GROUP_PX = 24;
const ROW_PX = 18;

const byOrder = (a, b) => a.order.map((part, at) => part - b.order[at]).find((step) => step) ?? 0;

export class Timeline {
  /** What was last drawn, top to bottom: {y, row} or {y, spans}. */
  #drawn = [];
  #colours = new Map();
  contentPx = 0;

  constructor(canvas) {
    this.canvas = canvas;
    this.context = canvas.getContext("2d");
  }

  get widthPx() {
    return Math.max(this.canvas.clientWidth - GUTTER_PX, 1);
  }

  draw(store, view) {
    const { canvas, context } = this;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight];
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.textBaseline = "middle";
    const style = getComputedStyle(canvas);
    this.theme = (name) => style.getPropertyValue(`--${name}`);
    this.view = view;
    this.#drawn = [];
    if (this.#colours.size > 20_000) this.#colours.clear();

    let y = AXIS_PX - view.scrollPx;
    for (const group of [...store.groups.values()].sort(byOrder)) {
      this.#box("panel", 0, y, width, GROUP_PX);
      this.#label(group.label, "ink", 8, y + GROUP_PX / 2, width, "600 ");
      y += GROUP_PX + 2;
      for (const lane of [...group.lanes.values()].sort(byOrder))
        y = this.#drawLane(lane, y, height);
    }
    this.contentPx = y + view.scrollPx;
    context.fillStyle = "rgb(230 70 60 / 18%)";
    for (const gap of store.gaps)
      context.fillRect(this.#x(gap.start), 0, this.#x(gap.end) - this.#x(gap.start) + 1, height);
    this.#drawAxis(width);
  }

  /** The span under a point of the canvas, if any. */
  spanAt(x, y) {
    const line = this.#drawn.find((line) => y >= line.y && y < line.y + ROW_PX);
    if (!line || x < GUTTER_PX) return null;
    const perPx = this.view.spanNs / this.widthPx;
    const time = this.view.start + (x - GUTTER_PX) * perPx;
    const open = line.open && line.open.start <= time ? line.open : null;
    const span = line.row?.spans[line.row.firstAfter(time - 2 * perPx)];
    return span && span.start <= time + 2 * perPx ? span : open;
  }

  #x(time) {
    const share = (time - this.view.start) / this.view.spanNs;
    return GUTTER_PX + Math.min(Math.max(share, 0), 1) * this.widthPx;
  }

  #drawLane(lane, top, height) {
    const depth = Math.max(lane.rows.length, lane.open.length, 1);
    this.#label(lane.label, "faint", 14, top + ROW_PX / 2, GUTTER_PX - 20);
    for (let at = 0, y = top; at < depth; at++, y += ROW_PX) {
      if (y + ROW_PX < 0 || y > height) continue;
      const [row, open] = [lane.rows[at], lane.open[at]];
      this.#drawn.push({ y, row, open });
      if (open && open.start < this.view.end) {
        this.context.globalAlpha = 0.5;
        this.#drawSpan(open, this.#x(open.start), this.#x(Infinity), y);
        this.context.globalAlpha = 1;
      }
      if (row) this.#drawRow(row, y);
    }
    const bottom = top + depth * ROW_PX + 2;
    this.#box("line", 0, bottom, this.canvas.clientWidth, 1);
    return bottom + 3;
  }

  #drawRow(row, y) {
    const perPx = this.view.spanNs / this.widthPx;
    for (let at = row.firstAfter(this.view.start); at < row.spans.length;) {
      const span = row.spans[at];
      if (span.start > this.view.end) break;
      const [left, right] = [this.#x(span.start), this.#x(span.end)];
      this.#drawSpan(span, left, right, y);
      at = right - left >= 1 ? at + 1 : Math.max(at + 1, row.firstAfter(span.start + perPx));
    }
  }

  #drawSpan({ name }, left, right, y) {
    if (!this.#colours.has(name)) this.#colours.set(name, colourOf(name));
    this.context.fillStyle = this.#colours.get(name);
    this.context.fillRect(left, y, Math.max(right - left - (right - left > 4), 1), ROW_PX - 1);
    if (right - left > 28)
      this.#label(shortName(name), null, left + 3, y + ROW_PX / 2, right - left - 6);
  }

  #drawAxis(width) {
    const { spanNs } = this.view;
    this.#box("paper", 0, 0, width, AXIS_PX);
    const rough = (spanNs * 120) / this.widthPx;
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = Math.max(power * [1, 2, 5, 10].find((factor) => power * factor >= rough), 1);
    for (let offset = 0; offset < spanNs; offset += step) {
      const x = this.#x(this.view.start + offset);
      this.#box("faint", x, AXIS_PX - 14, 1, 14);
      this.#label(offset ? `+${duration(offset)}` : "0", "faint", x + 4, AXIS_PX / 2, 100);
    }
  }

  #box(colour, ...area) {
    this.context.fillStyle = this.theme(colour);
    this.context.fillRect(...area);
  }

  #label(text, colour, x, y, room, weight = "") {
    const { context } = this;
    const fits = Math.floor(room / 6.2);
    context.font = `${weight}11px system-ui, sans-serif`;
    context.fillStyle = colour ? this.theme(colour) : "#14181d";
    context.fillText(text.length > fits ? `${text.slice(0, fits - 1)}…` : text, x, y, room);
  }
}
