// The pointer, the wheel and fingers on the timeline.

/** @import { Actions } from "./actions.js" */
/** @import { Model } from "./model.js" */
/** @import { Timeline } from "./timeline.js" */
import { GUTTER_PX } from "./camera.js";
import { clamp } from "./format.js";
import { RULER_PX } from "./layout.js";
import { describe, showTooltip } from "./tooltip.js";

const CLICK_PX = 4;
const LINE_PX = 16;

export class Gestures {
  /** Where the pointer is, for the keys to zoom at. @type {number | null} */
  x = null;
  /** @type {Map<number, {x: number, y: number}>} */
  #pointers = new Map();
  /** @type {{x: number, y: number, hasMoved: boolean, measuresFrom: number | null} | null} */
  #press = null;
  #model;
  #timeline;
  #actions;
  #changed;

  /** @param {Model} model @param {Timeline} timeline @param {Actions} actions @param {(what: string) => void} changed */
  constructor(model, timeline, actions, changed) {
    this.#model = model;
    this.#timeline = timeline;
    this.#actions = actions;
    this.#changed = changed;
    const { canvas } = timeline.surface;
    canvas.onpointerdown = (event) => this.#down(event);
    canvas.onpointermove = (event) => this.#move(event);
    canvas.onpointerup = canvas.onpointercancel = (event) => this.#up(event);
    canvas.onpointerleave = (event) => ((this.x = null), showTooltip([], event));
    canvas.ondblclick = () => actions.showSelection(false);
    canvas.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
  }

  /** @param {PointerEvent} event */
  #down({ button, pointerId, shiftKey, offsetX: x, offsetY: y }) {
    if (button) return;
    this.#timeline.surface.canvas.setPointerCapture(pointerId);
    this.#pointers.set(pointerId, { x, y });
    const measuresFrom = shiftKey || y < RULER_PX ? this.#model.camera.timeAt(x) : null;
    this.#press = { x, y, hasMoved: this.#pointers.size > 1, measuresFrom };
  }

  /** @param {PointerEvent} event */
  #move(event) {
    const [{ offsetX: x, offsetY: y }, model, press] = [event, this.#model, this.#press];
    const [{ camera }, before] = [model, this.#pointers.get(event.pointerId)];
    this.x = x > GUTTER_PX ? x : null;
    showTooltip(press ? [] : describe(model, this.#timeline.at(x, y)), event);
    if (!press || !before) return;
    press.hasMoved ||= Math.hypot(x - press.x, y - press.y) > CLICK_PX;
    if (!press.hasMoved) return;
    const other = [...this.#pointers.values()].find((one) => one !== before);
    if (other) {
      const apart = (/** @type {{x: number, y: number}} */ one) =>
        Math.max(Math.hypot(one.x - other.x, one.y - other.y), 1);
      camera.zoom(apart(before) / apart({ x, y }), other.x);
    } else if (press.measuresFrom !== null) {
      camera.moveTo(camera.start);
      const times = [press.measuresFrom, camera.timeAt(x)].map(Math.round);
      model.measured = { start: Math.min(...times), end: Math.max(...times) };
    } else {
      camera.pan(before.x - x);
      this.#timeline.scroller.scrollTop += before.y - y;
    }
    this.#pointers.set(event.pointerId, { x, y });
    this.#changed("camera");
  }

  /** @param {PointerEvent} event */
  #up({ pointerId, type, offsetX, offsetY }) {
    const isClick = type === "pointerup" && this.#press?.hasMoved === false;
    this.#pointers.delete(pointerId);
    if (!this.#pointers.size) this.#press = null;
    if (!isClick) return;
    const hit = this.#timeline.at(offsetX, offsetY);
    this.#model.measured = null;
    if (!hit?.item || hit.lane.info.sort === "counter") this.#actions.select(null);
    else if (hit.item.count > 1) this.#actions.show(hit.item, 2);
    else this.#actions.selectItem(hit.band, hit.item);
  }

  /** Over the lanes' names it scrolls. A touchpad's pinch comes with ctrlKey. @param {WheelEvent} event */
  #wheel(event) {
    if (event.offsetX < GUTTER_PX && !event.ctrlKey) return;
    event.preventDefault();
    const [dx, dy] = [event.deltaX, event.deltaY].map(
      (delta) => delta * (event.deltaMode ? LINE_PX : 1),
    );
    const { camera } = this.#model;
    if (event.shiftKey) this.#timeline.scroller.scrollTop += dx + dy;
    else if (Math.abs(dx) > Math.abs(dy)) camera.pan(dx);
    else camera.zoom(Math.exp(clamp(dy * (event.ctrlKey ? 0.012 : 0.003), -1, 1)), event.offsetX);
    showTooltip([], event);
    this.#changed("camera");
  }
}
