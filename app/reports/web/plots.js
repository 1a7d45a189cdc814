// What all charts share: their place in the page, their look, and text that plotly leaves alone.

const COLOURS = [
  "#1f77b4",
  "#ff7f0e",
  "#2ca02c",
  "#d62728",
  "#9467bd",
  "#8c564b",
  "#e377c2",
  "#17becf",
  "#bcbd22",
  "#393b79",
];
const GREY = "#b9c0c9";

// plotly reads tags and entities in any text.
const plain = (text) =>
  text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// An axis with a key's values at 0, 1, 2. Given the texts, plotly would guess at numbers and dates.
function axisOfValues(key) {
  const count = key.values.length,
    stride = Math.ceil(count / 12);
  const tickvals = [...key.values.keys()].filter((place) => place % stride === 0);
  const lines = (place) => key.values[place].short.match(/.{1,16}/gsu) ?? [];
  const ticktext = tickvals.map((place) => lines(place).map(plain).join("<br>"));
  return { tickvals, ticktext, range: [-0.5, count - 0.5], showgrid: false };
}

// Each chart has a `title`, its `traces`, and the axes `x` and `y`.
function draw(container, charts) {
  while (container.children.length > charts.length) {
    Plotly.purge(container.lastChild.lastChild);
    container.lastChild.remove();
  }
  // All are in the grid before the first is drawn, since their number decides their width.
  while (container.children.length < charts.length) {
    container.append(element("figure", {}, element("h3"), element("div", { className: "plot" })));
  }
  return charts.map(({ title, traces, x, y }, index) => {
    const [heading, plot] = container.children[index].children;
    heading.textContent = title;
    const axis = { type: "linear", automargin: true, zeroline: false, gridcolor: "#eceff2" };
    const layout = {
      width: plot.clientWidth,
      height: plot.clientHeight,
      margin: { t: 8, r: 12, l: 55, b: 40 },
      font: { family: "system-ui, sans-serif", size: 12 },
      showlegend: false,
      hovermode: "closest",
      xaxis: { ...axis, ...x },
      yaxis: { ...axis, ...y },
    };
    return Plotly.react(plot, traces, layout, { displayModeBar: false });
  });
}

// `room` is the number of labels that fit along the axis.
function scale(isLog, values, room = 9) {
  if (!isLog) return {};
  const sorted = Float64Array.from(values.filter((value) => value > 0)).sort();
  const decades = Math.log10(sorted.at(-1) / sorted[0]);
  // plotly would label each digit, and the labels would collide. "D2" labels 1, 2 and 5.
  const dtick = 3 * decades < room ? "D2" : Math.ceil(decades / room);
  const ticks = decades > 0.7 ? { dtick } : { nticks: 6 };
  return { type: "log", tickformat: ".3~g", ...ticks };
}
