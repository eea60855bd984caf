// Numbers and names as the page shows them.

/** @type {[number, string][]} */
const UNITS = [
  [3600e9, "h"],
  [60e9, "min"],
  [1e9, "s"],
  [1e6, "ms"],
  [1e3, "µs"],
];
const WHOLE = new Intl.NumberFormat("en-US");
const COMPACT = new Intl.NumberFormat("en-US", {
  notation: "compact",
  maximumSignificantDigits: 3,
});

/** @param {Time} time */
export function duration(time, digits = 3) {
  const ns = Number(time);
  const [size, unit] = UNITS.find(([size]) => Math.abs(ns) >= size) ?? [1, "ns"];
  return `${Number((ns / size).toPrecision(digits))} ${unit}`;
}

/** @param {number} number */
export const count = (number) => WHOLE.format(number);

/** A count of 0 is a loss that could not be counted. @param {{ count: number }} drop */
export const lost = (drop) => (drop.count ? count(drop.count) : "an unknown number");

/** @param {number} number */
export const compact = (number) => COMPACT.format(number).replace("B", "G");

/** @param {number} share */
export function percent(share) {
  const isNearAnEnd = (share > 0 && share < 0.095) || (share > 0.99 && share < 1);
  return `${(100 * share).toFixed(Number(isNearAnEnd))}%`;
}

/** Empty if nothing is an estimate. @param {number | undefined} coverage */
export const estimateNote = (coverage) =>
  coverage === undefined
    ? ""
    : `Times by op are estimates. Ops were observed in ${percent(coverage)} of this time.`;

/** @param {number} value @param {number} least @param {number} most */
export const clamp = (value, least, most) => Math.max(Math.min(value, most), least);

/** @type {Map<string, string>} */
const colours = new Map();

/** The same for a name in every run. Numbered names, such as steps, share one. @param {string} name */
export function colourOf(name) {
  let colour = colours.get(name);
  if (colour) return colour;
  let hash = 0;
  for (const letter of name.replace(/^(ProfilerStep)#\d+$/, "$1"))
    hash = Math.imul(hash ^ letter.charCodeAt(0), 0x01000193);
  hash = Math.imul(hash ^ (hash >>> 15), 0x85ebca6b); // or names that end alike look alike
  if (colours.size > 8192) colours.clear();
  colours.set(name, (colour = `hsl(${(hash >>> 8) % 360} 52% ${66 + ((hash >>> 20) % 10)}%)`));
  return colour;
}

/** @param {unknown} value */
export const valueText = (value) =>
  typeof value === "string" ? value : JSON.stringify(value).replaceAll(/,(?=[\d[])/g, ", ");

/** With its job, if the others are of more than one. @param {ProcessInfo} process @param {ProcessInfo[]} others */
export function processTitle({ helper, world_size, rank, name, pid, job }, others = []) {
  const own = name || `process ${pid}`;
  const prefix = job && others.some((one) => !one.helper && one.job !== job) ? `${job}: ` : "";
  if (helper) return `${prefix}${own} (helper)`;
  return prefix + ((world_size ?? 0) > 1 || rank ? `rank ${rank}` : own);
}

/** Ends a heading. @param {[Time, Time] | undefined} stretch @param {import("./epoch.js").Epoch} epoch */
export function linesStretch(stretch, epoch) {
  if (!stretch) return "";
  const [start, end] = [epoch.local(stretch[0]), epoch.local(stretch[1])];
  return `, in the ${duration(end - start, 2)} up to ${epoch.clock(end)}`;
}

/** By plan, to keep the files within their budget, which is no drop. @param {Loss} gap */
export const isLeftOut = (gap) => gap.reason === "left_out";
