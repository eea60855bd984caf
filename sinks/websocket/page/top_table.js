// The heaviest kernels and ops of the stretch in view.

/** @import { Actions } from "./actions.js" */
/** @import { Model } from "./model.js" */
/** @import { Search } from "./search.js" */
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
  Longest: (a, b) => (b.max_ns ?? 0) - (a.max_ns ?? 0),
  Total: (a, b) => b.total_ns - a.total_ns,
};

export class TopTable {
  /** @type {TableName | null} */
  #tab = null;
  #column = "Total";
  #isReversed = false;
  #model;
  #actions;
  #search;

  /** @param {Model} model @param {Actions} actions @param {Search} search */
  constructor(model, actions, search) {
    this.#model = model;
    this.#actions = actions;
    this.#search = search;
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
      totals.map((one) => this.#row(tab, one, totals)),
    );
  }

  /** @param {TableName} table @param {Counted} total @param {Counted[]} others */
  #row(table, total, others) {
    const { name, label, total_ns, count: calls, max_ns, max_start_ns } = total;
    const { match, summary } = this.#model;
    const choose = link(elided(label, others), () => this.#search.pickRow(table, total));
    choose.ariaPressed = `${match.table === table && match.text === (name && label)}`;
    const process = summary?.processes[0].key ?? null;
    const longest = link(duration(max_ns ?? 0, 4), () =>
      this.#actions.goToCall(process, max_start_ns ?? 0, max_ns ?? 0),
    );
    longest.disabled = !max_start_ns;
    longest.title = "Go to the longest";
    const cells = [
      name === REST ? "all others" : choose,
      count(calls),
      duration(total_ns / Math.max(calls, 1)),
      max_ns === undefined ? "" : longest,
      duration(total_ns),
    ];
    const row = make(
      "tr",
      { title: name.slice(0, 600) },
      ...cells.map((cell) => make("td", {}, cell)),
    );
    row.style.borderLeftColor = colourOf(label);
    return row;
  }
}
