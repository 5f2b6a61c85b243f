"use strict";
// Names come from a pull request, so they reach the page only as text nodes.

const PAGE_SIZE = 50;
const MAX_LAYERS = 1000;
const FILTERS = ["search", "model", "number", "verdict"];
const VERDICT_CLASSES = new Map([["wrong", "failed-text"], ["unverified", "partial-text"]]);
const byId = (id) => document.getElementById(id);

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// Exporters spell one layer with both dots and slashes.
const plain = (text) => text.toLowerCase().replaceAll("/", ".");

// The order of a row's values is that of `Row` in tensor_table.py.
function readTensors() {
  return JSON.parse(byId("tensor-data").textContent).flatMap(({ model, rows }, modelIndex) =>
    rows.map(([layer, tensor, kind, storedAs, elements, bits, sqnr, urgency, number, verdict, detail], index) => {
      const searched = plain([layer, tensor, kind, storedAs, detail].join(" "));
      const shown = { model, layer, tensor, kind, storedAs, elements, bits, sqnr, verdict, detail };
      return { ...shown, id: `row-${modelIndex}-${index}`, modelIndex, urgency, number, searched };
    }),
  );
}

// A word that ends in a digit is not the start of a longer number: `layers.1` does not find layer 10.
function finderOf(word) {
  const escaped = word.replace(/[^a-z0-9]/g, (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`);
  return new RegExp(/\d$/.test(word) ? `${escaped}(?!\\d)` : escaped);
}

// Numbers inside names are padded, so that layer.2 sorts before layer.10. A collator takes seconds on 100,000 names.
function sortKey(value) {
  return typeof value === "string" ? value.toLowerCase().replace(/\d+/g, (digits) => digits.padStart(12, "0")) : value;
}

// Rows without a value come last in both directions.
function sorted(tensors, key, direction) {
  const keyed = tensors.filter((tensor) => tensor[key] !== null).map((tensor) => [sortKey(tensor[key]), tensor]);
  keyed.sort(([a], [b]) => direction * ((a > b) - (a < b)));
  return keyed.map(([, tensor]) => tensor).concat(tensors.filter((tensor) => tensor[key] === null));
}

// Failed and unverified tensors lead, with or without a figure, and scalars follow the matrices.
function worstFirst(tensors) {
  const figure = (tensor) => tensor.sqnr ?? -Number.MAX_VALUE;
  return [...tensors].sort((a, b) => a.urgency - b.urgency || figure(a) - figure(b));
}

function tableRow(tensor) {
  const layer = element("td", "", "layer");
  layer.append(element("code", tensor.layer));
  if (tensor.tensor) layer.append(element("div", tensor.tensor, "quiet small"));
  const verdict = element("td", tensor.verdict, VERDICT_CLASSES.get(tensor.verdict));
  if (tensor.detail) verdict.append(element("div", tensor.detail, "quiet small"));
  const row = Object.assign(element("tr", ""), { id: tensor.id });
  row.append(
    layer,
    element("td", tensor.sqnr?.toFixed(1) ?? "", "number"),
    verdict,
    element("td", tensor.model),
    element("td", tensor.kind),
    element("td", tensor.storedAs),
    element("td", tensor.bits?.toFixed(1) ?? "", "number"),
    element("td", tensor.elements.toLocaleString("en"), "number"),
  );
  return row;
}

// Only one page of rows is ever in the document, however many tensors there are.
class TensorTable {
  constructor(tensors) {
    this.tensors = tensors;
    this.buttons = [...document.querySelectorAll("#tensor-table th button")];
    const offer = (id, options) => options.forEach(([value, text]) => byId(id).append(new Option(text, value)));
    const distinct = (key) => [...new Set(tensors.map((tensor) => tensor[key]))].filter((value) => value !== null);
    offer("model", [...new Map(tensors.map((tensor) => [tensor.modelIndex, tensor.model]))]);
    offer("number", distinct("number").sort((a, b) => a - b).slice(0, MAX_LAYERS).map((number) => [number, number]));
    offer("verdict", distinct("verdict").map((verdict) => [verdict, verdict]));
    for (const id of FILTERS) byId(id).addEventListener("input", () => this.filter());
    for (const button of this.buttons) button.addEventListener("click", () => this.sortBy(button.dataset.key));
    byId("previous").addEventListener("click", () => this.turn(-1));
    byId("next").addEventListener("click", () => this.turn(1));
    this.sortBy("sqnr");
  }

  sortBy(key) {
    this.direction = key === this.key ? -this.direction : 1;
    this.key = key;
    const isWorstFirst = key === "sqnr" && this.direction > 0;
    this.ordered = isWorstFirst ? worstFirst(this.tensors) : sorted(this.tensors, key, this.direction);
    for (const button of this.buttons) {
      const order = this.direction > 0 ? "ascending" : "descending";
      button.parentElement.setAttribute("aria-sort", button.dataset.key === key ? order : "none");
    }
    this.filter();
  }

  filter() {
    const [search, model, number, verdict] = FILTERS.map((id) => byId(id).value);
    const finders = plain(search).split(/\s+/).map(finderOf);
    this.matching = this.ordered
      .filter((tensor) => !model || tensor.modelIndex === Number(model))
      .filter((tensor) => !number || tensor.number === Number(number))
      .filter((tensor) => !verdict || tensor.verdict === verdict)
      .filter((tensor) => finders.every((finder) => finder.test(tensor.searched)));
    this.showPage(0);
  }

  turn(pages) {
    this.showPage(this.page + pages);
    if (byId("filters").getBoundingClientRect().top < 0) byId("filters").scrollIntoView();
  }

  // Bring a row into the document, among those of its model.
  reveal(id) {
    const tensor = this.tensors.find((tensor) => tensor.id === id);
    if (!tensor) return;
    for (const filter of FILTERS) byId(filter).value = filter === "model" ? tensor.modelIndex : "";
    this.filter();
    this.showPage(Math.floor(this.matching.indexOf(tensor) / PAGE_SIZE));
    byId(id).classList.add("sought");
  }

  showPage(page) {
    const total = this.matching.length;
    const lastPage = Math.max(Math.ceil(total / PAGE_SIZE) - 1, 0);
    this.page = Math.min(Math.max(page, 0), lastPage);
    const start = this.page * PAGE_SIZE;
    const shown = this.matching.slice(start, start + PAGE_SIZE);
    byId("tensor-table").tBodies[0].replaceChildren(...shown.map(tableRow));
    const [first, last, all] = [start + 1, start + shown.length, total].map((count) => count.toLocaleString("en"));
    byId("count").textContent = total ? `${first} to ${last} of ${all}` : "No tensor matches";
    // A button that is really disabled would drop the keyboard's focus.
    byId("previous").setAttribute("aria-disabled", this.page === 0);
    byId("next").setAttribute("aria-disabled", this.page === lastPage);
  }
}

const table = byId("tensor-data") && new TensorTable(readTensors());

// A link unfolds what it leads to.
function follow(hash) {
  const id = hash.slice(1);
  if (id.startsWith("row-")) table?.reveal(id);
  const target = id && byId(id);
  if (!target) return;
  const section = target.closest("details");
  if (section) section.open = true;
  target.scrollIntoView({ block: id.startsWith("row-") ? "center" : "start" });
}

document.addEventListener("click", (event) => follow(event.target.closest('a[href^="#"]')?.hash ?? ""));
window.addEventListener("hashchange", () => follow(location.hash));
// After Back, the browser fills the controls in again only once the page shows.
window.addEventListener("pageshow", () => setTimeout(() => {
  table?.filter();
  if (FILTERS.every((id) => !byId(id)?.value)) follow(location.hash);
}));
