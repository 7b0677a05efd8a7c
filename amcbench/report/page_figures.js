"use strict";
// Builds each plotly figure from a view (see page.js) and a frame: {width, height, top} in pixels.
// User text is passed to plotly only through `escapeHtml`.
const { tables, colors, num_checked: numInitiallyChecked } = JSON.parse(document.getElementById("data").textContent);
const SYMBOLS = ["circle", "square", "triangle-up", "diamond", "triangle-down", "cross", "x"];
const FONT = { family: "system-ui, sans-serif", size: 12, color: "#222" };
const LINE_HEIGHT = 16;
const MIN_CELL_SIZE = 22;
const textContext = document.createElement("canvas").getContext("2d");

const escapeHtml = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);
const joinLines = (lines) => lines.map(escapeHtml).join("<br>");
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

function measureWidth(texts, size = FONT.size) {
  textContext.font = `${size}px ${FONT.family}`;
  return Math.max(0, ...texts.map((text) => textContext.measureText(text).width));
}

/** Split `text` into lines of at most `width` pixels, at spaces where possible. */
function wrapText(text, width, size = FONT.size) {
  const lines = [""];
  for (const word of text.split(/(?<= )/)) {
    for (const segment of measureWidth([word], size) > width ? [...word] : [word]) {
      if (lines.at(-1) && measureWidth([lines.at(-1) + segment], size) > width) lines.push("");
      lines[lines.length - 1] += segment;
    }
  }
  return lines;
}

function createAxis(lines, overrides) {
  return { title: { text: joinLines(lines), standoff: 8, font: FONT }, automargin: true, zeroline: false, ...overrides };
}

function buildCurves({ table, checked, visible }, { width }) {
  const shown = [...checked.entries()].filter(([, index]) => visible.includes(index));
  const data = shown.flatMap(([style, index]) => {
    const { x, y, sd } = table.curves[index];
    const color = colors[style % colors.length];
    const shared = { x, legendgroup: `${index}` };
    const createBandEdge = (sign, overrides) => ({
      ...shared, y: y.map((mean, snrIndex) => (mean === null ? null : mean + sign * sd[snrIndex])),
      mode: "lines", line: { width: 0 }, showlegend: false, hoverinfo: "skip", ...overrides,
    });
    const band = sd.some(Boolean) ? [createBandEdge(-1), createBandEdge(1, { fill: "tonexty", fillcolor: `${color}30` })] : [];
    const marker = { symbol: SYMBOLS[style % SYMBOLS.length] };
    const name = joinLines(wrapText(table.models[index], width - 120));
    return [...band, { ...shared, y, name, mode: "lines+markers", line: { color }, marker }];
  });
  const hint = { text: "Tick a model in the table.", xref: "paper", yref: "paper", showarrow: false };
  const layout = {
    xaxis: createAxis(["SNR (dB)"], { visible: shown.length > 0 }),
    yaxis: createAxis(["Test accuracy (%)"], { hoverformat: ".2f", visible: shown.length > 0 }),
    annotations: shown.length ? [] : [hint],
    showlegend: true, legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom" },
    hovermode: "x unified", hoverlabel: { namelength: -1 },
  };
  const names = shown.map(([, index]) => table.models[index]);
  return { data, layout, title: "Accuracy against SNR", fileWords: ["snr", ...(names.length <= 3 ? names : [])] };
}

function getPaddedRange(values, minPadding) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const padding = Math.max(0.1 * (high - low), minPadding);
  return [low - padding, high + padding];
}

/** Return round values in the log10 `range`, as dense as `width` pixels allow. */
function getLogTicks([low, high], width) {
  const decadeWidth = width / (high - low);
  const mantissas = decadeWidth > 500 ? [1, 1.5, 2, 3, 4, 5, 7] : decadeWidth > 150 ? [1, 2, 5] : [1];
  const tickvals = [];
  for (let exponent = Math.floor(low); exponent <= high; exponent += Math.ceil(45 / decadeWidth)) {
    tickvals.push(...mantissas.map((mantissa) => mantissa * 10 ** exponent));
  }
  const { format } = new Intl.NumberFormat("en", { notation: "compact" });
  return { tickvals, ticktext: tickvals.map(format), tickangle: 0 };
}

/** Give each of `labeled` the text position that stays in `bounds` and covers the least. */
function placeLabels(labeled, points, bounds) {
  const getOverlap = (a, b) =>
    Math.max(0, Math.min(a.right, b.right) - Math.max(a.left, b.left)) * Math.max(0, Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top));
  const markerBoxes = points.map(({ px, py }) => ({ left: px - 4, right: px + 4, top: py - 4, bottom: py + 4 }));
  const labelBoxes = [];
  for (const point of labeled) {
    const lines = wrapText(point.label, (bounds.right - bounds.left) / 2 - 8);
    const [width, height] = [measureWidth(lines), LINE_HEIGHT * lines.length];
    const lefts = { left: point.px - width - 6, center: point.px - width / 2, right: point.px + 6 };
    const tops = { top: point.py - height - 5, middle: point.py - height / 2, bottom: point.py + 5 };
    const candidates = Object.entries(tops).flatMap(([vertical, top]) => Object.entries(lefts).map(([horizontal, left]) => {
      const box = { left, top, right: left + width, bottom: top + height };
      const conflict = width * height - getOverlap(box, bounds) + sum(labelBoxes.map((other) => getOverlap(box, other)));
      const penalty = Math.round(100 * conflict + sum(markerBoxes.map((marker) => getOverlap(box, marker))));
      return { position: `${vertical} ${horizontal}`, box, penalty };
    }));
    const [best] = candidates.sort((a, b) => a.penalty - b.penalty);
    // A label in a crowd would be ambiguous. The name still shows on hover.
    const isCrowded = points.some((other) => other !== point && Math.hypot(other.px - point.px, other.py - point.py) < 20);
    if (!point.onFront && (best.penalty || isCrowded)) continue;
    labelBoxes.push(best.box);
    Object.assign(point, { text: joinLines(lines), position: best.position });
  }
}

function buildCostPlot({ cost, checked, visible }, { width, height, top }) {
  let best = -Infinity;
  const points = cost.points.filter((point) => visible.includes(point.index)).map((point) => {
    const onFront = point.converged && point.y > best; // the points are sorted by cost
    if (onFront) best = point.y;
    return { ...point, onFront };
  });
  // The margins are fixed, so that each point's pixel position is known.
  const xLines = wrapText(cost.x_label, width - 80);
  const margin = { l: 56, r: 8, t: top + 28, b: 36 + LINE_HEIGHT * xLines.length, autoexpand: false };
  const bounds = { left: margin.l, right: width - margin.r, top: margin.t, bottom: height - margin.b };
  const xRange = getPaddedRange(points.map((point) => Math.log10(point.x)), 0.2);
  const yRange = getPaddedRange(points.map((point) => point.y), 0.5);
  const interpolate = (value, [low, high], start, end) => start + ((value - low) / (high - low)) * (end - start);
  for (const point of points) {
    point.px = interpolate(Math.log10(point.x), xRange, bounds.left, bounds.right);
    point.py = interpolate(point.y, yRange, bounds.bottom, bounds.top);
  }
  const [front, others] = [true, false].map((onFront) => points.filter((point) => point.onFront === onFront));
  placeLabels([...front, ...others.filter((point) => checked.includes(point.index))], points, bounds);
  const createTrace = (selected, overrides) => {
    const pluck = (field, fallback) => selected.map((point) => point[field] ?? fallback);
    return {
      x: pluck("x"), y: pluck("y"), text: pluck("text", ""), textposition: pluck("position", "top center"),
      hovertext: pluck("label").map(escapeHtml), hoverinfo: "text+x+y", cliponaxis: false, ...overrides,
    };
  };
  const data = [
    createTrace(front, { name: "Pareto front", mode: "lines+markers+text", line: { shape: "hv", width: 1, color: colors[0] } }),
    createTrace(others, { name: "Other models", mode: "markers+text", marker: { symbol: "square-open", color: colors[1] } }),
  ];
  const ticks = points.length ? getLogTicks(xRange, bounds.right - bounds.left) : {};
  const layout = {
    margin, showlegend: true, legend: { orientation: "h", y: 1, yanchor: "bottom" },
    xaxis: createAxis(xLines, { type: "log", range: xRange, automargin: false, hoverformat: ",.4~r", ...ticks }),
    yaxis: createAxis([cost.y_label], { range: yRange, automargin: false, hoverformat: ".2f" }),
  };
  return { data, layout, title: `Accuracy against ${cost.heading}`, fileWords: [cost.name] };
}

function buildConfusion({ table, model, snrIndex }, { width, top }) {
  const layers = snrIndex < 0 ? table.counts[model] : [table.counts[model][snrIndex]];
  const names = table.classes.map(escapeHtml);
  const z = names.map((_, trueIndex) => {
    const counts = names.map((_, predictedIndex) => sum(layers.map((layer) => layer[trueIndex][predictedIndex])));
    return counts.map((count) => (sum(counts) ? (100 * count) / sum(counts) : null));
  });
  const data = [{
    type: "heatmap", z, zmin: 0, zmax: 100, colorscale: [[0, "#f7fbff"], [0.5, "#6baed6"], [1, "#08306b"]], showscale: false,
    text: z.map((line) => line.map((rate) => (rate >= 0.5 ? rate.toFixed(0) : ""))), texttemplate: "%{text}", textfont: { size: 11 },
    hovertext: z.map((line, trueIndex) => line.map((rate, predictedIndex) => `${names[trueIndex]} as ${names[predictedIndex]}: ${rate?.toFixed(1)}%`)),
    hoverinfo: "text", hoverongaps: false,
  }];
  // The figure outgrows its frame, and scrolls, rather than shrink its digits.
  const labelSize = measureWidth(table.classes) + 40;
  const minSize = labelSize + MIN_CELL_SIZE * names.length + 8;
  const ticks = { tickvals: [...names.keys()], ticktext: names, showgrid: false, ticks: "" };
  const layout = {
    width: Math.max(width, minSize), height: top + Math.max(minSize, Math.min(width, 460)),
    xaxis: createAxis(["Predicted (% of the true class)"], ticks), yaxis: createAxis(["True"], { ...ticks, autorange: "reversed" }),
  };
  const snr = snrIndex < 0 ? "all SNRs" : `${table.snrs[snrIndex]} dB`;
  const title = `Confusion of ${table.models[model]}${table.snrs.length ? ` at ${snr}` : ""}`;
  return { data, layout, title, fileWords: ["confusion", table.models[model], snr.replace("-", "minus ")] };
}

const FIGURE_BUILDERS = { snr: buildCurves, cost: buildCostPlot, confusion: buildConfusion };

function buildFigure(id, view, frame) {
  const { layout, ...figure } = FIGURE_BUILDERS[id](view, frame);
  const defaults = { width: frame.width, height: frame.height, font: FONT, margin: { t: frame.top, r: 8, l: 8, b: 8 } };
  return { ...figure, layout: { ...defaults, ...layout } };
}

/** Download a figure as a PNG for a slide, with a title that names its model, SNR and data. */
function saveFigure(id, view) {
  const [width, height] = [960, 540];
  const sourceLines = wrapText(view.table.title, width - 32);
  const { data, layout, title, fileWords } = buildFigure(id, view, { width, height, top: 56 + LINE_HEIGHT * sourceLines.length });
  layout.title = {
    text: escapeHtml(title), subtitle: { text: joinLines(sourceLines), font: FONT },
    font: { size: 18 }, x: 0.015, xanchor: "left", y: 1, yanchor: "top", pad: { t: 12 },
  };
  layout.height = Math.max(layout.height, height);
  const words = [view.table.name.replace(/-\w+$/, ""), ...(view.table.is_generated ? ["generated"] : []), ...fileWords];
  const filename = words.join("-").replace(/[^\p{L}\p{N}_]+/gu, "-").slice(0, 120);
  Plotly.downloadImage({ data, layout }, { format: "png", width: layout.width, height: layout.height, scale: 2, filename });
}
