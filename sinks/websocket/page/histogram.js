// The durations of one name's calls, as bars that each lead to their longest.

/** @import { Actions } from "./actions.js" */
import { elided, make } from "./dom.js";
import { count, duration } from "./format.js";

const BARS = 24;

/**
 * Both axes are logarithmic, so that a single slow call can be seen and hit.
 * @param {string} label @param {SpanBucket[]} buckets @param {Actions} actions
 */
export function histogram(label, buckets, actions) {
  // Old history has wider buckets, which overlap the fine ones.
  buckets = buckets.toSorted((a, b) => Number(a[2]) - Number(b[2]));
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
    const [, , time, start, process] = longest;
    const title = `${count(counts[at])} of up to ${duration(time)}. Go to the longest.`;
    const onclick = () => actions.goToCall(process, start, time);
    const bar = make("button", { title, ariaLabel: title, onclick });
    const share = Math.log1p(counts[at]) / Math.log1p(Math.max(...counts));
    bar.style.setProperty("--share", `${100 * share}%`);
    return bar;
  });
  const [first, last] = [buckets[0], buckets[buckets.length - 1]].map((one) => duration(one[2]));
  const axis = [make("span", {}, first), elided(label), make("span", {}, last)];
  return [
    make("div", { className: "histogram" }, ...drawn),
    make("p", { className: "axis note" }, ...axis),
  ];
}
