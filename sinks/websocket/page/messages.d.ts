// The messages of /view, as docs/protocol.md describes them, and what the page makes of them.

/** Nanoseconds since 1970: a decimal string if a double cannot hold it. */
type Time = number | string;

interface Place {
  process: number;
  lane: string;
  start_ns: Time;
  end_ns: Time;
}

interface Placed extends Place {
  kind: string;
  label: string;
  launch_ns: Time | null;
}

interface ProcessInfo {
  key: number;
  pid: number;
  host: string;
  name: string;
  rank: number;
  world_size: number | null;
  helper: boolean;
  simulated: boolean;
  job: string;
}

interface ShownProcess extends ProcessInfo {
  devices: number[];
  ended: boolean;
  gpu_status: string;
}

interface Drop {
  stage: string;
  reason: string;
  /** 0 if they could not be counted. Then it always has a period. */
  count: number;
  start_ns?: Time;
  end_ns?: Time;
}

interface JobInfo {
  job: string;
  ranks: number;
  matched: number;
  inferred: number;
  in_step: boolean;
  lacks_sequence: boolean;
  has_suspect?: boolean;
  waited_ns: [number, Time][];
  stragglers: { rank: number; text: string }[];
}

interface Incident {
  type: string;
  process: number;
  rank: number;
  start_ns: Time;
  end_ns: Time;
  text: string;
  details?: { metadata?: Record<string, unknown> };
}

interface Status {
  ended: boolean;
  paused: boolean;
  simulated: boolean;
  first_ns: Time | null;
  now_ns: Time | null;
  forgotten_ns: Time | null;
  activities: number;
  gpu_work: number;
  linked: number;
  unobserved: number;
  costs: { process: number; overhead: number; op_coverage: number }[];
  dropped: Drop[];
  lag_ns: number;
  gpu_lag_ns: number;
  hangs: Incident[];
  stuck: { process: number; rank: number; line: string | null }[];
  jobs: JobInfo[];
  cpu_share: number | null;
  memory_bytes: number;
}

interface Total {
  name: string;
  label: string;
  total_ns: number;
}

interface Cause extends Total {
  cause: string;
}

interface Counted extends Total {
  count: number;
  /** The longest call, where that is known. */
  max_ns?: number;
  max_start_ns?: Time | null;
}

type TableName = "kernels" | "ops" | "annotations" | "cpu_ops";

/** Names that hold the text, or with a table, the calls in the row that has it as its label. */
interface Match {
  text: string;
  table: TableName | "";
}

interface PythonFrame {
  function: string;
  file: string;
  line: number;
  label: string;
  user: boolean;
}

interface Line extends PythonFrame {
  innermost: PythonFrame | null;
  total_ns: number;
}

interface Flame {
  weight: string;
  /** False if only lines are left of the stacks. */
  whole: boolean;
  total_ns: number;
  frames: (PythonFrame & { depth: number; offset_ns: number; total_ns: number })[];
}

interface DeviceSummary {
  lines: Line[];
  device: number;
  split_ns: Record<string, number>;
  unknown_ns: number;
  idle_ns: Record<string, number>;
  idle: Cause[];
  classes: Counted[];
  mean_launch_delay_ns: number | null;
}

/** Its upper bound, its count, and the duration, the start and the process of its longest. */
type Bucket = [Time, number, Time, Time, number | null];

interface SpanTimes extends Counted {
  p50_ns: number;
  p99_ns: number;
  max_ns: number;
  buckets: Bucket[];
}

interface Finding {
  rule: string;
  title: string;
  saving_ns: number;
  share: number;
  evidence: string;
  place: string;
  remedy: string;
  rank: number;
}

interface Summary extends Record<TableName, Counted[]> {
  findings: Finding[];
  spans: SpanTimes[];
  exact: boolean;
  /** If it is exact: the stretch of its tables. The time split can be of less. */
  asked_ns?: [Time, Time];
  flame?: Flame;
  start_ns: Time;
  end_ns: Time;
  /** Only where times by op are estimates: the share of the time that they rest on. */
  op_coverage?: number;
  processes: (ProcessInfo & {
    devices: DeviceSummary[];
    main_thread: Total[];
    lines: Line[];
    worker_lines: Line[];
    /** Only where the lines and the flame graph are for another stretch than the rest. */
    lines_ns?: [Time, Time];
    startup: { total_ns: number; lines: Line[] } | null;
    op_coverage?: number;
  })[];
}

interface LaneInfo {
  lane: string;
  sort: "annotations" | "work" | "other" | "marks" | "counter";
  name: string;
  device: number;
  pid: number;
  tid: number;
  /** The thread whose sampled stacks it has. */
  stack_of?: number;
}

type Columns = Record<"start" | "duration" | "kind" | "label" | "op" | "count" | "value", number[]>;

interface Frame extends Record<"lanes" | "matches" | "open", (LaneInfo & Columns)[]> {
  view: string;
  process: number;
  origin_ns: Time;
  cell_ns: Time;
  patch: boolean;
  from_ns: Time | null;
  gaps: (Drop & { start_ns: Time; end_ns: Time })[];
  labels: string[];
}

interface Activity extends Placed {
  name: string;
  op: string | null;
  op_observed: boolean;
  /** Of a sampled stack, outermost first. */
  frames?: PythonFrame[];
  annotation: string | null;
  launch_delay_ns: number | null;
  external_id: Time | null;
  correlation: Time | null;
  metadata: Record<string, unknown>;
}

interface Chosen {
  place: Place;
  activity: Activity | null;
  launch?: Placed | null;
  op?: Placed | null;
  work?: Placed[];
  work_count?: number;
  work_ns?: number;
}

interface TrendCell {
  start_ns: Time;
  end_ns: Time;
  steps: number;
  mean_step_ns: number | null;
  max_step_ns: number | null;
  busy: number | null;
}

/** What the store has, and of one run in it all that the strip shows. */
interface RunHistory {
  first_ns: Time;
  last_ns: Time;
  runs: { run: number; start_ns: Time; end_ns: Time; command: string }[];
  run: number;
  /** Empty unless that run is unfinished. */
  notice: string;
  from_ns: Time;
  to_ns: Time;
  simulated: boolean;
  trend: TrendCell[];
  incidents: Incident[];
  dropped: Drop[];
  jobs: JobInfo[];
}

interface Detail {
  process: number;
  detail: "exact" | "partly_exact" | "steps" | "minutes";
  /** The times that have exact activities, or null if the stretch is too long to tell. */
  exact: [Time, Time][] | null;
}

interface Messages {
  hello: {
    live: boolean;
    trace_id: string;
    kinds: string[];
    has_store: boolean;
    has_traces: boolean;
    only_store: boolean;
  };
  history: RunHistory;
  detail: { processes: Detail[] };
  processes: { processes: ShownProcess[] };
  status: Status;
  incidents: { incidents: Incident[] };
  steps: { process: number; steps: [number, Time, number, number | null, boolean, number][] };
  summary: Summary;
  frame: Frame;
  selection: Chosen;
  found: Match & { count: number; index: number | null; place: Place | null; buckets?: Bucket[] };
  refused: { reason: string };
}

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
