// Which stretch of time is in view, and where a time is on the screen.

import { clamp } from "./format.js";

export const GUTTER_PX = 170;
export const FOLLOW_SPAN_NS = 2e9;
const SHORTEST_NS = 10;
const SHORTEST_FOLLOWED_NS = 1e8;
const LONGEST_NS = 100 * 86400e9;
const EASING_MS = 90;

export class Camera {
  start = 0;
  span = FOLLOW_SPAN_NS;
  width = 1;
  following = true;
  /** What the agent holds. @type {Stretch | null} */
  held = null;
  /** What the store holds. @type {Stretch | null} */
  stored = null;
  #lead = 0;

  /** All that can be looked at. @returns {Stretch | null} */
  get reach() {
    const { held, stored } = this;
    if (!held || !stored) return held ?? stored;
    return { start: Math.min(held.start, stored.start), end: Math.max(held.end, stored.end) };
  }

  get end() {
    return this.start + this.span;
  }

  /** @param {number} time */
  x(time) {
    return GUTTER_PX + ((time - this.start) / this.span) * this.width;
  }

  /** @param {number} x */
  timeAt(x) {
    return this.start + ((x - GUTTER_PX) / this.width) * this.span;
  }

  /** Moves towards the present. Returns whether it moved. @param {number} elapsedMs */
  advance(elapsedMs) {
    if (!this.following || !this.held) return false;
    const [now, before] = [this.held.end, this.start];
    // News comes in bursts, and easing twice makes that an even motion.
    const ease = Math.abs(now - this.end) > this.span ? 1 : 1 - Math.exp(-elapsedMs / EASING_MS);
    this.#lead += (now - this.#lead) * ease;
    if (Math.abs(now - this.end) > this.span / this.width / 4)
      this.start += (this.#lead - this.end) * ease;
    return this.start !== before;
  }

  follow() {
    this.following = true;
    if (this.span < SHORTEST_FOLLOWED_NS) this.span = FOLLOW_SPAN_NS;
    this.#lead = this.end;
  }

  /** Pauses. Some of what is held always stays in view. @param {number} start @param {number} span */
  moveTo(start, span = this.span) {
    const { reach } = this;
    if (!reach) return;
    this.following = false;
    this.span = clamp(span, SHORTEST_NS, LONGEST_NS);
    this.start = clamp(start, reach.start - 0.9 * this.span, reach.end - 0.1 * this.span);
  }

  /** @param {Stretch} stretch @param {number} margin on each side, as a share of it */
  fit({ start, end }, margin = 0.15) {
    const span = Math.max((end - start) * (1 + 2 * margin), SHORTEST_NS);
    this.moveTo((start + end - span) / 2, span);
  }

  /** @param {number} px */
  pan(px) {
    this.moveTo(this.start + (px / this.width) * this.span);
  }

  /** Zooming out goes on following. @param {number} factor @param {number} x stays where it is */
  zoom(factor, x) {
    const longest = Math.max(2 * ((this.reach?.end ?? 0) - (this.reach?.start ?? 0)), 60e9);
    const span = clamp(this.span * factor, SHORTEST_NS, Math.min(longest, LONGEST_NS));
    if (this.following && factor > 1) [this.start, this.span] = [this.end - span, span];
    else this.moveTo(this.timeAt(x) - ((x - GUTTER_PX) / this.width) * span, span);
  }
}
