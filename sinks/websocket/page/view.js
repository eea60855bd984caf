// The visible stretch of time, and the mouse and keys that move it.

import { GUTTER_PX } from "./timeline.js";

const SHORTEST_NS = 20;
const LONGEST_NS = 600e9;

export class View {
  end = 0;
  spanNs = 2e9;
  scrollPx = 0;
  following = true;
  /** Whether the user has chosen a zoom. Until then, the view fits a short history. */
  zoomed = false;

  get start() {
    return this.end - this.spanNs;
  }

  /** Glides towards the newest activity, which arrives in jumps. Returns whether it moved. */
  follow({ earliest, latest }) {
    if (!this.following || latest < earliest) return false;
    if (!this.zoomed) this.spanNs = Math.min(Math.max(latest - earliest, 1e3), 2e9);
    const behind = latest - this.end;
    const near = Math.abs(behind) < this.spanNs / 1000 || Math.abs(behind) > this.spanNs;
    this.end = near ? latest : this.end + Math.round(behind / 8);
    return behind !== 0;
  }

  zoom(factor, share) {
    const spanNs = Math.min(Math.max(this.spanNs * factor, SHORTEST_NS), LONGEST_NS);
    this.end += (spanNs - this.spanNs) * (1 - share);
    this.spanNs = spanNs;
    this.zoomed = true;
  }
}

export function attachControls(view, timeline, hasEnded, changed) {
  const { canvas } = timeline;
  const scroll = (byPx) => {
    view.scrollPx = Math.max(
      Math.min(view.scrollPx + byPx, timeline.contentPx - canvas.clientHeight),
      0,
    );
  };
  canvas.addEventListener(
    "wheel",
    (event) => {
      event.preventDefault();
      if (event.offsetX < GUTTER_PX) {
        scroll(event.deltaY);
      } else {
        view.following &&= !hasEnded();
        const share = view.following ? 1 : (event.offsetX - GUTTER_PX) / timeline.widthPx;
        view.zoom(Math.exp(event.deltaY / 400), share);
      }
      changed();
    },
    { passive: false },
  );
  canvas.addEventListener("pointerdown", (event) => canvas.setPointerCapture(event.pointerId));
  canvas.addEventListener("pointermove", (event) => {
    if (!canvas.hasPointerCapture(event.pointerId)) return;
    view.following = false;
    view.end -= (event.movementX * view.spanNs) / timeline.widthPx;
    scroll(-event.movementY);
    changed();
  });
  const toggle = () => {
    view.following = !view.following;
    changed();
  };
  document.getElementById("follow").addEventListener("click", toggle);
  addEventListener("keydown", (event) => {
    if (event.code === "Space" && event.target === document.body) toggle();
  });
  addEventListener("resize", changed);
}
