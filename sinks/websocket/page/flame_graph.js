// The stacks of the stretch in view, with each frame under its caller.

/** @import { Model } from "./model.js" */
import { element, show, Surface } from "./dom.js";
import { colourOf, duration, linesStretch, percent } from "./format.js";
import { ROW_PX } from "./layout.js";
import { fitText, LABEL_INK, NARROWEST_LABEL_PX } from "./paint_lanes.js";
import { palette } from "./theme.js";

export class FlameGraph {
  /** Where each frame is drawn. @type {{frame: FlameFrame, path: string, x: number, width: number}[]} */
  boxes = [];
  /** The frame that fills the width, by its callers' labels and its own. */
  #zoomed = "";
  #weight = /** @type {HTMLSelectElement} */ (element("flame-weight"));
  #model;
  #onChange;

  /** @param {Model} model @param {() => void} onChange */
  constructor(model, onChange) {
    this.#model = model;
    this.#onChange = onChange;
    this.surface = new Surface("flame", onChange);
    const { canvas } = this.surface;
    element("flame-toggle").onclick = () => this.toggle();
    this.#weight.onchange = () => ((model.flame = this.#weight.value), this.#weight.blur());
    canvas.onmousemove = (event) => (canvas.title = this.#describe(this.#boxAt(event)?.frame));
    canvas.onclick = (event) => {
      const path = this.#boxAt(event)?.path ?? "";
      this.#zoomed = path === this.#zoomed ? "" : path;
      onChange();
    };
  }

  toggle() {
    const isOpen = !this.#model.flame;
    this.#model.flame = isOpen ? this.#weight.value : "";
    element("flame-section").hidden = !isOpen;
    element("flame-toggle").ariaPressed = String(isOpen);
    this.#onChange();
  }

  /** @param {MouseEvent} event */
  #boxAt({ offsetX, offsetY }) {
    const depth = Math.floor(offsetY / ROW_PX);
    return this.boxes.find(
      ({ frame, x, width }) => frame.depth === depth && x <= offsetX && offsetX < x + width,
    );
  }

  /** @param {FlameFrame | undefined} frame */
  #describe(frame) {
    if (!frame) return "";
    const share = percent(
      Number(frame.total_ns) / Number(this.#model.summary?.flame?.total_ns || 1),
    );
    return `${frame.label}\n${frame.file}\nabout ${duration(frame.total_ns)}, ${share}`;
  }

  /** @param {Flame | undefined} flame */
  #title(flame) {
    const [own] = this.#model.summary?.processes ?? [];
    if (!flame) return "Loading the stacks…";
    if (!flame.frames.length) return "No Python stacks in this stretch";
    const idle = own?.devices.length ? "GPU idle time" : "the main thread's time";
    const what = flame.weight === "wall" ? "wall time, over all sampled threads" : idle;
    const part = flame.whole ? "" : "; summaries have only the lines";
    const when = linesStretch(own?.lines_ns, this.#model.epoch);
    return `About ${duration(flame.total_ns)} of ${what}${when}${part}`;
  }

  /** @param {Flame} flame */
  #place({ frames, total_ns }) {
    /** @type {string[]} */
    const callers = [];
    const placed = frames.map((frame) => {
      callers.length = frame.depth;
      callers.push(frame.label);
      return { frame, path: callers.join("\n") };
    });
    const root = placed.find((one) => one.path === this.#zoomed)?.frame;
    const [from, whole] = [Number(root?.offset_ns ?? 0), Number(root?.total_ns ?? total_ns)];
    const x = (/** @type {number} */ ns) =>
      Math.min(Math.max((ns - from) / whole, 0), 1) * this.surface.width;
    return placed
      .map((one) => {
        const start = Number(one.frame.offset_ns);
        return { ...one, x: x(start), width: x(start + Number(one.frame.total_ns)) - x(start) };
      })
      .filter((one) => one.width > 0);
  }

  draw() {
    if (!this.#model.flame) return;
    const flame = this.#model.summary?.flame;
    show("flame-title", this.#title(flame));
    this.boxes = flame ? this.#place(flame) : [];
    const rows = Math.max(0, ...this.boxes.map((one) => one.frame.depth)) + 1;
    this.surface.canvas.style.height = `${rows * ROW_PX}px`;
    const context = this.surface.clear(palette.paper);
    for (const { frame, x, width } of this.boxes) {
      const y = frame.depth * ROW_PX;
      // The user's own frames stand out from the libraries'.
      context.fillStyle = frame.user ? colourOf(frame.label) : palette.line;
      context.fillRect(x, y, Math.max(width - 1, 1), ROW_PX - 1);
      context.fillStyle = frame.user ? LABEL_INK : palette.ink;
      if (width >= NARROWEST_LABEL_PX)
        fitText(context, frame.label, x + 4, y + ROW_PX / 2, width - 7);
    }
  }
}
