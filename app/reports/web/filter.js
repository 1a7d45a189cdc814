// The filter: words that a job must all fit, such as `lr=0.01,0.03 val/loss<0.2 stale`.

const ORDERS = {
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  ">": (a, b) => a > b,
  ">=": (a, b) => a >= b,
};

// A function that gives a job's value under this name, in the shape of a key's value.
function readerOf(name) {
  const key = keys.find((each) => each.name === name || each.short === name);
  if (key) return (job) => valueOf(job, key);
  if (metrics.includes(name)) return (job) => ({ number: job.last[metrics.indexOf(name)] });
  if (name === "step") return (job) => ({ number: job.step });
  if (name === "status") return (job) => ({ text: job.status });
  return null;
}

function fits(value, operator, wanted) {
  const numberIn = (text) => (text === "" ? NaN : Number(text));
  if (operator in ORDERS) {
    return value?.number != null && ORDERS[operator](value.number, numberIn(wanted));
  }
  const texts = [value?.text, value?.short].map((text) => text?.replaceAll(" ", ""));
  const equals = (one) => texts.includes(one) || value?.number === numberIn(one);
  // A list, such as [64,64], has commas of its own.
  return [wanted, ...wanted.split(",")].some(equals) === (operator === "=");
}

function wordsOf(job) {
  const values = keys.map((key) => valueOf(job, key)?.text);
  const all = [job.folder, jobLabel(job), job.status, job.problem, ...job.marks, ...values];
  return all.join(" ").toLowerCase();
}

// The jobs that fit, and the names that were compared with something but are no key or metric.
function filtered(some, filter) {
  const unknown = [];
  const words = filter.replace(/\s*(!=|<=|>=|[=<>])\s*/g, "$1").match(/\S+/g) ?? [];
  const tests = words.map((word) => {
    const [, name, operator, wanted] = word.match(/^(.+?)(!=|<=|>=|[=<>])(.*)$/) ?? [];
    const read = name && readerOf(name);
    if (read) return (job) => fits(read(job), operator, wanted);
    if (name) unknown.push(name);
    return (job) => wordsOf(job).includes(word.toLowerCase());
  });
  return { shown: some.filter((job) => tests.every((test) => test(job))), unknown };
}
