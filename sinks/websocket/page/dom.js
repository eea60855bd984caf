// Builds elements. Text reaches the page only as text nodes, so no name can become markup.

const HEAD_LETTERS = 8; // that are always shown

/** @param {string} id */
export const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 */
export function make(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Hidden when the text is empty. @param {string} id @param {string} text */
export function show(id, text) {
  const own = element(id);
  own.hidden = !text;
  if (own.textContent !== text) own.textContent = text;
}

/** @param {string} text */
export const note = (text) => make("p", { className: "note" }, text);

/** @param {Node | string} text @param {() => void} onclick */
export const link = (text, onclick) => make("button", { className: "link", onclick }, text);

/** @param {string} one @param {string} other */
function sharedLength(one, other) {
  let at = 0;
  while (at < one.length && one[at] === other[at]) at++;
  return at;
}

/**
 * Gives way first in what it shares with the most similar of the others, and then at its end.
 * @param {string} label @param {{label: string}[]} others
 */
export function elided(label, others = []) {
  const bare = (/** @type {string} */ text) => text.replace(/#[0-9a-f]{8}$/, "");
  const rivals = others.map((one) => one.label).filter((one) => one !== label);
  const text = rivals.some((one) => bare(one) === bare(label)) ? label : bare(label);
  const shared = Math.max(0, ...rivals.map((one) => sharedLength(text, one)));
  const wordStart = text.slice(0, shared).search(/[\p{L}\p{N}]{0,12}$/u);
  const cut = wordStart > HEAD_LETTERS ? wordStart : 0;
  const parts = [text.slice(0, cut), text.slice(cut)].filter(Boolean);
  return make("span", { className: "elided" }, ...parts.map((part) => make("span", {}, part)));
}

/** @param {[string, Node | string][]} pairs */
export const facts = (pairs) =>
  make("dl", {}, ...pairs.flatMap(([key, value]) => [make("dt", {}, key), make("dd", {}, value)]));

/** Keeps the keyboard's place among the buttons. @param {string} id @param {Node[]} children */
export function fill(id, children) {
  const own = element(id);
  const buttons = () => /** @type {Element[]} */ ([...own.querySelectorAll("button")]);
  const at = buttons().indexOf(document.activeElement ?? own);
  own.replaceChildren(...children);
  /** @type {HTMLElement | undefined} */ (buttons()[at])?.focus({ preventScroll: true });
}

/**
 * A choice among numbered things, hidden unless there are several.
 * @param {string} id @param {HTMLOptionElement[]} options @param {number | undefined} chosen
 */
export function offer(id, options, chosen) {
  const select = /** @type {HTMLSelectElement} */ (element(id));
  // Replacing them would disturb a list that is open.
  const isSame = options.every((option, at) => option.isEqualNode(select[at] ?? null));
  if (!isSame || options.length !== select.length) select.replaceChildren(...options);
  select.hidden = options.length < 2;
  select.value = `${chosen}`;
}

/** A canvas that is drawn in CSS pixels. */
export class Surface {
  width = 1;
  height = 1;

  /** @param {string} id @param {() => void} onResize */
  constructor(id, onResize) {
    this.canvas = /** @type {HTMLCanvasElement} */ (element(id));
    this.context = /** @type {Context} */ (this.canvas.getContext("2d", { alpha: false }));
    new ResizeObserver(([{ contentRect }]) => {
      this.width = Math.max(contentRect.width, 1);
      this.height = Math.max(contentRect.height, 1);
      onResize();
    }).observe(this.canvas);
  }

  /** @param {string} colour */
  clear(colour) {
    const { canvas, context } = this;
    const [width, height] = [this.width, this.height].map((px) =>
      Math.round(px * devicePixelRatio),
    );
    if (canvas.width !== width || canvas.height !== height)
      Object.assign(canvas, { width, height });
    context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    context.font = "11px system-ui, sans-serif";
    context.textBaseline = "middle";
    context.fillStyle = colour;
    context.fillRect(0, 0, this.width, this.height);
    return context;
  }
}
