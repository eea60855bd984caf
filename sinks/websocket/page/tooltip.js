// What the pointer is over.

/** @import { Model } from "./model.js" */
/** @import { Timeline } from "./timeline.js" */
import { element, show } from "./dom.js";
import { clamp, count, duration, isLeftOut, lost } from "./format.js";

/** @param {string[]} lines @param {MouseEvent} event */
export function showTooltip(lines, { clientX, clientY }) {
  show("tooltip", lines.join("\n"));
  if (!lines.length) return;
  const { style, offsetWidth, offsetHeight } = element("tooltip");
  style.left = `${clamp(clientX + 14, 0, innerWidth - offsetWidth - 8)}px`;
  style.top = `${clamp(clientY + 14, 0, innerHeight - offsetHeight - 8)}px`;
}

/** @param {Loss} gap */
const gapText = (gap) =>
  isLeftOut(gap)
    ? "activities here were left out by plan: see --write-mb-per-s"
    : `${lost(gap)} dropped around here: ${gap.stage}, ${gap.reason}`;

/** @param {Model} model @param {ReturnType<Timeline["at"]>} hit */
export function describe({ hello, status, epoch, camera, elsewhere }, hit) {
  if (!hit) return [];
  const { item, lane, gap, band } = hit;
  const lines = gap ? [gapText(gap)] : [];
  if (!item) return lines;
  if (lane.info.sort === "counter") return [lane.info.name, count(item.value), ...lines];
  const length = duration(
    Math.min(item.end, Math.max(band.scene?.reached ?? 0, item.start)) - item.start,
  );
  if (item.count > 1) {
    const isOld =
      !camera.stored && status?.forgotten_ns && item.end < epoch.local(status.forgotten_ns);
    return [
      `${count(item.count)} activities in ${length}`,
      `longest: ${item.label}`,
      isOld ? `This is older than the exact history. ${elsewhere}` : "click to zoom in",
      ...lines,
    ];
  }
  const time = item.end === Infinity ? `open for ${length}` : duration(item.end - item.start);
  return [
    item.label,
    `${hello?.kinds[item.kind]} · ${time}`,
    ...(item.op ? [`op: ${item.op}`] : []),
    ...lines,
  ];
}
