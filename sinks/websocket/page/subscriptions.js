// Tells the agent what is on the screen, so that it sends no more than that.

/** @import { Connection } from "./connection.js" */
/** @import { Model } from "./model.js" */
/** @import { Timeline } from "./timeline.js" */

const VIEW_MS = 60;
const SUMMARY_MS = 250;
const MAX_PROCESSES = 32;
const MAX_PIXELS = 16_384;
const MAP_PIXELS = 1000;
const EASING_NS = 5e8; // a following camera is up to this far behind

export class Subscriptions {
  /** What was asked for while paused: the view, and a margin to pan into. @type {(Stretch & {span: number}) | null} */
  #loaded = null;
  #due = { view: 0, summary: 0 };
  #model;
  #timeline;
  #connection;

  /** @param {Model} model @param {Timeline} timeline @param {Connection} connection */
  constructor(model, timeline, connection) {
    this.#model = model;
    this.#timeline = timeline;
    this.#connection = connection;
  }

  /** @param {number} nowMs */
  update(nowMs) {
    const { camera, focus, measured, scenes, match, hello } = this.#model;
    if (hello?.has_store) this.#connection.keep("history", { type: "history" });
    if (!(camera.following ? camera.held && focus : camera.reach) || nowMs < this.#due.view) return;
    this.#due.view = nowMs + VIEW_MS;
    const near = new Set(this.#timeline.near.map((band) => band.process.key));
    const processes = document.hidden ? [] : [...near].slice(0, MAX_PROCESSES);
    for (const [key, scene] of scenes) if (!near.has(key)) scene.release();
    const stretch = this.#stretch();
    const pixels = Math.min(Math.ceil((camera.width * stretch.span_ns) / camera.span), MAX_PIXELS);
    this.#connection.keep("main", {
      type: "view",
      id: "main",
      ...stretch,
      pixels,
      processes,
      match: match.text,
      table: match.table,
    });

    const own = { processes: document.hidden || !focus ? [] : [focus.key] };
    if (camera.held) {
      const length = Math.min(camera.held.end - camera.held.start + 2, 2 ** 52);
      const map = { span_ns: 2 ** Math.ceil(Math.log2(length)), pixels: MAP_PIXELS };
      this.#connection.keep("map", { type: "view", id: "map", ...map, ...own });
    }
    if (nowMs < this.#due.summary) return;
    this.#due.summary = nowMs + SUMMARY_MS;
    const asked =
      measured || !camera.following
        ? this.#fixed(measured ?? camera)
        : { span_ns: Math.ceil(camera.span) };
    const { flame } = this.#model;
    this.#connection.keep("summary", { type: "summary", ...asked, ...own, flame });
  }

  /** @returns {{start_ns?: string, span_ns: number}} */
  #stretch() {
    const { following, start, end, span } = this.#model.camera;
    if (following) {
      this.#loaded = null;
      return { span_ns: Math.ceil(span + EASING_NS) };
    }
    if (this.#loaded?.span !== span || start < this.#loaded.start || end > this.#loaded.end)
      this.#loaded = { start: start - span / 2, end: end + span / 2, span };
    return this.#fixed(this.#loaded);
  }

  /** @param {Stretch} stretch */
  #fixed({ start, end }) {
    return {
      start_ns: `${this.#model.epoch.absolute(start)}`,
      span_ns: Math.max(Math.ceil(end - start), 1),
    };
  }
}
