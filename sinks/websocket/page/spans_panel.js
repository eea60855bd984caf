// The latency of each annotation in view, and the way from its tail to one of them.

/** @import { Actions } from "./actions.js" */
/** @import { Model } from "./model.js" */
import { element, elided, fill, link, make } from "./dom.js";
import { count, duration } from "./format.js";

const NAMES_SHOWN = 8;
const BARS = 24;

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
      spans.map((one) => this.#row(one, one === open)),
    );
    fill("latencies", open ? this.#histogram(open) : []);
  }

  /** @param {SpanBucket} bucket */
  #goTo([, , time, start, process]) {
    const end_ns = `${BigInt(start) + BigInt(time)}`;
    if (process !== null) this.#actions.goToSpan(process, start, end_ns);
  }

  /** @param {SpanTimes} span @param {boolean} isOpen */
  #row({ name, label, count: calls, p50_ns, p99_ns, max_ns, buckets }, isOpen) {
    const choose = link(elided(label), () => ((this.#name = name), this.show()));
    choose.ariaPressed = `${isOpen}`;
    const longest = link(duration(max_ns), () => this.#goTo(buckets[buckets.length - 1]));
    longest.title = "Go to the longest";
    const cells = [choose, count(calls), duration(p50_ns), duration(p99_ns), longest];
    return make("tr", { title: name }, ...cells.map((cell) => make("td", {}, cell)));
  }

  /** Both axes are logarithmic, so that a single slow one can be seen and hit. @param {SpanTimes} span */
  #histogram({ label, buckets }) {
    const places = buckets.map((one) => Math.log(Number(one[2]) + 1));
    const [lowest, width] = [places[0], places[places.length - 1] - places[0] || 1];
    /** @type {SpanBucket[][]} */
    const bars = Array.from({ length: BARS }, () => []);
    for (const [at, one] of buckets.entries())
      bars[Math.round(((places[at] - lowest) / width) * (BARS - 1))].push(one);
    const counts = bars.map((own) => own.reduce((sum, one) => sum + one[1], 0));
    const drawn = bars.map((own, at) => {
      const longest = own.at(-1);
      if (!longest) return make("i");
      const title = `${count(counts[at])} of up to ${duration(longest[2])}. Go to the longest.`;
      const bar = make("button", { title, ariaLabel: title, onclick: () => this.#goTo(longest) });
      const share = Math.log1p(counts[at]) / Math.log1p(Math.max(...counts));
      bar.style.setProperty("--share", `${100 * share}%`);
      return bar;
    });
    const [first, last] = [buckets[0], buckets[buckets.length - 1]].map((one) => duration(one[2]));
    return [
      make("div", { className: "histogram" }, ...drawn),
      make(
        "p",
        { className: "axis note" },
        make("span", {}, first),
        elided(label),
        make("span", {}, last),
      ),
    ];
  }
}
