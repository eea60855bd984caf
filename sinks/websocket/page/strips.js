// Two ways back through what is in memory: the minimap, and the strip of step times.

/** @import { Actions } from "./actions.js" */
/** @import { Model } from "./model.js" */
import { GUTTER_PX } from "./camera.js";
import { Surface } from "./dom.js";
import { clamp, duration, percent, isLeftOut } from "./format.js";
import { busyShares, fitText, paintShares } from "./paint_lanes.js";
import { palette } from "./theme.js";
import { showTooltip } from "./tooltip.js";

const WIDEST_STEP_PX = 60;

/** @param {Context} context @param {number} height @param {string} title @param {string} note */
export function paintTitle(context, height, title, note) {
  context.fillStyle = palette.ink;
  fitText(context, title, 10, height / 2 - 6, GUTTER_PX - 14);
  context.fillStyle = palette.faint;
  fitText(context, note, 10, height / 2 + 7, GUTTER_PX - 14);
}

export class Minimap {
  #model;

  /** @param {Model} model @param {() => void} redraw */
  constructor(model, redraw) {
    this.#model = model;
    this.surface = new Surface("minimap", redraw);
    const { canvas } = this.surface;
    canvas.onpointerdown = canvas.onpointermove = (event) => {
      const { camera } = model;
      if (!(event.buttons & 1) || !camera.held) return;
      canvas.setPointerCapture(event.pointerId);
      const share = clamp((event.offsetX - GUTTER_PX) / (this.surface.width - GUTTER_PX), 0, 1);
      const { start, end } = camera.held;
      camera.moveTo(start + share * (end - start) - camera.span / 2);
      redraw();
    };
  }

  draw() {
    const { camera, outline, focus, incidents, epoch, status } = this.#model;
    this.surface.canvas.hidden = Boolean(this.#model.hello?.only_store);
    const context = this.surface.clear(palette.paper);
    const [{ held }, { height }, width] = [camera, this.surface, this.surface.width - GUTTER_PX];
    if (!held || width < 2) return;
    const x = (/** @type {number} */ time) =>
      GUTTER_PX + width * clamp((time - held.start) / (held.end - held.start || 1), 0, 1);
    const mark = (/** @type {Stretch} */ { start, end }, top = 0, tall = height) =>
      context.fillRect(
        Math.min(x(start), GUTTER_PX + width - 3),
        top,
        Math.max(x(end) - x(start), 3),
        tall,
      );
    const device = focus?.devices.at(0) ?? -1;
    const lanes = [...outline.lanes.values()].filter((lane) => lane.info.device === device);
    paintShares(context, busyShares(lanes, held, Math.ceil(width / 3)), width, height, height - 7);
    if (status?.forgotten_ns) {
      Object.assign(context, { fillStyle: palette.paper, globalAlpha: 0.45 });
      mark({ start: held.start, end: epoch.local(status.forgotten_ns) });
    }
    Object.assign(context, { fillStyle: palette.accent, globalAlpha: 0.25 });
    mark(camera);
    context.globalAlpha = 1;
    mark(camera, height - 2, 2);
    context.fillStyle = palette.alarm;
    const drops = outline.gaps.filter((gap) => !isLeftOut(gap));
    for (const one of [...drops, ...incidents.map((one) => epoch.stretch(one))])
      if (one.end >= held.start) mark(one, 0, 4);
    paintTitle(
      context,
      height,
      `${device < 0 ? "CPU" : "GPU"} busy`,
      `over ${duration(held.end - held.start)}`,
    );
  }
}

export class StepStrip {
  #model;

  /** @param {Model} model @param {Actions} actions @param {() => void} redraw */
  constructor(model, actions, redraw) {
    this.#model = model;
    this.surface = new Surface("steps", redraw);
    const { canvas } = this.surface;
    canvas.onclick = ({ offsetX }) => {
      const step = this.#at(offsetX);
      if (step) actions.show(step);
    };
    canvas.onpointermove = (event) => {
      const step = this.#at(event.offsetX);
      if (!step) return showTooltip([], event);
      const length = step.end - step.start;
      const lines = [`step ${step.number}`, `${duration(step.time)}${step.isSlow ? ", slow" : ""}`];
      if (Math.abs(step.time - length) > length / 20)
        lines.push(`as the GPU's pace; ${duration(length)} on the host`);
      if (step.busy !== null) lines.push(`GPU busy ${percent(this.#busyShare(step))}`);
      showTooltip(lines, event);
    };
    canvas.onpointerleave = (event) => showTooltip([], event);
  }

  get #pitch() {
    return Math.min((this.surface.width - GUTTER_PX) / this.#model.steps.length, WIDEST_STEP_PX);
  }

  /** @param {number} x @returns {Step | undefined} */
  #at(x) {
    return this.#model.steps[Math.floor((x - GUTTER_PX) / this.#pitch)];
  }

  /** @param {Step} step */
  #busyShare({ busy, time }) {
    return Math.min((busy ?? 0) / (time || 1) / (this.#model.focus?.devices.length || 1), 1);
  }

  draw() {
    const { steps, camera, summary } = this.#model;
    this.surface.canvas.hidden = !steps.length;
    if (!steps.length) return;
    const [context, { height }, pitch] = [
      this.surface.clear(palette.paper),
      this.surface,
      this.#pitch,
    ];
    const lengths = steps.map((step) => step.time).sort((a, b) => a - b);
    // One enormous step must not flatten the others.
    const tallest = Math.min(lengths[lengths.length - 1], 4 * lengths[lengths.length >> 1]) || 1;
    steps.forEach((step, at) => {
      const [x, width] = [GUTTER_PX + at * pitch, pitch > 3 ? pitch - 1 : pitch];
      const tall = Math.max(Math.min(step.time / tallest, 1) * (height - 6), 2);
      const isInView = step.end > camera.start && step.start < camera.end;
      context.fillStyle = step.isSlow ? palette.alarm : isInView ? palette.accent : palette.busy;
      context.globalAlpha = step.busy === null || step.isSlow ? 1 : 0.35;
      context.fillRect(x, height - tall, width, tall);
      context.globalAlpha = 1;
      context.fillRect(x, height, width, -tall * this.#busyShare(step));
    });
    // Of older steps only the slower are drawn, so their median is not that of the job.
    const median = summary?.processes.at(0)?.step_times.median_ns;
    paintTitle(context, height, "Steps", median ? `median ${duration(median)} in view` : "");
  }
}
