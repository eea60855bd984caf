// The heaviest kernels and ops of the stretch in view.

/** @import { Model } from "./model.js" */
import { element, elided, fill, link, make, show } from "./dom.js";
import { colourOf, count, duration, estimateNote } from "./format.js";

const REST = "other";
/** @type {[TableName, string][]} */
const TABS = [
  ["kernels", "Kernels"],
  ["ops", "GPU by op"],
  ["annotations", "By span"],
  ["cpu_ops", "CPU ops"],
];
/** @type {Record<string, (a: Counted, b: Counted) => number>} */
const ORDERS = {
  Name: (a, b) => a.label.localeCompare(b.label),
  Calls: (a, b) => b.count - a.count,
  Mean: (a, b) => b.total_ns / b.count - a.total_ns / a.count,
  Total: (a, b) => b.total_ns - a.total_ns,
};

export class TopTable {
  /** @type {TableName | null} */
  #tab = null;
  #column = "Total";
  #isReversed = false;
  #model;
  #onPick;

  /** @param {Model} model @param {(label: string) => void} onPick */
  constructor(model, onPick) {
    this.#model = model;
    this.#onPick = onPick;
    for (const [name, title] of TABS) {
      const onclick = () => ((this.#tab = name), this.show());
      element("tabs").append(make("button", { onclick, name }, title));
    }
    for (const column of Object.keys(ORDERS))
      element("columns").append(
        make(
          "th",
          {},
          link(column, () => this.#sortBy(column)),
        ),
      );
  }

  /** @param {string} column */
  #sortBy(column) {
    this.#isReversed = column === this.#column && !this.#isReversed;
    this.#column = column;
    this.show();
  }

  show() {
    const { summary } = this.#model;
    const tab = this.#tab ?? (summary?.kernels.length ? "kernels" : "cpu_ops");
    for (const button of element("tabs").querySelectorAll("button"))
      button.ariaPressed = `${button.name === tab}`;
    const direction = this.#isReversed === (this.#column === "Name") ? "descending" : "ascending";
    for (const cell of element("columns").children)
      cell.ariaSort = cell.textContent === this.#column ? direction : null;
    show("estimate", tab.endsWith("ops") ? estimateNote(summary?.op_coverage) : "");
    const totals = [...(summary?.[tab] ?? [])].sort(ORDERS[this.#column]);
    if (this.#isReversed) totals.reverse();
    totals.sort((a, b) => Number(a.name === REST) - Number(b.name === REST));
    fill(
      "top",
      totals.map((one) => this.#row(one)),
    );
  }

  /** @param {Counted} total */
  #row({ name, label, total_ns, count: calls }) {
    const cells = [
      name === REST ? "all others" : link(elided(label), () => this.#onPick(label)),
      count(calls),
      duration(total_ns / Math.max(calls, 1)),
      duration(total_ns),
    ];
    const row = make(
      "tr",
      { title: name.slice(0, 600) },
      ...cells.map((cell) => make("td", {}, cell)),
    );
    row.cells[0].style.borderLeftColor = colourOf(label);
    return row;
  }
}
