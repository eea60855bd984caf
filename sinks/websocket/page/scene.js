// What one view holds of one process: its frames, applied in order.

/** @import { Epoch } from "./epoch.js" */
import { Lane, firstEndingFrom } from "./lane.js";

// Lanes stay when they have nothing in view, so that panning does not move the others.
const EMPTY_LANES_KEPT = 12;

export class Scene {
  /** @type {Map<string, Lane>} */
  lanes = new Map();
  /** @type {(Loss & Stretch)[]} */
  gaps = [];
  cell = 1;
  /** How far the process had got, or the end of the view. */
  reached = 0;
  #frames = 0;

  /** @param {FrameMessage} frame @param {Epoch} epoch @param {number} keepFrom */
  apply(frame, epoch, keepFrom) {
    const from = frame.from_ns === null ? Infinity : epoch.local(frame.from_ns);
    const isZoomed = !frame.patch && this.cell !== Number(frame.cell_ns);
    this.cell = Number(frame.cell_ns);
    this.reached = epoch.local(frame.origin_ns);
    this.gaps = frame.gaps.map((gap) => ({ ...gap, ...epoch.stretch(gap) }));
    this.#frames++;
    for (const lane of this.lanes.values()) {
      for (const items of [lane.items, lane.matches]) {
        items.length = frame.patch ? firstEndingFrom(items, from) : 0;
        // One more, since a counter's last reading still holds.
        items.splice(0, firstEndingFrom(items, keepFrom) - 1);
      }
      Object.assign(lane, { open: [], isStacked: false, rows: isZoomed ? 1 : lane.rows });
    }
    for (const columns of frame.lanes) this.#add(columns, frame.labels, "items");
    for (const columns of frame.matches) this.#add(columns, frame.labels, "matches");
    for (const columns of frame.open) this.#add(columns, frame.labels, "open");
    // Counters that stood in for activities go when those come.
    for (const [id, lane] of isZoomed ? this.lanes : [])
      if (lane.isEmpty && lane.info.sort === "counter") this.lanes.delete(id);
    const empty = [...this.lanes.values()].filter((lane) => lane.isEmpty);
    for (const lane of empty.sort((a, b) => b.usedAt - a.usedAt).slice(EMPTY_LANES_KEPT))
      this.lanes.delete(lane.info.lane);
  }

  /** @param {LaneItems} columns @param {string[]} labels @param {"items" | "matches" | "open"} part */
  #add(columns, labels, part) {
    const lane = this.lanes.get(columns.lane) ?? new Lane(columns);
    this.lanes.set(columns.lane, lane);
    [lane.info.name, lane.usedAt] = [columns.name, this.#frames];
    columns.start.forEach((offset, at) => {
      const start = this.reached + offset;
      lane[part].push({
        start,
        end: part === "open" ? Infinity : start + columns.duration[at],
        kind: columns.kind[at],
        label: labels[columns.label[at]],
        op: labels[columns.op[at]],
        count: columns.count[at],
        value: columns.value[at] ?? NaN,
        depth: 0,
      });
    });
  }

  /** Frees its items, and keeps its height. */
  release() {
    for (const lane of this.lanes.values())
      Object.assign(lane, { items: [], matches: [], open: [] });
  }
}
