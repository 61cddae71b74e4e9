// The roofline plot. Nothing here knows the device's limits, so its roof is the best that this run reached.

const MAX_PLOTTED = 500;

function shape(tag, attributes, ...children) {
  return fill(document.createElementNS(byId("roofline").namespaceURI, tag), attributes, children);
}

/** A logarithmic scale over whole decades that hold all `values`. */
function decades(values, from, to) {
  const low = Math.floor(Math.log10(Math.min(...values) / 1.2));
  const high = Math.ceil(Math.log10(Math.max(...values) * 1.2));
  return {
    ticks: Array.from({ length: high - low + 1 }, (_, index) => 10 ** (low + index)),
    at: (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from),
  };
}

function drawRoofline() {
  const kernels = report.by_kernel.filter((row) => row.flops_per_s && row.bytes_per_s).slice(0, MAX_PLOTTED);
  byId("roofline-section").hidden = kernels.length === 0;
  if (kernels.length === 0) return;

  const svg = byId("roofline");
  const [left, right, top, bottom] = [90, Math.max(300, svg.clientWidth) - 20, 16, 290];
  const intensity = (row) => row.flops / row.bytes;
  const x = decades(kernels.map(intensity), left, right);
  const y = decades(kernels.map((row) => row.flops_per_s), bottom, top);
  const label = (x, y, anchor, text) => shape("text", { x, y, "text-anchor": anchor }, text);
  const rules = [
    ...x.ticks.flatMap((tick) => [
      shape("line", { class: "rule", x1: x.at(tick), x2: x.at(tick), y1: top, y2: bottom }),
      label(x.at(tick), bottom + 15, "middle", String(Number(tick.toPrecision(1)))),
    ]),
    ...y.ticks.flatMap((tick) => [
      shape("line", { class: "rule", x1: left, x2: right, y1: y.at(tick), y2: y.at(tick) }),
      label(left - 6, y.at(tick) + 4, "end", formatAmount(tick, "FLOP/s").replace(/\.0+ /, " ")),
    ]),
    label((left + right) / 2, bottom + 32, "middle", "FLOP for each byte read or written"),
  ];

  const bestFlops = Math.max(...kernels.map((row) => row.flops_per_s));
  const bestBytes = Math.max(...kernels.map((row) => row.bytes_per_s));
  const foot = Math.max(x.ticks[0], y.ticks[0] / bestBytes);
  const corners = [[foot, foot * bestBytes], [bestFlops / bestBytes, bestFlops], [x.ticks.at(-1), bestFlops]];
  const best = `best seen: ${formatAmount(bestFlops, "FLOP/s")}, ${formatAmount(bestBytes, "B/s")}`;
  const roof = [
    shape("polyline", { class: "best", points: corners.map(([a, b]) => `${x.at(a)},${y.at(b)}`).join(" ") }),
    label(right - 6, bottom - 8, "end", best),
  ];

  const circles = kernels.map((row) => {
    const colour = workColours[row.works[0]];
    const tip = `${row.name}, ${formatRowTime(row)}, ${formatAmount(row.flops_per_s, "FLOP/s")}\n${row.source}`;
    return shape("circle", {
      cx: x.at(intensity(row)),
      cy: y.at(row.flops_per_s),
      r: 3 + 13 * Math.sqrt(row.ms / kernels[0].ms),
      stroke: colour,
      fill: colour,
      "fill-opacity": row.shared ? 0.08 : 0.7,
      click: () => selectRow(row),
      pointermove: (event) => showTooltip(event, tip),
      pointerleave: (event) => showTooltip(event, null),
    });
  });
  svg.setAttribute("height", bottom + 40);
  svg.replaceChildren(...rules, ...roof, ...circles);
}
