// Numbers and names as the page shows them.

const UNITS = [
  [60e9, "min"],
  [1e9, "s"],
  [1e6, "ms"],
  [1e3, "µs"],
];

export function duration(ns) {
  const [size, unit] = UNITS.find(([size]) => Math.abs(ns) >= size) ?? [1, "ns"];
  return `${Number((ns / size).toPrecision(3))} ${unit}`;
}

export const count = (number) => number.toLocaleString("en-US");

export const shortName = (name) =>
  name
    .replace(/^void /, "")
    .replace(/^at::native::/, "")
    .slice(0, 160);

/** The same colour for a name in every run. */
export function colourOf(name) {
  let hash = 0;
  for (let at = 0; at < name.length; at++) hash = Math.imul(hash ^ name.charCodeAt(at), 0x01000193);
  return `hsl(${(hash >>> 8) % 360} 58% ${68 + ((hash >>> 20) % 10)}%)`;
}

export function valueText(value) {
  if (Array.isArray(value)) return `[${value.map(valueText).join(", ")}]`;
  if (value === null || typeof value !== "object") return String(value);
  return `{${Object.entries(value)
    .map(([key, item]) => `${key}: ${valueText(item)}`)
    .join(", ")}}`;
}
