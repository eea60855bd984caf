// One line of the timeline, and how its items stack.

const MAX_DEPTH = 40;

export class Lane {
  /** In order of their end. @type {Item[]} */
  items = [];
  /** @type {Item[]} */
  matches = [];
  /** Their end is Infinity. @type {Item[]} */
  open = [];
  /** How many rows it takes. It does not shrink between zooms, or the page would never be still. */
  rows = 1;
  isStacked = false;
  usedAt = 0;

  /** @param {LaneInfo} info */
  constructor({ lane, sort, name, device, pid, tid, stack_of }) {
    this.info = { lane, sort, name, device, pid, tid, stack_of };
  }

  get isEmpty() {
    return !this.items.length && !this.open.length;
  }

  /** What is shorter than a cell goes under the spans that are open at its middle. @param {number} cell */
  stack(cell) {
    if (this.isStacked || this.info.sort === "counter") return;
    this.isStacked = true;
    const entry = (/** @type {Item} */ item, isMatch = false) => {
      const isWide = item.count === 1 && item.end - item.start >= cell;
      return { item, isWide, isMatch, at: isWide ? item.start : (item.start + item.end) / 2 };
    };
    const entries = [...this.open, ...this.items].map((item) => entry(item));
    for (const item of this.matches) entries.push(entry(item, true));
    entries.sort((a, b) => a.at - b.at || b.item.end - a.item.end || 0);
    /** @type {number[]} */
    const ends = [];
    /** @type {Item | null} */
    let latest = null;
    for (const { item, isWide, isMatch, at } of entries) {
      let depth = 0;
      while (depth < MAX_DEPTH && ends[depth] > at) depth++;
      if (isMatch && latest?.start === item.start && latest.end === item.end) depth = latest.depth;
      item.depth = depth;
      if (isWide && !isMatch) [ends[depth], latest] = [item.end, item];
      this.rows = Math.max(this.rows, depth + 1);
    }
  }

  /** The item of one row that is closest to a time. @param {number} time @param {number} depth */
  nearest(time, depth) {
    /** @type {{item: Item | null, distance: number}} */
    let best = { item: null, distance: Infinity };
    for (const item of [...this.items, ...this.open]) {
      const distance = Math.max(item.start - time, time - item.end, 0);
      if (item.depth === depth && distance < best.distance) best = { item, distance };
    }
    return best;
  }

  /** The row of an activity, or of the block that it has become part of. @param {Stretch} own */
  depthOf({ start, end }) {
    let depth = 0;
    for (const item of [...this.open, ...this.items]) {
      if (item.start === start && (item.end === end || item.end === Infinity)) return item.depth;
      if (item.start <= start && item.end >= end) depth = Math.max(depth, item.depth);
    }
    return depth;
  }
}

/** The first item that ends at this time or later. @param {Item[]} items @param {number} time */
export function firstEndingFrom(items, time) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (items[middle].end < time) low = middle + 1;
    else high = middle;
  }
  return low;
}
