// What the user can do, whether by pointer, key or button.

/** @import { Connection } from "./connection.js" */
/** @import { Band } from "./layout.js" */
/** @import { Model } from "./model.js" */
/** @import { Timeline } from "./timeline.js" */
import { download } from "./download.js";

const LEAST_SEEN_PX = 24;

export class Actions {
  /** A place to scroll to, once its lane has come. @type {ShownPlace | null} */
  #sought = null;
  /** A span whose lane is not known yet, and may have to be loaded. @type {object | null} */
  #wanted = null;
  #model;
  #timeline;
  #connection;
  #changed;

  /** @param {Model} model @param {Timeline} timeline @param {Connection} connection @param {(what: string) => void} changed */
  constructor(model, timeline, connection, changed) {
    this.#model = model;
    this.#timeline = timeline;
    this.#connection = connection;
    this.#changed = changed;
  }

  toggleFollowing() {
    const { camera, status } = this.#model;
    if (camera.following) camera.moveTo(camera.start);
    else if (!status?.ended) (camera.follow(), (this.#model.measured = null));
    this.#changed("camera");
  }

  /** The selection, with what is measured already; with none, the view. */
  measure() {
    const { camera, selection, measured, epoch } = this.#model;
    const own = selection ? [epoch.stretch(selection.place), measured ?? []].flat() : [camera];
    camera.moveTo(camera.start);
    this.#model.measured = {
      start: Math.round(Math.min(...own.map((one) => one.start))),
      end: Math.round(Math.max(...own.map((one) => one.end))),
    };
    this.#changed("camera");
  }

  /** @param {Stretch} stretch */
  show(stretch, margin = 0.05) {
    this.#model.camera.fit(stretch, margin);
    this.#changed("camera");
  }

  showAll() {
    const all = this.#model.camera.held ?? this.#model.run;
    if (all) this.show(all, 0.01);
  }

  /** @param {number} number */
  showRun(number) {
    const run = this.#model.history?.runs.find((one) => one.run === number);
    if (run) this.show(this.#model.epoch.stretch(run), 0.01);
  }

  /** @param {ShownIncident} incident */
  showIncident(incident) {
    const { start, end } = this.#model.epoch.stretch(incident);
    this.showProcess(incident.process);
    this.show({ start: end > start ? start : start - 2e9, end }, 0.25);
    if (incident.type === "slow_span")
      this.goToSpan(incident.process, incident.start_ns, incident.end_ns);
  }

  /** @param {number} process @param {Time} start_ns @param {Time} end_ns */
  goToSpan(process, start_ns, end_ns) {
    this.showProcess(process);
    this.show(this.#model.epoch.stretch({ start_ns, end_ns }), 0.25);
    this.#model.selection = { place: { process, lane: "", start_ns, end_ns }, activity: null };
    this.#wanted = { type: "select", process, start_ns, end_ns };
    this.seek();
    this.#changed("selected");
  }

  /** @param {number | null} process @param {Time} start_ns @param {Time} duration_ns */
  goToCall(process, start_ns, duration_ns) {
    if (process !== null)
      this.goToSpan(process, start_ns, `${BigInt(start_ns) + BigInt(duration_ns)}`);
  }

  /** @param {SelectionMessage} chosen */
  takeSelection({ activity }) {
    if (!this.#wanted || !activity || this.#model.selection?.activity !== activity) return;
    this.#wanted = null;
    this.#sought = this.#model.selection.place = activity;
    this.seek();
  }

  /** @param {number} key */
  showProcess(key) {
    this.#model.chosenKey = key;
    this.#timeline.reveal({ process: key, lane: "", start_ns: 0, end_ns: 0 });
    this.#changed("processes");
  }

  /** Of the job that the panels are about. @param {number} rank */
  showRank(rank) {
    const { processes, focus } = this.#model;
    const own = processes.find((one) => one.job === focus?.job && one.rank === rank && !one.helper);
    if (own) this.showProcess(own.key);
  }

  /** @param {1 | -1} direction */
  showStep(direction) {
    const { steps, camera } = this.#model;
    const middle = camera.start + camera.span / 2;
    const step =
      direction > 0
        ? steps.find((one) => one.start > middle)
        : steps.findLast((one) => one.end < middle);
    if (step) this.show(step);
  }

  /** @param {boolean} withLinks */
  showSelection(withLinks) {
    const { selection, measured, epoch } = this.#model;
    if (!selection) return measured ? this.show(measured) : undefined;
    const { activity, place, launch, op, work = [] } = selection;
    const shown = [activity ?? place, ...(withLinks ? [launch, op, ...work] : [])];
    const all = shown.flatMap((one) => (one ? [epoch.stretch(one)] : []));
    const start = Math.min(...all.map((one) => one.start));
    this.show({ start, end: Math.max(...all.map((one) => one.end)) }, withLinks ? 0.1 : 0.5);
  }

  /** @param {ShownPlace | null} place */
  select(place) {
    const model = this.#model;
    this.#wanted = null;
    model.selection = place && { place, activity: null };
    if (place) {
      const { process, lane, start_ns, end_ns } = place;
      model.camera.moveTo(model.camera.start);
      this.#connection.send({ type: "select", process, lane, start_ns, end_ns });
      if (process !== model.focus?.key) ((model.chosenKey = process), this.#changed("processes"));
      this.#changed("selected");
    }
    this.#changed(place ? "camera" : "selection");
  }

  /** @param {Band} band @param {Item} item */
  selectItem({ process, lanes, scene }, item) {
    const end = item.end === Infinity ? (scene?.reached ?? item.start) : item.end;
    const [start_ns, end_ns] = [item.start, end].map(
      (time) => `${this.#model.epoch.absolute(time)}`,
    );
    this.select({ process: process.key, lane: lanes[0].info.lane, start_ns, end_ns });
  }

  /** Selects, and moves only as far as it takes to see it. @param {ShownPlace} place */
  goTo(place) {
    const { camera, epoch } = this.#model;
    const { start, end } = epoch.stretch(place);
    if (((end - start) / camera.span) * camera.width < LEAST_SEEN_PX) camera.fit({ start, end }, 4);
    else if (end - start > camera.span) camera.fit({ start, end });
    else if (start < camera.start || end > camera.end)
      camera.moveTo((start + end - camera.span) / 2);
    this.#sought = place;
    this.seek();
    this.select(place);
  }

  seek() {
    if (this.#wanted) this.#connection.send(this.#wanted);
    if (this.#sought && this.#timeline.reveal(this.#sought)) this.#sought = null;
  }

  /** To the next activity of the selected one's row. @param {number} along @param {number} down */
  moveSelection(along, down) {
    const { selection, camera, epoch } = this.#model;
    const { layout, near } = this.#timeline;
    const rows = (selection ? layout.bands : near)
      .filter((band) => !band.group && band.lanes[0].info.sort !== "counter")
      .flatMap((band) =>
        Array.from({ length: band.lanes[0].rows }, (_, depth) => ({ band, depth })),
      );
    const own = selection && epoch.stretch(selection.place);
    const band = selection && layout.find(selection.place);
    const depth = own && band?.lanes[0]?.depthOf(own);
    const at = rows.findIndex((row) => row.band === band && row.depth === depth);
    const ahead =
      !own || down > 0
        ? rows.slice(at + 1)
        : down
          ? rows.slice(0, at).reverse()
          : rows.slice(at, at + 1);
    const time = own ? own.start : camera.start + camera.span / 2;
    for (const { band, depth } of ahead) {
      const isAhead = (/** @type {Item} */ { start, end, count }) =>
        along < 0 ? start < time : start > time || (count > 1 && end > (own?.end ?? time));
      const found = [...band.lanes[0].items, ...band.lanes[0].open].filter(
        (item) => item.depth === depth && (!own || !along || isAhead(item)),
      );
      const away = (/** @type {Item} */ item) => Math.max(item.start - time, time - item.end);
      const [item] = found.sort((a, b) => away(a) - away(b));
      if (!item) continue;
      if (item.count > 1) return this.#askInBlock(band, item, own ? along : 0);
      if (item.start > camera.end || item.end < camera.start)
        camera.moveTo(item.start - camera.span / 2);
      this.selectItem(band, item);
      this.#sought = this.#model.selection?.place ?? null;
      return this.seek();
    }
  }

  /** Only the agent knows the activities of a block. @param {Band} band @param {Item} block @param {number} along */
  #askInBlock({ process, lanes }, { start, end }, along) {
    const { epoch, selection } = this.#model;
    this.#connection.send({
      type: "search",
      lane: lanes[0].info.lane,
      processes: [process.key],
      start_ns: `${epoch.absolute(start)}`,
      span_ns: Math.ceil(end - start) || 1,
      after: along ? selection?.place : { start_ns: `${epoch.absolute(start - 1)}` },
      backwards: along < 0,
    });
  }

  async download() {
    this.#model.problem = await download(this.#model);
    this.#changed("status");
  }
}
