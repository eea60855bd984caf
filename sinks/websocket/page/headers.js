// The groups' headers are real buttons over the canvas, so that the keyboard reaches them.

/** @import { Band, Layout } from "./layout.js" */
import { element, make } from "./dom.js";
import { RULER_PX } from "./layout.js";

export class Headers {
  /** @type {Map<string, HTMLButtonElement>} */
  #buttons = new Map();
  #layout;
  #onToggle;

  /** @param {Layout} layout @param {() => void} onToggle */
  constructor(layout, onToggle) {
    this.#layout = layout;
    this.#onToggle = onToggle;
  }

  /** @param {Band[]} bands those near the screen @param {number} scrolled */
  update(bands, scrolled) {
    element("groups").style.clipPath = `inset(${scrolled + RULER_PX}px 0 0)`;
    const before = this.#buttons;
    this.#buttons = new Map();
    /** @type {HTMLElement | null} */
    let previous = null;
    for (const { group, top } of bands) {
      if (!group) continue;
      const button = before.get(group.id) ?? this.#make(group.id, group.level);
      if (previous && !button.isConnected) previous.after(button);
      else if (!button.isConnected) element("groups").prepend(button);
      if (button.textContent !== group.title) button.textContent = group.title;
      button.title = `${group.title} ${group.note}`;
      button.ariaExpanded = String(group.isOpen);
      button.style.top = `${top}px`;
      before.delete(group.id);
      this.#buttons.set(group.id, (previous = button));
    }
    for (const button of before.values()) button.remove();
  }

  /** @param {string} id @param {number} level */
  #make(id, level) {
    const button = make("button", { className: `group level-${level}` });
    button.onclick = () => {
      this.#layout.choices.set(id, button.ariaExpanded !== "true");
      this.#onToggle();
    };
    return button;
  }
}
