// The frame of the side panel: its width, and keeping it still under a press.

import { element } from "./dom.js";
import { clamp } from "./format.js";

const NARROWEST_PX = 260;
const KEY_PX = 40;

export class SidePanel {
  /** A click is lost if its button is replaced or moved between press and release. */
  isPressed = false;
  #panel = element("side");

  constructor() {
    this.#panel.addEventListener("pointerdown", () => (this.isPressed = true));
    for (const type of ["pointerup", "pointercancel", "blur", "contextmenu"])
      addEventListener(type, () => setTimeout(() => (this.isPressed = false)));
    const edge = element("edge");
    edge.onpointerdown = (event) => (
      event.preventDefault(),
      edge.setPointerCapture(event.pointerId)
    );
    edge.onpointermove = ({ pointerId, clientX }) => {
      if (edge.hasPointerCapture(pointerId)) this.#resize(innerWidth - clientX);
    };
    edge.onkeydown = ({ key }) => {
      const more = { ArrowLeft: KEY_PX, ArrowRight: -KEY_PX }[key];
      if (more) this.#resize(this.#panel.offsetWidth + more);
    };
  }

  /** @param {number} px */
  #resize(px) {
    this.#panel.style.setProperty("--width", `${clamp(px, NARROWEST_PX, 0.7 * innerWidth)}px`);
  }
}
