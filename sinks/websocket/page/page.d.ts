// The page's own types. `make lint` generates those of the messages from ../messages.py.

/** Names that hold the text, or with a table, the calls in the row that has it as its label. */
type Match = Pick<FoundMessage, "text" | "table">;

type Handlers = { [Type in keyof Messages]: (message: Messages[Type]) => void };

/** On the page, times are nanoseconds since its own origin. */
interface Stretch {
  start: number;
  end: number;
}

interface Item extends Stretch {
  kind: number;
  label: string;
  op: string;
  count: number;
  value: number;
  depth: number;
}

interface Step extends Stretch {
  number: number;
  busy: number | null;
  isSlow: boolean;
  /** Its pace on the GPU where the host runs ahead, and otherwise its length. */
  time: number;
}

type Colour = "paper" | "panel" | "ink" | "faint" | "line" | "accent" | "alarm" | "busy" | "found";
type Palette = Record<Colour, string>;
type Context = CanvasRenderingContext2D;
