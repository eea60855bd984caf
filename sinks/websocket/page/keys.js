// The keyboard.

/** @import { Actions } from "./actions.js" */
/** @import { FlameGraph } from "./flame_graph.js" */
/** @import { Model } from "./model.js" */
/** @import { Search } from "./search.js" */
import { GUTTER_PX } from "./camera.js";
import { element } from "./dom.js";

// By position, as in Perfetto, so that they form a cross on any layout.
const HELD = ["KeyW", "KeyA", "KeyS", "KeyD"];
const ZOOM_PER_MS = 0.005;
const PAN_PX_PER_MS = 1.2;
const TAP_MS = 60;

export class Keys {
  /** @type {Set<string>} */
  #held = new Set();
  /** Pressed since the last frame. A tap may be over before the next. @type {Set<string>} */
  #tapped = new Set();
  #model;

  /** @param {Model} model @param {Actions} actions @param {FlameGraph} flameGraph @param {Search} search */
  constructor(model, actions, flameGraph, search) {
    this.#model = model;
    /** @type {Record<string, (event: KeyboardEvent) => void>} */
    const commands = {
      " ": () => actions.toggleFollowing(),
      "/": () => /** @type {HTMLInputElement} */ (element("search")).select(),
      "?": () => element("help").togglePopover(),
      f: () => actions.showSelection(false),
      l: () => actions.showSelection(true),
      g: () => flameGraph.toggle(),
      0: () => actions.showAll(),
      ",": () => actions.showStep(-1),
      ".": () => actions.showStep(1),
      m: () => actions.measure(),
      Enter: ({ shiftKey }) => search.step(shiftKey),
      Escape() {
        [model.measured, model.problem] = [null, ""];
        (actions.select(null), search.clear(), element("help").hidePopover());
      },
      ArrowLeft: () => actions.moveSelection(-1, 0),
      ArrowRight: () => actions.moveSelection(1, 0),
      ArrowUp: () => actions.moveSelection(0, -1),
      ArrowDown: () => actions.moveSelection(0, 1),
    };
    addEventListener("keydown", (event) => {
      const target = /** @type {HTMLElement} */ (event.target);
      if (event.ctrlKey || event.metaKey || event.altKey || target.matches("input, select")) return;
      if ([" ", "Enter"].includes(event.key) && target.matches("button, summary")) return;
      if (event.key.startsWith("Arrow") && target.closest("aside, #edge")) return;
      if (HELD.includes(event.code)) {
        if (!event.repeat) this.#tapped.add(event.code);
        this.#held.add(event.code);
      } else if (Object.hasOwn(commands, event.key)) commands[event.key](event);
      else return;
      event.preventDefault();
    });
    addEventListener("keyup", (event) => this.#held.delete(event.code));
    addEventListener("blur", () => this.#held.clear());
    // Or Space and Enter would press the button that was last clicked.
    addEventListener("click", ({ detail, target }) => {
      if (detail && target instanceof Element) target.closest("button")?.blur();
    });
  }

  /** Returns whether the camera moved. @param {number} elapsedMs @param {number | null} x */
  advance(elapsedMs, x) {
    const { camera } = this.#model;
    const [w, a, s, d] = HELD.map((code) =>
      this.#tapped.has(code) ? TAP_MS : this.#held.has(code) ? Math.min(elapsedMs, 100) : 0,
    );
    this.#tapped.clear();
    if (w !== s) camera.zoom(Math.exp((s - w) * ZOOM_PER_MS), x ?? GUTTER_PX + camera.width / 2);
    if (a !== d) camera.pan((d - a) * PAN_PX_PER_MS);
    return w !== s || a !== d;
  }
}
