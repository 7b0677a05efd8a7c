// The URL's hash is the only state: controls write to it, and `render` shows what it says.
// User text is inserted only as text nodes.
const PRINT_WIDTH = 660;
const getElement = (id) => document.getElementById(id);
const drawnFigures = {}; // serialized, by element id, to skip redrawing an unchanged figure
let parameters, view;
let isPrinting = false;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Resolve `parameters` against the data. A missing or unknown value gets its default. */
function resolveView() {
  const table = tables.find(({ name }) => name === parameters.get("table")) ?? tables[0];
  const filter = parameters.get("filter") ?? "";
  const visible = [...table.models.keys()].filter((index) => table.models[index].toLowerCase().includes(filter.trim().toLowerCase()));
  const sortIndex = table.columns.findIndex((_, index) => `${index}` === parameters.get("sort"));
  return {
    table, filter, visible, sortIndex,
    isReversed: parameters.has("reverse"),
    // Row indices by style index. An unchecked row leaves -1, so the others keep their colors.
    checked: parameters.has("checked")
      ? parameters.getAll("checked").map((name) => table.models.indexOf(name))
      : visible.slice(0, table.is_selection ? colors.length : numInitiallyChecked),
    cost: table.costs.find(({ name }) => name === parameters.get("against")) ?? table.costs[0],
    model: visible.find((index) => table.models[index] === parameters.get("model")) ?? visible[0],
    snrIndex: table.snrs.findIndex((snr) => `${snr}` === parameters.get("snr")),
  };
}

/** Set each parameter in `changes` to a value or a list. An empty list removes it. */
function updateView(changes) {
  for (const [name, values] of Object.entries({ table: view.table.name, ...changes })) {
    parameters.delete(name);
    for (const value of [values].flat()) parameters.append(name, value);
  }
  render();
  history.replaceState(null, "", `#${parameters}`);
}

function loadView() {
  parameters = new URLSearchParams(location.hash.slice(1));
  render();
}

function render() {
  const previous = view;
  view = resolveView();
  const { table, visible, filter } = view;
  if (table !== previous?.table) renderHeadings();
  if (["table", "filter", "sortIndex", "isReversed"].some((field) => view[field] !== previous?.[field])) renderRows();
  for (const checkbox of getElement("rows").querySelectorAll("input")) checkbox.checked = view.checked.includes(Number(checkbox.value));
  getElement("filter").value = filter;
  getElement("status").hidden = visible.length === table.models.length;
  getElement("status").textContent = visible.length
    ? `${visible.length} of ${table.models.length} models match “${filter.trim()}”.`
    : `No model matches “${filter.trim()}”.`;
  setOptions("table", tables.map(({ title, name }) => [title, name]), table.name);
  setOptions("against", table.costs.map(({ heading, name }) => [heading, name]), view.cost?.name);
  setOptions("model", visible.map((index) => [table.models[index], table.models[index]]), table.models[view.model]);
  setOptions("at", [["all SNRs", ""], ...table.snrs.map((snr) => [`${snr} dB`, snr])], table.snrs[view.snrIndex] ?? "");
  getElement("at").parentElement.hidden = !table.snrs.length;
  getElement("snr-section").hidden = !visible.length || !table.snrs.length;
  getElement("cost-section").hidden = !visible.length || !view.cost;
  getElement("confusion-section").hidden = !visible.length;
  renderFigures();
}

function setOptions(id, options, value) {
  getElement(id).replaceChildren(...options.map((option) => new Option(...option)));
  getElement(id).value = value;
}

function getCellClass(columnIndex) {
  const modelIndex = view.table.is_selection ? 0 : 1;
  return columnIndex === modelIndex ? "model" : columnIndex < modelIndex ? "text" : "";
}

function renderHeadings() {
  const { table } = view;
  const setItems = (id, texts) => getElement(id).replaceChildren(...texts.map((text) => createElement("li", {}, text)));
  getElement("title").textContent = table.title;
  setItems("facts", Object.entries(table.provenance).map((fact) => fact.join(": ")));
  setItems("notes", table.notes);
  const cells = table.columns.map(({ heading }, index) => {
    const onclick = () => updateView({ sort: index, reverse: view.sortIndex === index && !view.isReversed ? 1 : [] });
    const button = createElement("button", { onclick }, heading.replace(" %", "\u00a0%"));
    return createElement("th", { className: getCellClass(index), scope: "col" }, button);
  });
  getElement("headings").replaceChildren(createElement("th"), ...cells);
  getElement("scroller").scrollLeft = 0;
}

function renderRows() {
  const { table, visible, sortIndex, isReversed } = view;
  const column = table.columns[sortIndex];
  // The first click shows the best row first: the highest score, or the lowest cost.
  const isAscending = Boolean(column?.is_cost || !column?.values.length) !== isReversed;
  const sign = isAscending ? 1 : -1;
  const compareRows = (a, b) => {
    const { values, cells } = column;
    if (!values.length) return sign * (cells[a] - cells[b] || cells[a].localeCompare(cells[b], "en", { numeric: true }));
    // Missing values sort last in both directions.
    return (values[a] === null) - (values[b] === null) || sign * (values[a] - values[b]);
  };
  const createRow = (index) => {
    const checkbox = createElement("input", { type: "checkbox", value: index, autocomplete: "off", ariaLabel: table.models[index] });
    checkbox.onchange = () => toggleRow(index);
    const cells = table.columns.map(({ cells }, columnIndex) =>
      createElement("td", { className: getCellClass(columnIndex) }, createElement("div", {}, cells[index])));
    return createElement("tr", {}, createElement("td", { className: "text" }, checkbox), ...cells);
  };
  getElement("rows").replaceChildren(...(column ? visible.toSorted(compareRows) : visible).map(createRow));
  for (const [index, cell] of [...getElement("headings").children].slice(1).entries()) {
    cell.ariaSort = index !== sortIndex ? null : isAscending ? "ascending" : "descending";
  }
  getElement("scroller").scrollTop = 0;
}

function toggleRow(index) {
  const checked = [...view.checked];
  if (checked.includes(index)) checked[checked.indexOf(index)] = -1;
  else checked[checked.includes(-1) ? checked.indexOf(-1) : checked.length] = index;
  updateView({ checked: checked.map((row) => view.table.models[row] ?? "") });
}

function renderFigures() {
  for (const id of Object.keys(FIGURE_BUILDERS)) {
    const section = getElement(`${id}-section`);
    if (section.hidden) continue;
    const { data, layout } = buildFigure(id, view, { width: isPrinting ? PRINT_WIDTH : section.clientWidth, height: 440, top: 8 });
    // Dragging zooms with a mouse. On a touch screen it must scroll the page.
    const dragmode = matchMedia("(any-pointer: coarse), (max-width: 600px)").matches ? false : "zoom";
    const serialized = JSON.stringify([data, layout, dragmode]);
    if (serialized !== drawnFigures[id]) Plotly.react(id, data, { ...layout, dragmode }, { displayModeBar: false });
    drawnFigures[id] = serialized;
  }
}

function setPrinting(value) {
  isPrinting = value;
  renderFigures();
}

function start() {
  getElement("table").onchange = ({ target }) => updateView({ table: target.value, sort: [], reverse: [], checked: [], model: [] });
  getElement("filter").oninput = ({ target }) => updateView({ filter: target.value || [] });
  getElement("uncheck").onclick = () => updateView({ checked: "" });
  for (const [id, name] of Object.entries({ against: "against", model: "model", at: "snr" })) {
    getElement(id).onchange = ({ target }) => updateView({ [name]: target.value || [] });
  }
  for (const id of Object.keys(FIGURE_BUILDERS)) getElement(`save-${id}`).onclick = () => saveFigure(id, view);
  addEventListener("hashchange", loadView);
  addEventListener("beforeprint", () => setPrinting(true));
  addEventListener("afterprint", () => setPrinting(false));
  loadView();
  // The heading spans the page, and its size does not depend on the figures.
  new ResizeObserver(renderFigures).observe(document.querySelector("h1"));
}

if (tables.length) start();
