// Draws what lies over the lanes: the ruler, a measurement, hatched stretches and arrows.

/** @import { Camera } from "./camera.js" */
/** @import { Model } from "./model.js" */
import { GUTTER_PX } from "./camera.js";
import { clamp, duration } from "./format.js";
import { ROW_PX, RULER_PX } from "./layout.js";
import { fitText } from "./paint_lanes.js";
import { palette } from "./theme.js";

const TICK_PX = 110;
const LONG_STEPS_S = [15, 30, 60, 120, 300, 600, 1800, 3600, 10800, 21600, 86400, 604800];

/** Round times on the wall clock. @param {Model} model */
export function ticksOf({ camera, epoch }) {
  const least = Math.max((camera.span / camera.width) * TICK_PX, 1);
  const power = 10 ** Math.floor(Math.log10(least));
  const steps =
    least > 10e9 ? LONG_STEPS_S.map((s) => s * 1e9) : [1, 2, 5, 10].map((n) => n * power);
  const step = steps.find((step) => step >= least) ?? Math.ceil(least);
  const times = [];
  let time = Math.floor(camera.start) - Number(epoch.absolute(camera.start) % BigInt(step));
  for (; time <= camera.end; time += step) if (time >= camera.start) times.push(time);
  return { step, times };
}

/** @param {Context} context @param {Model} model @param {{step: number, times: number[]}} ticks */
export function paintRuler(context, { camera, epoch }, { step, times }) {
  context.fillStyle = palette.panel;
  context.fillRect(0, 0, GUTTER_PX + camera.width, RULER_PX);
  context.fillStyle = palette.faint;
  for (const time of times) {
    const clock = epoch.clock(time, step);
    const text = step >= 3600e9 ? `${epoch.date(time)} ${clock.slice(0, 5)}` : clock;
    context.fillRect(Math.round(camera.x(time)), RULER_PX - 16, 1, 16);
    context.fillText(step < 1e6 ? `…${text.slice(-7)}` : text, camera.x(time) + 4, RULER_PX / 2);
  }
  context.fillStyle = palette.ink;
  const day =
    camera.stored && !camera.following ? `${epoch.date(camera.start + camera.span / 20)} · ` : "";
  const where = step < 1e6 ? `${epoch.clock(camera.start, 1e6)} · ` : day;
  fitText(context, `${where}${duration(camera.span)}`, 10, RULER_PX / 2, GUTTER_PX - 14);
}

/** @param {Context} context @param {Camera} camera @param {Stretch} stretch */
function onScreen(context, camera, { start, end }) {
  const [x, to] = [start, end].map((time) =>
    clamp(camera.x(time), GUTTER_PX - 2, context.canvas.width),
  );
  return { x, width: to - x, isShown: end >= camera.start && start <= camera.end };
}

/** @param {Context} context @param {Camera} camera @param {Stretch} measured @param {number} height */
export function paintMeasure(context, camera, measured, height) {
  const { x, width, isShown } = onScreen(context, camera, measured);
  if (!isShown) return;
  context.fillStyle = palette.accent;
  context.globalAlpha = 0.12;
  context.fillRect(x, 0, width, height);
  context.globalAlpha = 1;
  for (const edge of [x, x + width]) context.fillRect(edge, 0, 1, height);
  const text = duration(measured.end - measured.start, 4);
  const room = context.measureText(text).width + 12;
  const left = clamp(x + (width - room) / 2, GUTTER_PX, GUTTER_PX + camera.width - room);
  context.fillRect(left, 3, room, RULER_PX - 6);
  context.fillStyle = palette.paper;
  context.fillText(text, left + 6, RULER_PX / 2);
}

/**
 * Marks a stretch in which what is drawn is not all that happened.
 * @param {Context} context @param {Camera} camera @param {Stretch} stretch
 * @param {{top: number, height: number, colour: string, text: string}} look
 */
export function paintHatch(context, camera, stretch, { top, height, colour, text }) {
  const { x, width, isShown } = onScreen(context, camera, stretch);
  if (!isShown) return;
  context.save();
  context.beginPath();
  context.rect(x, top, Math.max(width, 3), height);
  context.fillStyle = context.strokeStyle = colour;
  context.globalAlpha = width < 6 ? 0.8 : 0.08;
  context.fill();
  context.clip();
  context.beginPath();
  for (let at = x - height; at < x + width; at += 12) {
    context.moveTo(at, top + height);
    context.lineTo(at + height, top);
  }
  context.globalAlpha = 0.25;
  context.stroke();
  context.globalAlpha = 1;
  if (width > 60) fitText(context, text, x + 5, top + 10, width - 8);
  context.restore();
}

/** @param {Context} context @param {Camera} camera @param {Stretch} stretch @param {number} top @param {string} colour */
export function paintOutline(context, camera, stretch, top, colour) {
  const { x, width, isShown } = onScreen(context, camera, stretch);
  Object.assign(context, { strokeStyle: colour, lineWidth: 2 });
  if (isShown) context.strokeRect(x, top, Math.max(width, 1), ROW_PX - 1);
  context.lineWidth = 1;
}

/** @param {Context} context @param {Camera} camera @param {[number, number][]} ends a time and a y for each */
export function paintArrow(context, camera, ends) {
  // A canvas gives up on a line whose end is millions of pixels away.
  const [[x, y], [toX, toY]] = ends.map(([time, y]) => [clamp(camera.x(time), -4000, 12000), y]);
  const bend = Math.max(Math.abs(toX - x) / 2, 24);
  Object.assign(context, {
    strokeStyle: palette.accent,
    fillStyle: palette.accent,
    lineWidth: 1.5,
  });
  context.beginPath();
  context.moveTo(x, y);
  context.bezierCurveTo(x + bend, y, toX - bend, toY, toX - 5, toY);
  context.stroke();
  context.beginPath();
  context.arc(x, y, 2.5, 0, 2 * Math.PI);
  context.moveTo(toX, toY);
  context.lineTo(toX - 8, toY - 4);
  context.lineTo(toX - 8, toY + 4);
  context.fill();
  context.lineWidth = 1;
}
