// The latency of each annotation in view, and the way from its tail to one of them.

/** @import { Actions } from "./actions.js" */
/** @import { Model } from "./model.js" */
import { element, elided, fill, link, make } from "./dom.js";
import { count, duration } from "./format.js";
import { histogram } from "./histogram.js";

const NAMES_SHOWN = 8;

export class SpansPanel {
  /** Whose histogram is open. @type {string | null} */
  #name = null;
  #model;
  #actions;

  /** @param {Model} model @param {Actions} actions */
  constructor(model, actions) {
    this.#model = model;
    this.#actions = actions;
  }

  show() {
    const spans = (this.#model.summary?.spans ?? []).slice(0, NAMES_SHOWN);
    element("spans-section").hidden = !spans.length;
    const open = spans.find((one) => one.name === this.#name) ?? spans[0];
    fill(
      "spans",
      spans.map((one) => this.#row(one, one === open, spans)),
    );
    fill("latencies", open ? histogram(open.label, open.buckets ?? [], this.#actions) : []);
  }

  /** @param {SpanRow} span @param {boolean} isOpen @param {SpanRow[]} others */
  #row({ name, label, count: calls, p50_ns, p99_ns, max_ns, buckets = [] }, isOpen, others) {
    const choose = link(elided(label, others), () => ((this.#name = name), this.show()));
    choose.ariaPressed = `${isOpen}`;
    const [, , time, start, process] = buckets[buckets.length - 1];
    const longest = link(duration(max_ns), () => this.#actions.goToCall(process, start, time));
    longest.title = "Go to the longest";
    const cells = [choose, count(calls), duration(p50_ns), duration(p99_ns), longest];
    return make("tr", { title: name }, ...cells.map((cell) => make("td", {}, cell)));
  }
}
