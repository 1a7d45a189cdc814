// Means over seeds, or over the keys of --over. Which jobs belong together is decided in Python.

// The mean and the sample standard deviation of the values that there are.
function spread(values) {
  const known = values.filter((value) => value != null),
    count = known.length;
  const mean = count ? known.reduce((sum, value) => sum + value, 0) / count : null;
  const squares = known.reduce((sum, value) => sum + (value - mean) ** 2, 0);
  return { count, mean, std: count > 1 ? Math.sqrt(squares / (count - 1)) : null };
}

// The groups among these jobs, the best mean of the objective first.
function groupsOf(some) {
  const settingOf = (job) => apartKeys.map((key) => placeOf(job, key)).join();
  const leftOut = grouped(
    some.filter((job) => !isFinished(job)),
    settingOf,
  );
  const counted = some.filter((job) => job.group != null);
  const groups = [...grouped(counted, (job) => job.group).values()].map((members) => ({
    members,
    label: [settingLabel(members[0], apartKeys), members[0].version].join(" ").trim() || "mean",
    leftOut: leftOut.get(settingOf(members[0])) ?? [],
    isStale: members.some((job) => job.stale),
  }));
  const objective = (group) => spread(group.members.map((job) => job.last[0])).mean;
  return report.goal ? sortedBy(groups, objective, directionOf(0)) : groups;
}

// Folds of other sizes validate at other steps, so a curve is read between its points too.
function valueAt({ x, y }, step) {
  const after = x.findIndex((each) => each >= step);
  if (x[after] === step) return y[after];
  if (y[after - 1] == null || y[after] == null) return null;
  const share = (step - x[after - 1]) / (x[after] - x[after - 1]);
  return y[after - 1] + share * (y[after] - y[after - 1]);
}

// Only where all curves have a value: a mean over fewer and fewer jobs would jump.
function bandOf(curves) {
  const shortest = sortedBy(curves, (curve) => curve.x.at(-1))[0];
  const band = { x: [], y: [], std: [] };
  for (const step of shortest.x) {
    const { count, mean, std } = spread(curves.map((curve) => valueAt(curve, step)));
    if (count === curves.length) {
      band.x.push(step);
      band.y.push(mean);
      band.std.push(std);
    }
  }
  return band;
}
