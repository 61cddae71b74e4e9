// The side panel: all that is known about a slice or a row.

const MAX_LISTED = 100;

function factList(facts) {
  const known = facts.filter(([, value]) => value != null);
  return element("dl", {}, known.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
}

function titledList(title, items, render) {
  if (items.length === 0) return null;
  const shown = items.slice(0, MAX_LISTED).map((item) => element("li", {}, render(item)));
  const more = items.length - shown.length;
  const rest = more > 0 ? element("li", { class: "quiet" }, `and ${formatCount(more)} more`) : null;
  return element("div", {}, element("h3", {}, title), element("ul", {}, shown, rest));
}

const sourceCode = (source) => (source == null ? null : element("code", {}, source));

/** The operations of some works, gathered by line. */
function operationList(works) {
  const lines = new Map();
  for (const { name, source, module, backward } of works.flatMap((work) => work.operations)) {
    const key = JSON.stringify([source, module, backward]);
    if (!lines.has(key)) lines.set(key, { source, module, backward, names: new Set() });
    lines.get(key).names.add(name);
  }
  return titledList("Holds", [...lines.values()], ({ source, module, backward, names }) => [
    element("div", {}, element("strong", {}, [...names].join(", ")), module == null ? null : ` in ${module}`),
    sourceCode(withPass(source, backward)),
  ]);
}

function decisionList(title, numbers) {
  return titledList(title, [...new Set(numbers)], (number) => {
    const { topic, chosen, instead_of, because, required, available, source } = report.decisions[number];
    const figures = required == null ? "" : ` (required ${required}, available ${available})`;
    return [
      element("span", { class: "topic" }, topic),
      element("strong", {}, chosen),
      `, instead of ${instead_of}, because ${because}${figures}`,
      element("div", { class: "quiet" }, sourceCode(source)),
    ];
  });
}

function showDetails(title, facts, ...lists) {
  byId("details").replaceChildren(fill(new DocumentFragment(), {}, [element("h2", {}, title), factList(facts), lists]));
  byId("details").scrollTop = 0;
}

function workFacts({ flops, bytes }, ms) {
  const withRate = (amount, total, unit) => {
    if (amount === 0) return null;
    return ms > 0 ? `${total}, at ${formatAmount((amount / ms) * 1e3, unit)}` : total;
  };
  return [
    ["Arithmetic", withRate(flops, formatAmount(flops, "FLOP"), "FLOP/s")],
    ["Memory", withRate(bytes, formatBytes(bytes), "B/s")],
  ];
}

function showRow(row) {
  const works = row.works.map((number) => report.works[number]);
  showDetails(
    withPass(row.name, row.backward),
    [
      ["Time", `${formatRowTime(row)}, ${formatShare(row.ms, report.gpu_busy_ms)} of the busy time`],
      ["Runs", formatCount(row.count)],
      ["Line", sourceCode(row.source)],
      ...workFacts(row, row.ms),
    ],
    titledList("Kernels", [...new Set(works.map((work) => work.label))], (label) => label),
    operationList(works),
    decisionList("Decisions", works.flatMap((work) => work.decisions)),
  );
}

function showSlice(track, index) {
  const ms = track.lengths[index] / 1e6;
  const times = [["Start", formatTime(track.starts[index] / 1e6)], ["Length", formatTime(ms)]];
  const subject = subjectOf(track, index);
  if (!track.holdsWorks) return showDetails(subject.label, [...times, ["Line", sourceCode(subject.source)]]);

  const share = track.shares[index] == null ? null : track.shares[index] / 1e6;
  const { source, module, scope, backward } = subject.place ?? {};
  showDetails(
    subject.label,
    [
      ["Line", sourceCode(source && withPass(source, backward))],
      ["Module", module],
      ["Scope", scope],
      ...times,
      ["Its share", share == null ? null : `~${formatTime(share)}; others ran in the same interval`],
      ...workFacts(subject, share ?? ms),
      ...metricFacts(track.flushes[index], track.subjects[index]),
    ],
    operationList([subject]),
    decisionList("Decisions", subject.decisions),
    decisionList("Its flush", report.flushes[track.flushes[index]] ?? []),
  );
}
