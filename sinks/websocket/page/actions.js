// What the user can do, whether by pointer, key or button.

/** @import { Connection } from "./connection.js" */
/** @import { Band } from "./layout.js" */
/** @import { Model } from "./model.js" */
/** @import { Timeline } from "./timeline.js" */
import { urlOf } from "./connection.js";
import { element, make } from "./dom.js";

const LEAST_SEEN_PX = 24;

export class Actions {
  /** A place to scroll to, once its lane has come. @type {Place | null} */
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
    else if (!status?.ended) camera.follow();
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

  /** @param {Incident} incident */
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
  }

  /** @param {Chosen} chosen */
  takeSelection({ activity }) {
    if (!this.#wanted || !activity || this.#model.selection?.activity !== activity) return;
    this.#wanted = null;
    this.#sought = this.#model.selection.place = activity;
    this.seek();
    element("details-section").closest("aside")?.scrollTo({ top: 0 });
  }

  /** @param {number} key */
  showProcess(key) {
    this.#model.chosenKey = key;
    this.#timeline.reveal({ process: key, lane: "", start_ns: 0, end_ns: 0 });
    this.#changed("processes");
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

  /** @param {Place | null} place */
  select(place) {
    const model = this.#model;
    this.#wanted = null;
    model.selection = place && { place, activity: null };
    if (place) {
      const { process, lane, start_ns, end_ns } = place;
      model.camera.moveTo(model.camera.start);
      this.#connection.send({ type: "select", process, lane, start_ns, end_ns });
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

  /** Selects, and moves only as far as it takes to see it. @param {Place} place */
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
      const found = [...band.lanes[0].items, ...band.lanes[0].open]
        .filter((item) => item.depth === depth && item.count === 1)
        .filter((item) => !own || !along || (item.start - time) * along > 0);
      const away = (/** @type {Item} */ item) => Math.max(item.start - time, time - item.end);
      const [item] = found.sort((a, b) => away(a) - away(b));
      if (!item) continue;
      if (item.start > camera.end || item.end < camera.start)
        camera.moveTo(item.start - camera.span / 2);
      this.selectItem(band, item);
      this.#sought = this.#model.selection?.place ?? null;
      return this.seek();
    }
  }

  async download() {
    const model = this.#model;
    const { start, end } = model.measured ?? model.camera;
    const url = urlOf("trace");
    url.searchParams.set("start_ns", `${model.epoch.absolute(start)}`);
    url.searchParams.set("end_ns", `${model.epoch.absolute(end)}`);
    try {
      const reply = await fetch(url);
      if (!reply.ok) throw new Error(await reply.text());
      const href = URL.createObjectURL(await reply.blob());
      const download = `kinestream-${model.epoch.clock(start).replaceAll(":", "")}.pt.trace.json.gz`;
      make("a", { href, download }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
      model.problem = "";
    } catch (error) {
      model.problem = `Nothing was downloaded: ${/** @type {Error} */ (error).message}`;
    }
    this.#changed("status");
  }
}
