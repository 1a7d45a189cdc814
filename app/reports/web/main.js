// The controls, and the view that follows from them.

let picked = null;
let waiting = null;

const meansTable = new Table("means");
const jobsTable = new Table("jobs", {
  isRanked: isFinished,
  decorate(line, job) {
    line.title = job.folder;
    line.classList.toggle("best", job.marks.includes("best"));
    line.classList.toggle("unfinished", !isFinished(job));
    line.classList.toggle("picked", job === picked);
    line.onclick = () => {
      picked = job === picked ? null : job;
      update();
    };
  },
});
const hasMeans = groupsOf(jobs).some((group) => group.members.length > 1);

function currentView() {
  const status = byId("status").value;
  const hasStatus = (job) => !status || (status === "stale" ? job.stale : job.status === status);
  const { shown, unknown } = filtered(jobs.filter(hasStatus), byId("filter").value);
  const groups = hasMeans ? groupsOf(shown) : [];
  const isBanded = hasMeans && byId("bands").checked;
  const lines = linesOf(shown, groups, isBanded);
  const colours = new Map();
  lines.slice(0, COLOURS.length).forEach((line, index) => {
    for (const each of [line, ...line.members]) colours.set(each, COLOURS[index]);
  });
  if (!shown.includes(picked)) picked = null;
  const metric = byId("metric").selectedIndex;
  return {
    shown,
    unknown,
    groups,
    isBanded,
    lines,
    colours,
    picked,
    metric,
    axis: AXES[byId("axis").value],
    isLog: byId("log").checked,
  };
}

async function update() {
  document.body.ariaBusy = "true";
  const view = currentView();
  const hint =
    !view.shown.length && view.unknown.length ? `; ${view.unknown[0]} is no key or metric` : "";
  byId("count").textContent = `${whole(view.shown.length)} of ${whole(jobs.length)} jobs${hint}`;
  byId("by-key-title").textContent = `${metrics[view.metric]} against each key`;
  meansTable.show(meanColumns(view), view.groups);
  jobsTable.show(jobColumns(view), view.shown);
  showPicked();
  showProblems(view);
  showLegend(view);
  await drawCharts(view);
  document.body.ariaBusy = String(waiting !== null);
}

// For typing and resizing, which would otherwise redraw the charts many times a second.
function updateSoon() {
  document.body.ariaBusy = "true";
  clearTimeout(waiting);
  waiting = setTimeout(() => {
    waiting = null;
    update();
  }, 150);
}

function showPicked() {
  const facts = !picked
    ? []
    : [
        ["folder", picked.folder],
        ["problem", picked.problem],
        ["stale", picked.stale],
        ...keys.map((key) => [key.name, valueOf(picked, key)?.text]),
        ...metrics.map((name, index) => [name, figure(picked.last[index], 6)]),
      ];
  const entry = ([name, value]) =>
    value ? [element("dt", {}, name), element("dd", {}, value)] : [];
  byId("picked").replaceChildren(...facts.flatMap(entry));
}

function showProblems({ shown }) {
  const each = (field) => [
    ...grouped(
      shown.filter((job) => job[field]),
      (job) => job[field],
    ),
  ];
  const who = ([first, ...rest]) =>
    jobLabel(first) + (rest.length ? ` and ${whole(rest.length)} more` : "");
  byId("problems").replaceChildren(
    ...each("problem").map(([problem, some]) => element("li", {}, `${who(some)}: ${problem}`)),
    ...each("stale").map(([reason, some]) =>
      element("li", { className: "stale" }, `${whole(some.length)} stale: ${reason}`),
    ),
    ...report.notes.map((note) => element("li", { className: "stale" }, note)),
  );
}

function showLegend({ lines, colours, isBanded, axis }) {
  const named = lines.slice(0, COLOURS.length),
    others = lines.length - named.length;
  const entry = (colour, words) => element("span", {}, swatch(colour), ` ${words}`);
  const grey = Math.min(lines.length, MOST_LINES) - named.length;
  byId("legend").replaceChildren(
    ...named.map((line) => entry(colours.get(line), lineLabel(line))),
    others
      ? entry(
          GREY,
          grey < others
            ? `${grey} of ${whole(others)} others; filter to see the rest`
            : `${others} more`,
        )
      : "",
  );
  const band = isBanded ? "A band is the mean ± one standard deviation. " : "";
  byId("curves-note").textContent =
    `${band}Unfinished jobs are dotted, and stale ones dashed. ${axis.note ?? ""}`;
}

function showHeader() {
  document.title = byId("title").textContent = report.title;
  const stale = jobs.filter((job) => job.stale).length;
  byId("summary").textContent = tally(jobs) + (stale ? `; ${whole(stale)} stale` : "");
  byId("halving").textContent = report.halving;
  const best = jobs.find((job) => job.rank === 0);
  if (!best) return;
  const claim = (what, value, by, isStale) => [
    `${what}: `,
    element("b", {}, value),
    `, by ${by}${isStale ? " (stale)" : ""}. `,
  ];
  byId("best").append(
    ...claim(`Best ${metrics[0]}`, figure(best.last[0]), jobLabel(best), best.stale),
  );
  const means = groupsOf(jobs).filter((group) => group.members.length > 1);
  if (means.length > 1) {
    const { mean, std, count } = spread(means[0].members.map((job) => job.last[0]));
    byId("best").append(
      ...claim(
        "Best mean",
        `${figure(mean)} ± ${figure(std, 2)}`,
        `${means[0].label}, of ${count} jobs`,
        means[0].isStale,
      ),
    );
  }
}

function setUpControls() {
  const statuses = new Set(
    jobs.flatMap((job) => (job.stale ? [job.status, "stale"] : [job.status])),
  );
  byId("status").append(
    new Option("all", ""),
    ...[...statuses].sort().map((word) => new Option(word, word)),
  );
  byId("metric").append(...metrics.map((name) => new Option(name)));
  byId("axis").append(...Object.keys(AXES).map((name) => new Option(name)));
  byId("axis").value = report.axis;
  const example = keys.length ? `${keys[0].short}=${keys[0].values[0].short}  ` : "";
  byId("filter").placeholder = `such as  ${example}${metrics[0]}<0.5  or any word`;
  const over = overKeys.map((key) => key.short).join(" and ");
  byId("over").textContent = `Band over ${over}`;
  byId("means-title").textContent = `Mean ± std over ${over}`;
  byId("banded").hidden = byId("means-section").hidden = !hasMeans;
  byId("by-key-section").hidden = !keys.length;

  const chooseScale = () => {
    const metric = byId("metric").selectedIndex;
    // A log axis would silently leave out the values that are not positive.
    Object.assign(byId("log"), { checked: suitsLog(metric), disabled: !isPositive(metric) });
  };
  chooseScale();
  byId("metric").addEventListener("change", chooseScale);
  for (const id of ["metric", "axis", "status", "bands", "log"])
    byId(id).addEventListener("change", update);
  byId("filter").addEventListener("input", updateSoon);
  addEventListener("resize", updateSoon);
}

showHeader();
setUpControls();
update();
