// A double holds 104 days of nanoseconds, so the page counts from a recent moment of its own.

const FURTHEST_NS = 2 ** 51;

export class Epoch {
  #origin = 0n;

  /** Returns whether it moved, which spoils every time made so far. @param {Time} now */
  keepNear(now) {
    if (Math.abs(this.local(now)) < FURTHEST_NS) return false;
    this.#origin = BigInt(now);
    return true;
  }

  /** @param {Time} time */
  local(time) {
    return Number(BigInt(time) - this.#origin);
  }

  /** @param {{start_ns: Time, end_ns: Time}} own @returns {Stretch} */
  stretch({ start_ns, end_ns }) {
    return { start: this.local(start_ns), end: this.local(end_ns) };
  }

  /** @param {number} local */
  absolute(local) {
    return BigInt(Math.floor(local)) + this.#origin;
  }

  /** @param {number} local */
  date(local) {
    const moment = new Date(Number(this.absolute(local) / 10n ** 6n));
    return moment.toLocaleDateString("en-US", { month: "short", day: "numeric" });
  }

  /** The time of day, with as many decimals as tell times `stepNs` apart. @param {number} local */
  clock(local, stepNs = 1e9) {
    const ns = this.absolute(local);
    const fraction = ((ns % 10n ** 9n) + 10n ** 9n) % 10n ** 9n;
    const time = new Date(Number((ns - fraction) / 10n ** 6n)).toTimeString().slice(0, 8);
    const groups = Math.ceil((9 - Math.log10(stepNs)) / 3 - 1e-9);
    const digits = String(fraction).padStart(9, "0").match(/.../g) ?? [];
    return groups > 0 ? `${time}.${digits.slice(0, groups).join(" ")}` : time;
  }
}
