// The recent activities, by lane.
//
// Times are whole nanoseconds since `origin`, which a double holds exactly for 104 days.

const MAX_SPANS = 400_000;
const MAX_DEPTH = 12;
const REBASE_NS = 2 ** 52;
const STEPS_TID = 999_999_999;
const NO_TIME = -(2n ** 63n);

/** One row of a lane: spans in order, none overlapping. */
class Row {
  spans = [];

  /** The index of the first span that ends after `time`. */
  firstAfter(time) {
    let [low, high] = [0, this.spans.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.spans[middle].end > time) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  /** Removes and returns the spans that overlap `span`, and puts it in their place. */
  displace(span) {
    const first = this.firstAfter(span.start);
    let last = first;
    while (last < this.spans.length && this.spans[last].start < span.end) last++;
    const around =
      last > first && (this.spans[first].start < span.start || this.spans[last - 1].end > span.end);
    return around ? null : this.spans.splice(first, last - first, span);
  }
}

export class Lane {
  rows = [];
  open = [];

  constructor(label, order) {
    this.label = label;
    this.order = order;
  }

  /** A span sinks below those around it. One that arrives late pushes those inside it down. */
  add(span, depth = 0) {
    for (; depth < MAX_DEPTH; depth++) {
      const inside = (this.rows[depth] ??= new Row()).displace(span);
      if (inside) {
        for (const child of inside) this.add(child, depth + 1);
        return;
      }
    }
  }
}

export class Store {
  /** @type {Map<string, {label: string, order: number[], lanes: Map<string, Lane>}>} */
  groups = new Map();
  gaps = [];
  origin = null;
  earliest = Infinity;
  latest = -Infinity;
  #size = 0;

  constructor(kinds) {
    this.kinds = kinds;
  }

  time(ns) {
    return Number(BigInt(ns) - (this.origin ??= BigInt(ns)));
  }

  addGap({ start_ns, end_ns }) {
    this.gaps = [...this.gaps.slice(-255), { start: this.time(start_ns), end: this.time(end_ns) }];
  }

  add(message) {
    if (Math.abs(this.time(message.clock_ns)) > REBASE_NS)
      Object.assign(this, new Store(this.kinds));
    const { process } = message;
    const threads = new Map(message.threads.map(([pid, tid, name]) => [`${pid} ${tid}`, name]));
    const byLane = Map.groupBy(this.#spans(message), (span) => this.#lane(process, threads, span));
    for (const [lane, spans] of byLane) {
      for (const span of spans.sort((a, b) => a.start - b.start || b.end - a.end)) {
        lane.add(span);
        this.earliest = Math.min(this.earliest, span.start);
        this.latest = Math.max(this.latest, span.end);
      }
    }
    if (message.open) {
      for (const group of this.groups.values()) {
        if (group.process === process.key) for (const lane of group.lanes.values()) lane.open = [];
      }
      for (const span of this.#spans(message.open)) {
        this.#lane(process, threads, span).open.push({ ...span, open: true });
      }
    }
    if ((this.#size += message.count) > MAX_SPANS) this.#forgetOldest();
  }

  *#spans({ count, columns, tables }) {
    const big = (name) => new BigInt64Array(columns[name]);
    const text = (name) =>
      Array.from(new Uint32Array(columns[name]), (index) => tables[name][index]);
    const [starts, ends, pids, tids, launches] = [
      "start_ns",
      "end_ns",
      "pid",
      "tid",
      "launch_ns",
    ].map(big);
    const [names, categories, ops, annotations, metadata] = [
      "name",
      "category",
      "op",
      "annotation",
      "metadata",
    ].map(text);
    const kinds = new Uint8Array(columns.kind);
    const devices = new Int16Array(columns.device);
    for (let at = 0; at < count; at++) {
      yield {
        start: this.time(starts[at]),
        end: this.time(ends[at]),
        launch: launches[at] === NO_TIME ? null : this.time(launches[at]),
        kind: this.kinds[kinds[at]],
        pid: Number(pids[at]),
        tid: Number(tids[at]),
        device: devices[at],
        name: names[at],
        category: categories[at],
        op: ops[at],
        annotation: annotations[at],
        metadata: metadata[at],
      };
    }
  }

  #lane(process, threads, { kind, pid, tid, device }) {
    const onGpu = device >= 0;
    const groupKey = `${process.key} ${device}`;
    if (!this.groups.has(groupKey))
      this.groups.set(groupKey, { process: process.key, lanes: new Map() });
    const group = this.groups.get(groupKey);
    if (group.described !== process) {
      const what = onGpu ? `GPU ${device}` : `${process.name || "process"} ${process.pid}`;
      group.label = `rank ${process.rank} · ${what}${onGpu && process.simulated ? " (simulated)" : ""}`;
      group.order = [Number(process.helper), process.rank, process.key, onGpu ? device : Infinity];
      group.described = process;
    }
    // Annotations end long after what they enclose. On a lane of their own they move nothing.
    const apart = kind.endsWith("user_annotation") || kind === "other";
    const key = `${pid} ${tid} ${apart && kind}`;
    if (!group.lanes.has(key)) {
      const stream = tid < 0 ? "all streams" : `stream ${tid}`;
      const thread = onGpu ? stream : (threads.get(`${pid} ${tid}`) ?? `thread ${tid}`);
      const suffix = { other: " · other", false: "" }[apart && kind] ?? " · annotations";
      const lane = new Lane(thread + suffix, [
        Number(kind === "other"),
        pid,
        tid === STEPS_TID ? -1 : tid,
        Number(!apart),
      ]);
      group.lanes.set(key, lane);
    }
    return group.lanes.get(key);
  }

  #forgetOldest() {
    const rows = [...this.groups.values()].flatMap((g) =>
      [...g.lanes.values()].flatMap((l) => l.rows),
    );
    const sample = rows.flatMap((row) =>
      row.spans.filter((_, at) => at % 64 === 0).map((s) => s.end),
    );
    this.earliest = sample.sort((a, b) => a - b)[sample.length >> 2] ?? this.earliest;
    for (const row of rows) row.spans.splice(0, row.firstAfter(this.earliest));
    this.#size = rows.reduce((size, row) => size + row.spans.length, 0);
    for (const [groupKey, { lanes }] of this.groups) {
      for (const [key, lane] of lanes) {
        if (!lane.open.length && lane.rows.every((row) => !row.spans.length)) lanes.delete(key);
      }
      if (!lanes.size) this.groups.delete(groupKey);
    }
  }
}
