// The main canvas: what is drawn where, and what is under the pointer.

/** @import { Band } from "./layout.js" */
/** @import { Model } from "./model.js" */
import { GUTTER_PX } from "./camera.js";
import { Surface, element } from "./dom.js";
import { isLeftOut, lost } from "./format.js";
import { Headers } from "./headers.js";
import { firstEndingFrom } from "./lane.js";
import { Layout, ROW_PX, RULER_PX } from "./layout.js";
import { busyShares, fitText, paintCounter, paintShares, paintSpans } from "./paint_lanes.js";
import {
  paintArrow,
  paintHatch,
  paintMeasure,
  paintOutline,
  paintRuler,
  ticksOf,
} from "./paint_marks.js";
import { palette } from "./theme.js";

const REACH_PX = 3;
const MARGIN_PX = 100;
const SUFFIXES = { annotations: "spans", work: "", other: "other", marks: "marks", counter: "" };

export class Timeline {
  layout = new Layout();
  scroller = element("scroller");
  isLaidOut = false;
  /** The bands on the screen or close to it. @type {Band[]} */
  near = [];
  #scrolled = 0;
  #model;
  #headers;

  /** @param {Model} model @param {() => void} redraw */
  constructor(model, redraw) {
    this.#model = model;
    this.surface = new Surface("timeline", redraw);
    this.#headers = new Headers(this.layout, () => ((this.isLaidOut = false), redraw()));
    this.scroller.onscroll = redraw;
  }

  draw() {
    const [model, { surface, layout }] = [this.#model, this];
    const { camera } = model;
    this.#scrolled = this.scroller.scrollTop;
    camera.width = Math.max(surface.width - GUTTER_PX, 1);
    this.layOut();
    this.near = layout.between(
      this.#scrolled - MARGIN_PX,
      this.#scrolled + surface.height + MARGIN_PX,
    );
    this.#headers.update(this.near, this.#scrolled);
    const context = surface.clear(palette.paper);
    if (!camera.reach || (camera.following && !camera.held)) return;
    const ticks = ticksOf(model);
    context.fillStyle = palette.line;
    for (const time of ticks.times)
      context.fillRect(Math.round(camera.x(time)), 0, 1, surface.height);
    for (const band of this.near) this.#paintBand(context, band);
    this.#paintMissing(context);
    this.#paintSelection(context);
    for (const band of this.near) this.#paintName(context, band);
    paintRuler(context, model, ticks);
    if (model.measured) paintMeasure(context, camera, model.measured, surface.height);
  }

  layOut() {
    if (this.isLaidOut) return;
    this.layout.update(this.#model);
    element("groups").style.height = `${this.layout.height + RULER_PX}px`;
    this.isLaidOut = true;
  }

  /** @param {Context} context @param {Band} band */
  #paintBand(context, { top, height, scene, lanes, group }) {
    const { camera, isSearching } = this.#model;
    const [y, reached] = [top - this.#scrolled, scene?.reached ?? 0];
    if (group) {
      context.fillStyle = group.level ? palette.paper : palette.panel;
      context.fillRect(0, y, this.surface.width, height);
      context.fillStyle = palette.line;
      context.fillRect(0, y, this.surface.width, 1);
      context.fillStyle = palette.faint;
      const shares = busyShares(lanes, camera, lanes.length && Math.ceil(camera.width / 2));
      if (lanes.length) paintShares(context, shares, camera.width, y + height - 2, height - 6);
      else context.fillText(group.note, GUTTER_PX + 4, y + height / 2 + 1);
    } else if (lanes[0].info.sort === "counter")
      paintCounter(context, camera, lanes[0], y + 2, height - 5, reached);
    else paintSpans(context, camera, lanes[0], y + 1, reached, isSearching);
  }

  /** @param {Context} context @param {Band} band */
  #paintName(context, { top, height, lanes, group }) {
    const y = top - this.#scrolled;
    context.fillStyle = group?.level === 0 ? palette.panel : palette.paper;
    context.fillRect(0, y + Number(Boolean(group)), GUTTER_PX, height);
    context.fillStyle = palette.line;
    context.fillRect(GUTTER_PX - 1, y, 1, height);
    if (group) return;
    const { name, sort } = lanes[0].info;
    const suffix = SUFFIXES[sort];
    const room = GUTTER_PX - 27 - (suffix ? context.measureText(suffix).width + 6 : 0);
    context.fillStyle = suffix ? palette.faint : palette.ink;
    // Kineto's form hides the part that tells threads apart.
    fitText(
      context,
      name.replace(/^thread (\d+) \((.+)\)$/, "$2 $1"),
      22,
      y + 1 + ROW_PX / 2,
      room,
    );
    context.fillText(suffix, 28 + room, y + 1 + ROW_PX / 2);
  }

  /** Dropped data, and GPU work that CUPTI has not handed over yet. @param {Context} context */
  #paintMissing(context) {
    const { camera, status } = this.#model;
    for (const process of new Set(this.near.map((band) => band.process))) {
      const own = this.near.filter((band) => band.process === process);
      const onGpu = own.filter(({ lanes: [lane], group }) => !group && lane.info.device >= 0);
      const scene = own[0].scene;
      for (const gap of scene?.gaps ?? []) {
        const look = isLeftOut(gap)
          ? { colour: palette.faint, text: "left out by plan" }
          : { colour: palette.alarm, text: `${lost(gap)} dropped (${gap.reason})` };
        paintHatch(context, camera, gap, { ...this.#extent(own), ...look });
      }
      for (const stretch of this.#withoutActivities(process)) {
        const middle = (stretch.start + stretch.end) / 2;
        if (scene?.gaps.some((gap) => isLeftOut(gap) && gap.start < middle && middle < gap.end))
          continue;
        const lanes = this.#extent(own.slice(Number(own.length > 1)));
        const look = { ...lanes, colour: palette.faint, text: "only steps are left" };
        paintHatch(context, camera, stretch, look);
      }
      if (!onGpu.length || process.ended || !status?.gpu_lag_ns || !camera.held) continue;
      const { end } = camera.held;
      const latest = onGpu.map(({ lanes: [{ info, items }] }) =>
        info.sort === "work" ? (items.at(-1)?.end ?? -Infinity) : -Infinity,
      );
      const pending = { start: Math.max(end - Number(status.gpu_lag_ns), ...latest), end };
      const look = { ...this.#extent(onGpu), colour: palette.faint, text: "not delivered yet" };
      if (pending.start < end) paintHatch(context, camera, pending, look);
    }
  }

  /** Where the store has given up a process's exact activities, beside some that it has kept. @param {ShownProcess} process */
  #withoutActivities({ key }) {
    const { details, epoch, camera } = this.#model;
    const own = details.find((one) => one.process === key && one.detail === "partly_exact");
    const kept = own?.exact?.flat().map((time) => epoch.local(time)) ?? [];
    const edges = kept.length ? [camera.start, ...kept, camera.end] : [];
    return edges.flatMap((start, at) =>
      at % 2 || start >= edges[at + 1] ? [] : [{ start, end: edges[at + 1] }],
    );
  }

  /** @param {Band[]} bands */
  #extent(bands) {
    const [first, last] = [bands[0], bands[bands.length - 1]];
    return { top: first.top - this.#scrolled, height: last.top + last.height - first.top };
  }

  /** The top of an activity's row, from the top of all lanes. @param {ShownPlace} place */
  topOf(place) {
    const band = this.layout.find(place);
    if (!band || band.group) return band ? band.top + 2 : null;
    return band.top + 1 + band.lanes[0].depthOf(this.#model.epoch.stretch(place)) * ROW_PX;
  }

  /** From each launch, or the op if the launch is not shown, to its work. */
  get arrows() {
    const { selection } = this.#model;
    if (!selection?.activity) return [];
    const { activity, launch, op, work = [] } = selection;
    const pairs = [[launch ?? op, activity], ...work.map((one) => [activity, one])];
    return pairs.flatMap(([from, to]) =>
      from && to && to.launch_ns !== null && to.lane !== from.lane
        ? [{ from, to, at: to.launch_ns }]
        : [],
    );
  }

  /** @param {Context} context */
  #paintSelection(context) {
    const { selection, camera, epoch } = this.#model;
    if (!selection) return;
    const { activity, place, launch, op, work = [] } = selection;
    /** @type {Map<ShownPlace, number>} */
    const tops = new Map();
    for (const one of [...work, launch, op, activity ?? place]) {
      const top = one ? this.topOf(one) : null;
      if (!one || top === null) continue;
      tops.set(one, top - this.#scrolled);
      const colour = one === (activity ?? place) ? palette.ink : palette.accent;
      if (work.length < 32 || colour === palette.ink)
        paintOutline(context, camera, epoch.stretch(one), top - this.#scrolled, colour);
    }
    context.globalAlpha = work.length < 32 ? 1 : 0.35;
    for (const { from, to, at } of this.arrows) {
      const [fromY, toY] = [from, to].map((one) => (tops.get(one) ?? NaN) + ROW_PX / 2);
      paintArrow(context, camera, [
        [epoch.local(at), fromY],
        [epoch.local(to.start_ns), toY],
      ]);
    }
    context.globalAlpha = 1;
  }

  /** @param {number} x @param {number} y on the canvas */
  at(x, y) {
    const { camera } = this.#model;
    const [band] = this.layout.between(y + this.#scrolled, y + this.#scrolled);
    if (!band || band.group || x < GUTTER_PX || y < RULER_PX) return null;
    const [[lane], time] = [band.lanes, camera.timeAt(x)];
    const gap = band.scene?.gaps.find((gap) => gap.start <= time && time <= gap.end);
    if (lane.info.sort === "counter")
      return { band, lane, gap, item: lane.items[firstEndingFrom(lane.items, time) - 1] ?? null };
    const { item, distance } = lane.nearest(
      time,
      Math.floor((y + this.#scrolled - band.top) / ROW_PX),
    );
    const isClose = distance <= (REACH_PX * camera.span) / camera.width;
    return { band, lane, gap, item: isClose ? item : null };
  }

  /** Opens what hides a place, and scrolls to it. Returns whether its lane is known. @param {ShownPlace} place */
  reveal(place) {
    const lane = this.#model.scenes.get(place.process)?.lanes.get(place.lane);
    this.layout.choices.set(`${place.process}`, true);
    if (lane) this.layout.choices.set(`${place.process}/${lane.info.device}`, true);
    this.isLaidOut = false;
    this.layOut();
    const header = this.layout.bands.find((band) => band.process.key === place.process);
    const top = this.topOf(place) ?? header?.top ?? 0;
    const { scrollTop, clientHeight } = this.scroller;
    // Of a whole process, it is the lanes under its header that are wanted.
    if (!place.lane) this.scroller.scrollTop = top - RULER_PX;
    else if (top < scrollTop + RULER_PX || top > scrollTop + clientHeight - 2 * ROW_PX)
      this.scroller.scrollTop = top - clientHeight / 3;
    return Boolean(lane);
  }
}
