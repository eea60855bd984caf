// The text around the canvas. Names reach the page only through textContent.

import { colourOf, count, duration, shortName, valueText } from "./format.js";

const element = (id) => document.getElementById(id);

function show(id, text) {
  element(id).hidden = !text;
  if (text && element(id).textContent !== text) element(id).textContent = text;
}

export function showHeader({ state, status, process, following }) {
  show("state", state);
  show("follow", following ? "Pause" : "Follow");
  const why = process?.gpu_status;
  show("notice", why && why !== "on" ? `No GPU activity: ${why}.` : "");
  if (!status) return;
  element("simulated").hidden = !(status.simulated || process?.simulated);
  const parts = [`${count(status.activities)} activities`];
  if (status.gpu_work)
    parts.push(`${((100 * status.linked) / status.gpu_work).toFixed(1)}% of GPU work linked`);
  if (why === "on") parts.push(`GPU lag ${duration(Number(process.gpu_lag_ns))}`);
  show("counts", parts.join(" · "));
  const dropped = status.dropped.reduce((sum, drop) => sum + Number(drop.count), 0);
  show("dropped", dropped ? `${count(dropped)} dropped` : "");
  element("dropped").title = status.dropped
    .map((d) => `${d.stage}, ${d.reason}: ${count(d.count)}`)
    .join("\n");
}

function totalsInView(store, view) {
  const totals = { kernel: new Map(), cpu_op: new Map() };
  for (const { lanes } of store.groups.values()) {
    for (const row of [...lanes.values()].flatMap((lane) => lane.rows)) {
      for (let at = row.firstAfter(view.start); row.spans[at]?.start < view.end; at++) {
        const { kind, name, op, start, end } = row.spans[at];
        if (!totals[kind]) continue;
        if (!totals[kind].has(name)) totals[kind].set(name, { name, op, calls: 0, ns: 0 });
        const total = totals[kind].get(name);
        total.calls++;
        total.ns += end - start;
      }
    }
  }
  return Object.values(totals).flatMap((map) =>
    [...map.values()].sort((a, b) => b.ns - a.ns).slice(0, 15),
  );
}

export function showTop(store, view) {
  const rows = totalsInView(store, view).map(({ name, op, calls, ns }) => {
    const row = document.createElement("tr");
    for (const text of [shortName(name), count(calls), duration(ns)])
      row.insertCell().textContent = text;
    row.title = op ? `${name}\nfrom ${op}` : name;
    row.cells[0].style.borderLeftColor = colourOf(name);
    return row;
  });
  element("top").replaceChildren(...rows);
}

export function showTooltip(span, x, y) {
  if (!span) return show("tooltip", "");
  const time = duration(span.end - span.start);
  const lines = [
    span.name.slice(0, 600),
    `${span.category} · ${span.open ? `open for ${time}` : time}`,
  ];
  if (span.op) lines.push(`op: ${span.op}`);
  if (span.annotation) lines.push(`annotation: ${span.annotation}`);
  if (span.launch !== null)
    lines.push(`launch delay: ${duration(Math.max(span.start - span.launch, 0))}`);
  for (const [key, value] of Object.entries(span.metadata))
    lines.push(`${key}: ${valueText(value).slice(0, 200)}`);
  show("tooltip", lines.join("\n"));
  const { style, offsetWidth, offsetHeight } = element("tooltip");
  style.left = `${Math.max(Math.min(x + 14, innerWidth - offsetWidth - 8), 0)}px`;
  style.top = `${Math.max(Math.min(y + 14, innerHeight - offsetHeight - 8), 0)}px`;
}
