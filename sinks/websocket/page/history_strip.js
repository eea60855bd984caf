// The whole run, from the store: step time, GPU busy time and incidents.

/** @import { Actions } from "./actions.js" */
/** @import { Model } from "./model.js" */
import { GUTTER_PX } from "./camera.js";
import { Surface } from "./dom.js";
import { clamp, duration, percent } from "./format.js";
import { paintTitle } from "./strips.js";
import { palette } from "./theme.js";
import { showTooltip } from "./tooltip.js";

const REACH_PX = 5;
const MARK_PX = 7;
const CLICKED_SHARE = 1 / 50; // of the run, which a click shows

export class HistoryStrip {
  /** Where a drag began, and where it is. @type {[number, number] | null} */
  #drag = null;
  #model;

  /** @param {Model} model @param {Actions} actions @param {() => void} redraw */
  constructor(model, actions, redraw) {
    this.#model = model;
    this.surface = new Surface("history", redraw);
    const { canvas } = this.surface;
    canvas.onpointerdown = ({ pointerId, offsetX }) => {
      canvas.setPointerCapture(pointerId);
      this.#drag = [offsetX, offsetX];
    };
    canvas.onpointermove = (event) => {
      if (this.#drag) ((this.#drag[1] = event.offsetX), redraw());
      showTooltip(this.#describe(event.offsetX), event);
    };
    canvas.onpointerleave = (event) => showTooltip([], event);
    canvas.onpointercancel = () => (this.#drag = null);
    canvas.onpointerup = ({ offsetX }) => {
      const [from, { run, camera }] = [this.#drag?.[0] ?? offsetX, model];
      const [start, end] = [from, offsetX].map((x) => this.#timeAt(x)).sort((a, b) => a - b);
      const incident = this.#incidentAt(offsetX);
      this.#drag = null;
      if (!run) return;
      const half = Math.min(camera.span, CLICKED_SHARE * (run.end - run.start)) / 2;
      if (Math.abs(from - offsetX) > REACH_PX) actions.show({ start, end }, 0);
      else if (incident) actions.showIncident(incident);
      else actions.show({ start: end - half, end: end + half }, 0);
    };
  }

  /** @param {number} time */
  x(time) {
    const { start, end } = this.#model.run ?? { start: 0, end: 1 };
    const share = clamp((time - start) / (end - start || 1), 0, 1);
    return GUTTER_PX + (this.surface.width - GUTTER_PX) * share;
  }

  /** @param {number} x */
  #timeAt(x) {
    const { start, end } = this.#model.run ?? { start: 0, end: 1 };
    return start + (end - start) * clamp((x - GUTTER_PX) / (this.surface.width - GUTTER_PX), 0, 1);
  }

  /** The longest one there. @param {number} x */
  #incidentAt(x) {
    const { allIncidents, epoch, run } = this.#model;
    const length = (/** @type {ShownIncident} */ one) => Number(one.end_ns) - Number(one.start_ns);
    const near = allIncidents.filter((one) => {
      const { start, end } = epoch.stretch(one);
      const isInRun = run && end >= run.start && start <= run.end;
      return isInRun && this.x(start) - REACH_PX <= x && x <= this.x(end) + REACH_PX;
    });
    return near.sort((a, b) => length(b) - length(a)).at(0);
  }

  /** @param {number} x */
  #describe(x) {
    const [{ history, epoch }, time] = [this.#model, this.#timeAt(x)];
    const cell = history?.trend.find((one) => epoch.local(one.end_ns) >= time);
    const lines = [`${epoch.date(time)} ${epoch.clock(time)}`];
    if (cell?.mean_step_ns && epoch.local(cell.start_ns) <= time)
      lines.push(
        `steps of ${duration(cell.mean_step_ns)}, at most ${duration(cell.max_step_ns ?? 0)}`,
      );
    if (cell && cell.busy !== null && epoch.local(cell.start_ns) <= time)
      lines.push(`GPU busy ${percent(cell.busy)}`);
    return x < GUTTER_PX ? [] : [...lines, this.#incidentAt(x)?.text ?? "drag to zoom in"];
  }

  draw() {
    const { history, run, camera, epoch, allIncidents } = this.#model;
    this.surface.canvas.hidden = !history;
    if (!history || !run) return;
    const [context, { height, width }] = [this.surface.clear(palette.paper), this.surface];
    const tall = height - MARK_PX - 3;
    const mark = (/** @type {Stretch} */ { start, end }, top = 0, size = height) => {
      const x = Math.min(this.x(start), width - 3);
      context.fillRect(x, top, Math.max(this.x(end) - x, 3), size);
    };
    const cells = history.trend.map((one) => ({ ...one, ...epoch.stretch(one) }));
    Object.assign(context, { fillStyle: palette.busy, globalAlpha: 0.6 });
    context.beginPath();
    for (const { start, end, busy } of cells)
      context.rect(this.x(start), height, this.x(end) - this.x(start), -tall * (busy ?? 0));
    context.fill();

    const times = cells
      .flatMap((one) => one.mean_step_ns ?? [])
      .map(Number)
      .sort((a, b) => a - b);
    const median = times[times.length >> 1] ?? 0;
    // The usual step is at half the height or lower, and one enormous step flattens nothing.
    const top = clamp(times.at(-1) ?? 1, 2 * median, 4 * median);
    Object.assign(context, { strokeStyle: palette.ink, globalAlpha: 1, lineWidth: 1.25 });
    context.beginPath();
    for (const { start, end, mean_step_ns } of cells) {
      if (mean_step_ns === null) continue;
      const y = height - tall * Math.min(Number(mean_step_ns) / top, 1);
      context.lineTo(this.x(start), y);
      context.lineTo(this.x(end), y);
    }
    context.stroke();

    Object.assign(context, { fillStyle: palette.accent, globalAlpha: 0.2 });
    if (camera.end >= run.start && camera.start <= run.end) mark(camera);
    if (this.#drag) context.fillRect(this.#drag[0], 0, this.#drag[1] - this.#drag[0], height);
    Object.assign(context, { fillStyle: palette.alarm, globalAlpha: 1 });
    for (const one of allIncidents.map((one) => epoch.stretch(one)))
      if (one.end >= run.start && one.start <= run.end) mark(one, 0, MARK_PX);
    const steps = median ? `steps of ${duration(median)}, ` : "";
    paintTitle(
      context,
      height,
      `Run ${history.run}, ${duration(run.end - run.start)}`,
      `${steps}busy time`,
    );
  }
}
