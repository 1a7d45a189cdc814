// The curves, the metric against each key, and the heat map of speed.

// More lines than this say nothing more, and are slow to draw. The filter reaches the others.
const MOST_LINES = 100;

// What a curve can be drawn against. `perStep` says how far along that axis a job's step goes.
const AXES = {
  steps: { title: "step", point: "step %{x}", perStep: () => 1 },
  samples: { title: "samples", point: "%{x:,.0f} samples", perStep: (job) => job.samplesPerStep },
  time: {
    title: "seconds of training",
    point: "%{x:,.3~r} s",
    perStep: (job) => job.speed && job.samplesPerStep / job.speed,
    note: "Time follows from each job's mean speed, without validation and checkpoints.",
  },
};

function curveAgainst(axis, job, metric) {
  const curve = curveOf(job, metric),
    perStep = axis.perStep(job);
  return curve && perStep ? { ...curve, x: curve.x.map((step) => step * perStep) } : null;
}

// A line stands for a job or for a group of them. The first lines get the colours.
function linesOf(shown, groups, isBanded) {
  const ofJob = (job) => ({
    members: [job],
    label: jobLabel(job) + (isFinished(job) ? "" : ` (${job.status})`),
    isStale: Boolean(job.stale),
  });
  const hasCurves = (job) => job.curves.some(Boolean);
  const single = shown.filter((job) => hasCurves(job) && !(isBanded && job.group != null));
  // Of the unfinished, those that got furthest.
  const ordered = sortedBy(
    sortedBy(single, (job) => job.step, -1),
    (job) => job.rank,
  );
  return [...(isBanded ? groups : []), ...ordered.map(ofJob)];
}

const lineLabel = (line) => line.label + (line.isStale ? " (stale)" : "");

function lineTraces(line, metric, colour, isLog, axis) {
  const curves = line.members.map((job) => curveAgainst(axis, job, metric)).filter(Boolean);
  if (!curves.length) return [];
  const { x, y, std } = curves.length > 1 ? bandOf(curves) : curves[0];
  const dash = !isFinished(line.members[0]) ? "dot" : line.isStale ? "dash" : "solid";
  const trace = {
    x,
    y,
    name: plain(lineLabel(line)),
    mode: x.length > 1 ? "lines" : "markers",
    line: { color: colour ?? GREY, width: colour ? 1.8 : 1, dash },
    hovertemplate: `%{fullData.name}<br>%{y:.4~g}${std ? " ± %{customdata:.2~g}" : ""} at ${axis.point}<extra></extra>`,
    customdata: std,
  };
  if (!std || !colour) return [trace];
  // A log axis has no place for zero or less, so there the band ends at the lowest job.
  const lowest = (index) => Math.min(...curves.map((curve) => valueAt(curve, x[index])));
  const lower = y.map((mean, index) =>
    isLog && mean <= std[index] ? lowest(index) : mean - std[index],
  );
  const upper = y.map((mean, index) => mean + std[index]);
  const band = {
    x: [...x, ...[...x].reverse()],
    y: [...upper, ...lower.reverse()],
    name: trace.name,
    mode: "none",
    fill: "toself",
    fillcolor: `${colour}2b`,
    hoverinfo: "skip",
  };
  return [band, trace];
}

function curveChart({ lines, colours, picked, axis }, metric, isLog) {
  const tracesOf = (line) => lineTraces(line, metric, colours.get(line), isLog, axis);
  const traces = lines.slice(0, MOST_LINES).reverse().flatMap(tracesOf); // the best on top
  if (picked)
    traces.push(
      ...linesOf([picked], [], false).flatMap((line) =>
        lineTraces(line, metric, "#000", isLog, axis),
      ),
    );
  const lack =
    metric < report.drawn ? "no job has logged it" : "this page has no room for its curves";
  const title = metrics[metric] + (traces.length || !lines.length ? "" : `: ${lack}`);
  return {
    title,
    traces,
    x: { title: { text: axis.title } },
    y: scale(
      isLog,
      traces.flatMap((trace) => trace.y),
    ),
  };
}

function keyChart({ shown, metric, colours, isLog, picked }, key) {
  const hasEnded = (job) => isFinished(job) || job.status === "paused";
  const scored = shown.filter((job) => hasEnded(job) && job.last[metric] != null);
  const points = sortedBy(scored, (job) => colours.has(job) + 2 * (job === picked)); // colours on top
  const numbers = key.values.map((value) => value.number);
  const isContinuous = numbers.length > 10 && !numbers.includes(null);
  // Spread a little, and the same way each time, so that equal scores do not hide each other.
  const beside = (job) => (((jobs.indexOf(job) * 0.618) % 1) - 0.5) * 0.3;
  const trace = {
    mode: "markers",
    x: points.map((job) =>
      isContinuous ? valueOf(job, key).number : placeOf(job, key) + beside(job),
    ),
    y: points.map((job) => job.last[metric]),
    text: points.map((job) => plain([jobLabel(job), job.status, ...job.marks].join(", "))),
    hovertemplate: "%{text}<br>%{y:.4~g}<extra></extra>",
    marker: {
      size: points.length > 100 ? 6 : 9,
      color: points.map((job) => (job === picked ? "#000" : (colours.get(job) ?? GREY))),
      symbol: points.map((job) => (job.stale ? "x" : "circle") + (isFinished(job) ? "" : "-open")),
    },
  };
  const isCrowdedLow = numbers[0] > 0 && numbers[numbers.length >> 1] < numbers.at(-1) / 5;
  const x = isContinuous ? scale(isCrowdedLow, trace.x, 4) : axisOfValues(key);
  return { title: key.name, traces: [trace], x, y: scale(isLog, trace.y) };
}

function speedCharts({ shown }) {
  const axes = keys.length > 2 ? apartKeys : keys;
  const timed = shown.filter((job) => isFinished(job) && job.speed);
  // A sweeper that samples its values would leave nearly all cells empty.
  if (axes.length !== 2 || !timed.length || axes.some((key) => key.values.length > 40)) return [];
  const [rows, columns] = axes;
  const cells = grouped(timed, (job) => axes.map((key) => placeOf(job, key)).join());
  const mean = (y, x) => spread((cells.get(`${y},${x}`) ?? []).map((job) => job.speed)).mean;
  const trace = {
    type: "heatmap",
    z: rows.values.map((_, y) => columns.values.map((_, x) => mean(y, x))),
    texttemplate: columns.values.length <= 6 && rows.values.length <= 10 ? "%{z:,.3r}" : "",
    hovertemplate: "%{z:,.3r} samples/s<extra></extra>",
    hoverongaps: false,
    colorscale: "Viridis",
    colorbar: { thickness: 10, outlinewidth: 0 },
  };
  const [y, x] = axes.map((key) => ({ ...axisOfValues(key), title: { text: plain(key.short) } }));
  return [{ title: "samples a second", traces: [trace], x, y }];
}

function drawCharts(view) {
  const losses = report.losses
    .map((name) => metrics.indexOf(name))
    .filter((loss) => loss !== view.metric);
  const curves = [
    curveChart(view, view.metric, view.isLog),
    ...losses.map((loss) => curveChart(view, loss, suitsLog(loss))),
  ];
  return Promise.all([
    ...draw(byId("curves"), curves),
    ...draw(byId("by-key"), [...keys.map((key) => keyChart(view, key)), ...speedCharts(view)]),
  ]);
}

const isPositive = (metric) =>
  jobs.every((job) =>
    [job.last[metric], ...(curveOf(job, metric)?.y ?? [])].every(
      (value) => value == null || value > 0,
    ),
  );
const suitsLog = (metric) => metrics[metric].endsWith("loss") && isPositive(metric);
