"use strict";
// Names come from a pull request, so they reach the page only as text nodes.

const PAGE_SIZE = 50;
const byId = (id) => document.getElementById(id);

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// A link to a model opens its section.
document.addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="#model-"]');
  if (link) byId(link.hash.slice(1)).open = true;
});

// The order of a row's values is that of `Row` in tensor_table.py.
function readTensors() {
  return JSON.parse(byId("tensor-data").textContent).flatMap(({ model, rows }) =>
    rows.map(([layer, tensor, kind, storedAs, elements, bits, sqnr, verdict, detail]) => {
      const searched = [layer, tensor, kind, storedAs, detail].join(" ").toLowerCase();
      return { model, layer, tensor, kind, storedAs, elements, bits, sqnr, verdict, detail, searched };
    }),
  );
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

function tableRow(tensor) {
  const layer = element("td", "", "layer");
  layer.append(element("code", tensor.layer));
  if (tensor.tensor) layer.title = tensor.tensor;
  const verdict = element("td", tensor.verdict, tensor.verdict === "wrong" ? "failed-text" : "");
  if (tensor.detail) verdict.append(element("div", tensor.detail, "quiet small"));
  const row = element("tr", "");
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
    for (const key of ["model", "verdict"]) {
      for (const value of new Set(tensors.map((tensor) => tensor[key]))) byId(key).append(new Option(value, value));
    }
    for (const id of ["search", "model", "verdict"]) byId(id).addEventListener("input", () => this.filter());
    for (const button of this.buttons) button.addEventListener("click", () => this.sortBy(button.dataset.key));
    byId("previous").addEventListener("click", () => this.showPage(this.page - 1));
    byId("next").addEventListener("click", () => this.showPage(this.page + 1));
    this.sortBy("sqnr");
  }

  sortBy(key) {
    this.direction = key === this.key ? -this.direction : 1;
    this.key = key;
    this.ordered = sorted(this.tensors, key, this.direction);
    for (const button of this.buttons) {
      const order = this.direction > 0 ? "ascending" : "descending";
      button.parentElement.setAttribute("aria-sort", button.dataset.key === key ? order : "none");
    }
    this.filter();
  }

  filter() {
    const words = byId("search").value.toLowerCase().split(/\s+/);
    const model = byId("model").value;
    const verdict = byId("verdict").value;
    this.matching = this.ordered
      .filter((tensor) => !model || tensor.model === model)
      .filter((tensor) => !verdict || tensor.verdict === verdict)
      .filter((tensor) => words.every((word) => tensor.searched.includes(word)));
    this.showPage(0);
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

if (byId("tensor-data")) new TensorTable(readTensors());
