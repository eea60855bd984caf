// Whether the job is healthy, and if not, what to fix first.

/** @import { Actions } from "./actions.js" */
/** @import { Model } from "./model.js" */
import { element, fill, link, make, note, show } from "./dom.js";
import { percent } from "./format.js";

const OF_ONE_PLACE = ["straggler", "stage_imbalance", "slow_link", "waiting_for_a_rank"];

export class FindingsPanel {
  /** The rule whose evidence is open; otherwise the first's is. @type {string | null} */
  #rule = null;
  #model;
  #actions;

  /** @param {Model} model @param {Actions} actions */
  constructor(model, actions) {
    this.#model = model;
    this.#actions = actions;
  }

  show() {
    const { summary, hang, allIncidents } = this.#model;
    const findings = summary?.findings ?? [];
    const open = findings.find((one) => one.rule === this.#rule) ?? findings[0];
    const isHealthy = !findings.length && !hang && !allIncidents.length;
    element("findings-section").hidden = !summary?.processes.length || Boolean(hang && !open);
    element("verdict").className = isHealthy ? "healthy" : "";
    const calm = isHealthy ? "No finding here, and no incident" : "No finding in this stretch";
    show("verdict", open ? "What to fix first" : calm);
    fill(
      "findings",
      findings.map((one) => this.#item(one, one === open)),
    );
  }

  /** @param {Finding} finding @param {boolean} isOpen */
  #item({ rule, title, share, at_most, gain, evidence, place, remedy, rank }, isOpen) {
    const choose = link(title, () => ((this.#rule = rule), this.show()));
    choose.ariaExpanded = `${isOpen}`;
    const saving = make(
      "span",
      { className: "note" },
      `${at_most ? "up to" : "about"} ${percent(share)}`,
    );
    const text = `${place}: ${evidence}.`;
    const seen = OF_ONE_PLACE.includes(rule)
      ? link(text, () => this.#actions.showRank(rank))
      : text;
    const details = [make("p", {}, seen), note(`A fix saves ${gain}. ${remedy}`)];
    return make("li", {}, make("div", {}, choose, saving), ...(isOpen ? details : []));
  }
}
