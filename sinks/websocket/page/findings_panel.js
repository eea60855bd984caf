// Whether the job is healthy, and if not, what to fix first.

/** @import { Actions } from "./actions.js" */
/** @import { Model } from "./model.js" */
import { element, fill, link, make, note, show } from "./dom.js";
import { duration, percent } from "./format.js";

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
  #item({ rule, title, saving_ns, share, evidence, place, remedy, rank }, isOpen) {
    const choose = link(title, () => ((this.#rule = rule), this.show()));
    choose.ariaExpanded = `${isOpen}`;
    const saving = make("span", { className: "note" }, `up to ${percent(share)}`);
    saving.title = `Fixing it could save up to ${duration(saving_ns)} of this stretch`;
    const seen =
      rule === "straggler"
        ? link(evidence, () => this.#actions.showRank(rank))
        : `${place}: ${evidence}.`;
    const details = [make("p", {}, seen), note(remedy)];
    return make("li", {}, make("div", {}, choose, saving), ...(isOpen ? details : []));
  }
}
