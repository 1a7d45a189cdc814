// The table of jobs and the table of means. A column has an `id`, a `title`, a `value` to sort
// by and a `cell` to show.

// Laying out a thousand rows would slow every click.
const FIRST_ROWS = 100;

const swatch = (colour) =>
  element("span", { className: "swatch", style: `background: ${colour ?? "none"}` });

// A long name may wrap at its joints, and so leave room for the last column. A number may not.
function breakable(text) {
  if (text.length < 10) return text;
  const parts = text
    .split(/(?<=[_/,…])|(?<=\.)(?=\D)/)
    .flatMap((part) => part.match(/.{1,14}/gsu) ?? []);
  return element(
    "span",
    {},
    ...parts.flatMap((part, index) => (index ? [element("wbr"), part] : [part])),
  );
}

function mark(word, title = "") {
  const made = element("span", { className: "mark", title }, word);
  made.dataset.word = word;
  return made;
}

function keyColumn(key, jobOf) {
  const value = (row) => valueOf(jobOf(row), key);
  return {
    id: `key ${key.name}`,
    title: key.short,
    hint: key.name,
    value: (row) => placeOf(jobOf(row), key),
    cell: (row) =>
      element("span", { title: value(row)?.text ?? "" }, breakable(value(row)?.short ?? "")),
  };
}

function numberColumn(title, value, shown, direction = 1) {
  const cell = (row) => (value(row) == null ? "" : shown(value(row), row));
  return { id: title, title, kind: "number", value, cell, direction };
}

// A column of the chosen metric. It keeps its `id`, and so the sorting, when another is chosen.
function scoreColumn(id, title, metric, value, shown) {
  return { ...numberColumn(title, value, shown, directionOf(metric)), id, isScore: true };
}

function jobColumns({ metric, colours }) {
  const name = metrics[metric];
  const test = name.startsWith("val/") ? metrics.indexOf(name.replace("val/", "test/")) : -1;
  const best = (value, job) =>
    `${figure(value)} at ${job.bestStep}${job.best[test] == null ? "" : `, test ${figure(job.best[test])}`}`;
  const progress = (step, job) =>
    [null, step].includes(job.totalSteps) ? `${step}` : `${step}/${job.totalSteps}`;
  return [
    { title: "", cell: (job) => swatch(colours.get(job)) },
    report.showsFolders && {
      id: "job",
      title: "job",
      value: (job) => jobs.indexOf(job),
      cell: (job) => breakable(job.folder),
    },
    ...keys.map((key) => keyColumn(key, (job) => job)),
    {
      id: "status",
      title: "status",
      value: (job) => job.status,
      cell: (job) => mark(job.status, job.problem),
    },
    numberColumn("step", (job) => job.step, progress),
    scoreColumn(
      "last",
      name,
      metric,
      (job) => job.last[metric],
      (value) => figure(value),
    ),
    report.showsBest && scoreColumn("best", "best.pt", metric, (job) => job.best[metric], best),
    numberColumn("samples/s", (job) => job.speed, speed, -1),
    numberColumn(
      "data wait",
      (job) => job.wait,
      (share) => `${whole(100 * share)}%`,
    ),
    numberColumn(
      "peak memory",
      (job) => job.memory,
      (bytes) => `${whole(bytes / 1e6)} MB`,
    ),
    {
      id: "marks",
      title: "marks",
      value: (job) => job.marks.join() || null,
      cell: (job) => job.marks.map((word) => mark(word, word === "stale" ? job.stale : "")),
    },
  ].filter(Boolean);
}

function meanColumns({ metric, colours }) {
  const column = (field, title) => {
    const of = (group) => spread(group.members.map((job) => job[field][metric]));
    const shown = (mean, group) =>
      figure(mean) + (of(group).std == null ? "" : ` ± ${figure(of(group).std, 2)}`);
    return scoreColumn(field, title, metric, (group) => of(group).mean, shown);
  };
  const marks = (group) => [group.members[0].version, group.isStale && "stale"].filter(Boolean);
  return [
    { title: "", cell: (group) => swatch(colours.get(group)) },
    ...apartKeys.map((key) => keyColumn(key, (group) => group.members[0])),
    numberColumn(
      "jobs",
      (group) => group.members.filter((job) => job.last[metric] != null).length,
      String,
      -1,
    ),
    column("last", metrics[metric]),
    report.showsBest && column("best", "best.pt"),
    !jobs.every(isFinished) && {
      id: "left out",
      title: "left out",
      value: (group) => group.leftOut.length,
      cell: (group) => tally(group.leftOut),
    },
    jobs.some((job) => job.version || job.stale) && {
      id: "marks",
      title: "marks",
      value: (group) => marks(group).join() || null,
      cell: (group) => marks(group).map((word) => mark(word)),
    },
  ].filter(Boolean);
}

class Table {
  // `isRanked` tells the rows whose scores compete. `decorate` is given each <tr> with its row.
  constructor(id, { isRanked = () => true, decorate = () => {} } = {}) {
    Object.assign(this, {
      id,
      isRanked,
      decorate,
      sortedBy: "last",
      isReversed: false,
      showsAll: false,
    });
    byId(`${id}-more`).onclick = () => {
      this.showsAll = true;
      this.show(this.columns, this.rows);
    };
  }

  show(columns, rows) {
    Object.assign(this, { columns, rows });
    const column = columns.find((each) => each.id === this.sortedBy);
    const direction = (column.direction ?? 1) * (this.isReversed ? -1 : 1);
    let sorted = sortedBy(rows, column.value, direction);
    // The score of a job that stopped half-way does not compete, however good it is.
    if (column.isScore) sorted = sortedBy(sorted, (row) => !this.isRanked(row));
    const visible = this.showsAll ? sorted : sorted.slice(0, FIRST_ROWS);
    const headings = columns.map((each) => this.heading(each, each === column && direction));
    byId(this.id).replaceChildren(
      element("thead", {}, element("tr", {}, ...headings)),
      element("tbody", {}, ...visible.map((row) => this.line(row))),
    );
    const more = `These are the first ${visible.length}. Show all ${whole(rows.length)}`;
    Object.assign(byId(`${this.id}-more`), {
      hidden: visible.length === rows.length,
      textContent: more,
    });
  }

  heading(column, direction) {
    const made = element("th", { className: column.kind ?? "", title: column.hint ?? "" });
    if (direction) made.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    const onclick = () => {
      this.isReversed = this.sortedBy === column.id && !this.isReversed;
      this.sortedBy = column.id;
      this.show(this.columns, this.rows);
      byId(this.id).querySelector("[aria-sort] button").focus({ preventScroll: true });
      byId(this.id).parentElement.scrollTop = 0;
    };
    if (column.id) made.append(element("button", { onclick }, breakable(column.title)));
    return made;
  }

  line(row) {
    const cell = (column) =>
      element("td", { className: column.kind ?? "" }, ...[column.cell(row)].flat());
    const made = element("tr", {}, ...this.columns.map(cell));
    this.decorate(made, row);
    return made;
  }
}
