// The data that page.py wrote, and how its parts are put into words.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const { keys, metrics, jobs } = report;
const apartKeys = keys.filter((key) => !key.isOver);
const overKeys = keys.filter((key) => key.isOver);

const isFinished = (job) => job.status === "finished";
const placeOf = (job, key) => job.values[keys.indexOf(key)];
// Undefined for a job whose config cannot be read.
const valueOf = (job, key) => key.values[placeOf(job, key)];

// Strings become text nodes, so nothing that a user wrote is ever read as markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function settingLabel(job, shownKeys) {
  const has = (key) => valueOf(job, key)?.text;
  return shownKeys
    .filter(has)
    .map((key) => `${key.short}=${valueOf(job, key).short}`)
    .join(" ");
}

const jobLabel = (job) => (!report.showsFolders && settingLabel(job, keys)) || job.folder;

function figure(value, digits = 4) {
  if (value == null) return "";
  const rounded = Number(value.toPrecision(digits)),
    size = Math.abs(rounded);
  return size && (size < 1e-4 || size >= 1e7) ? rounded.toExponential() : String(rounded);
}

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const whole = (value) => WHOLE.format(value);
const speed = (value) => (value >= 100 ? whole(value) : figure(value, 3));

// A Map of the items by what `of` gives for each, in the order of their first appearance.
function grouped(items, of) {
  const groups = new Map();
  for (const item of items) {
    const name = of(item);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(item);
  }
  return groups;
}

function tally(some) {
  const byStatus = [...grouped(some, (job) => job.status)];
  return byStatus.map(([status, found]) => `${whole(found.length)} ${status}`).join(", ");
}

// What has no value comes last, in either direction.
function sortedBy(items, of, direction = 1) {
  const compare = (a, b) => (a == null) - (b == null) || (a < b ? -1 : a > b ? 1 : 0) * direction;
  const valued = items.map((item) => [of(item), item]);
  return valued.sort(([a], [b]) => compare(a, b)).map(([, item]) => item);
}

// 1 if less of a metric is better and -1 if more is. Only the objective's goal is known.
function directionOf(metric) {
  const name = (index) => metrics[index].split("/").at(-1);
  return name(metric) === name(0) && report.goal === "max" ? -1 : 1;
}

function curveOf(job, metric) {
  const [steps, values] = job.curves[metric] ?? [];
  return values ? { x: report.steps[steps], y: values } : null;
}
