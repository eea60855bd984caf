// The heaviest names of the stretch in view, in each table that the agent lists.

/** @import { Actions } from "./actions.js" */
/** @import { Model } from "./model.js" */
/** @import { Search } from "./search.js" */
import { element, elided, fill, link, make, show } from "./dom.js";
import { colourOf, count, duration, estimateNote } from "./format.js";

const REST = "other";
/** @type {Record<string, (a: NameRow, b: NameRow) => number>} */
const ORDERS = {
  Name: (a, b) => a.label.localeCompare(b.label),
  Calls: (a, b) => b.count - a.count,
  Mean: (a, b) => Number(b.total_ns) / b.count - Number(a.total_ns) / a.count,
  Longest: (a, b) => Number(b.max_ns ?? 0) - Number(a.max_ns ?? 0),
  Total: (a, b) => Number(b.total_ns) - Number(a.total_ns),
};

export class TopTable {
  /** The name of the table that the user has chosen. */
  #tab = "";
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
    for (const column of Object.keys(ORDERS))
      element("columns").append(
        make(
          "th",
          {},
          link(column, () => this.#sortBy(column)),
        ),
      );
  }

  makeTabs() {
    const tabs = (this.#model.hello?.tables ?? []).map(({ name, tab, heading }) => {
      const onclick = () => ((this.#tab = name), this.show());
      return make("button", { onclick, name, title: heading }, tab);
    });
    fill("tabs", tabs);
  }

  /** @param {ListedTable} table @returns {NameRow[]} */
  #rowsOf({ name }) {
    return Reflect.get(this.#model.summary ?? {}, name) ?? [];
  }

  /** @param {string} column */
  #sortBy(column) {
    this.#isReversed = column === this.#column && !this.#isReversed;
    this.#column = column;
    this.show();
  }

  show() {
    const { summary, hello } = this.#model;
    const table =
      hello?.tables.find(({ name }) => name === this.#tab) ??
      hello?.tables.find((table) => this.#rowsOf(table).length) ??
      hello?.tables.at(0);
    if (!table) return;
    for (const button of element("tabs").querySelectorAll("button"))
      button.ariaPressed = `${button.name === table.name}`;
    const direction = this.#isReversed === (this.#column === "Name") ? "descending" : "ascending";
    for (const cell of element("columns").children)
      cell.ariaSort = cell.textContent === this.#column ? direction : null;
    show("estimate", table.has_estimates ? estimateNote(summary?.op_coverage) : "");
    const totals = this.#rowsOf(table).toSorted(ORDERS[this.#column]);
    if (this.#isReversed) totals.reverse();
    totals.sort((a, b) => Number(a.name === REST) - Number(b.name === REST));
    fill(
      "top",
      totals.map((total) => this.#row(table, total, totals)),
    );
  }

  /** @param {ListedTable} table @param {NameRow} total @param {NameRow[]} others */
  #row(table, total, others) {
    const { name, label, total_ns, count: calls, max_ns, max_start_ns } = total;
    const { match, summary } = this.#model;
    const choose = link(elided(label, others), () => this.#search.pickRow(table.name, total));
    choose.ariaPressed = `${match.table === table.name && match.text === (name && label)}`;
    const process = summary?.processes[0].key ?? null;
    const longest = link(duration(max_ns ?? 0, 4), () =>
      this.#actions.goToCall(process, max_start_ns ?? 0, max_ns ?? 0),
    );
    longest.disabled = !max_start_ns;
    longest.title = "Go to the longest";
    const cells = [
      name === REST ? "all others" : table.is_searchable ? choose : elided(label, others),
      count(calls),
      duration(Number(total_ns) / Math.max(calls, 1)),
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
