// Light or dark: the system's choice, until the user makes one.

import { element } from "./dom.js";

const COLOURS = ["paper", "panel", "ink", "faint", "line", "accent", "alarm", "busy", "found"];
const KEY = "kinestream-theme";

export const palette = /** @type {Palette} */ ({});

/** @param {() => void} onChange */
export function attachTheme(onChange) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const root = document.documentElement;
  const apply = () => {
    root.dataset.theme = localStorage.getItem(KEY) ?? (system.matches ? "dark" : "light");
    const style = getComputedStyle(root);
    for (const name of COLOURS)
      Object.assign(palette, { [name]: style.getPropertyValue(`--${name}`) });
    onChange();
  };
  element("theme").onclick = () => {
    const wantsDark = root.dataset.theme !== "dark";
    if (wantsDark === system.matches) localStorage.removeItem(KEY);
    else localStorage.setItem(KEY, wantsDark ? "dark" : "light");
    apply();
  };
  system.onchange = apply;
  apply();
}
