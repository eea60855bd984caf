// Where each group and lane is, from the top.

/** @import { Lane } from "./lane.js" */
/** @import { Model } from "./model.js" */
/** @import { Scene } from "./scene.js" */
import { processTitle } from "./format.js";

export const RULER_PX = 24;
export const ROW_PX = 17;
const HEADER_PX = 21;
const COUNTER_PX = 30;
const SORTS = ["annotations", "work", "other", "marks", "counter"];

/**
 * A group's header, which stands for its lanes while it is closed, or a lane.
 * @typedef {object} Band
 * @property {number} top
 * @property {number} height
 * @property {ShownProcess} process
 * @property {Scene | undefined} scene
 * @property {Lane[]} lanes
 * @property {Group | null} group
 *
 * @typedef {{id: string, title: string, note: string, level: number, isOpen: boolean}} Group
 */

/** Its own threads first, the main one at their head, each over its stacks, and counters last. @param {number} ownPid */
function inOrder(ownPid) {
  /** @param {Lane} lane */
  const key = ({ info: { sort, pid, tid: own, name, stack_of: tid = own } }) =>
    [
      sort === "counter",
      pid !== ownPid,
      pid,
      name !== "steps",
      tid !== pid,
      tid < 0,
      tid,
      own,
      SORTS.indexOf(sort),
    ].map(Number);
  return (/** @type {Lane} */ a, /** @type {Lane} */ b) => {
    const other = key(b);
    return (
      key(a)
        .map((own, at) => own - other[at])
        .find(Boolean) ?? a.info.name.localeCompare(b.info.name)
    );
  };
}

export class Layout {
  /** @type {Band[]} */
  bands = [];
  height = 0;
  /** What the user has opened or closed. @type {Map<string, boolean>} */
  choices = new Map();

  /** @param {Model} model */
  update({ processes, scenes }) {
    [this.bands, this.height] = [[], RULER_PX];
    const isCrowded = processes.filter((one) => !one.helper && one.devices.length).length > 2;
    for (const process of processes) {
      const scene = scenes.get(process.key);
      const lanes = [...(scene?.lanes.values() ?? [])].sort(inOrder(process.pid));
      const on = (/** @type {number} */ device) =>
        lanes.filter((one) => one.info.device === device);
      const state = process.ended ? " · ended" : "";
      const note = `pid ${process.pid} · ${process.host}${process.job && ` · job ${process.job}`}${state}`;
      const own = {
        id: `${process.key}`,
        title: processTitle(process),
        note,
        level: Number(process.helper),
      };
      const shown = on(process.devices.at(0) ?? -1);
      if (!this.#header(process, scene, shown, own, !process.helper)) continue;
      for (const device of [...process.devices, -1]) {
        const title = device < 0 ? "CPU" : `GPU ${device}`;
        const group = { id: `${process.key}/${device}`, title, note: "", level: 1 };
        const isOpen = device >= 0 || !isCrowded;
        if (process.devices.length && !this.#header(process, scene, on(device), group, isOpen))
          continue;
        for (const lane of on(device)) {
          lane.stack(scene?.cell ?? 1);
          const height = lane.info.sort === "counter" ? COUNTER_PX : lane.rows * ROW_PX + 3;
          this.#add({ height, process, scene, lanes: [lane], group: null });
        }
      }
    }
  }

  /**
   * Returns whether the group is open.
   * @param {ShownProcess} process @param {Scene | undefined} scene @param {Lane[]} lanes
   * @param {Omit<Group, "isOpen">} group @param {boolean} usually
   */
  #header(process, scene, lanes, group, usually) {
    const isOpen = this.choices.get(group.id) ?? usually;
    const own = { process, scene, lanes: isOpen ? [] : lanes, group: { ...group, isOpen } };
    this.#add({ height: HEADER_PX, ...own });
    return isOpen;
  }

  /** @param {Omit<Band, "top">} band */
  #add(band) {
    this.bands.push({ ...band, top: this.height });
    this.height += band.height;
  }

  /** @param {number} top @param {number} bottom */
  between(top, bottom) {
    return this.bands.filter((band) => band.top + band.height > top && band.top <= bottom);
  }

  /** A lane's band, or the closed group that hides it. @param {ShownPlace} place */
  find({ process, lane }) {
    const own = this.bands.filter((band) => band.process.key === process);
    return own.find((band) => band.lanes.some((one) => one.info.lane === lane));
  }
}
