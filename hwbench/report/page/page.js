"use strict";
// Whatever comes from a result reaches the page as text, never as HTML.
const PAGE_ROWS = 100;
const [CASE, KERNEL, DEVICE, STATUS, ERROR, TIME, GB, TFLOP, FLOOR, SPEEDUP] = Array(10).keys();
const [TRAFFIC, UNCOALESCED, IDLE, REMARKS, SIMULATED, LAUNCHES] = [10, 11, 12, 13, 14, 15];
const LAUNCHES_SHOWN = 3;
const find = (selector) => document.querySelector(selector);
const rows = JSON.parse(find("#rows").textContent).map((cells, index) => ({
  cells,
  index,
  words: [...cells.slice(CASE, ERROR), cells[REMARKS], ...cells[LAUNCHES], cells[SIMULATED] ? "simulated" : ""]
    .join(" ")
    .toLowerCase(),
}));
const headers = [...document.querySelectorAll("#results thead th")];
// Simulation has no times, and a device no counts.
headers.forEach((header, column) => {
  header.hidden = column >= TIME && rows.every((row) => row.cells[column] === null);
});
const alphabet = new Intl.Collator("en", { numeric: true });
let ordered = rows;
let matching = rows;
let first = 0;

function shown(cells, column) {
  if (column < ERROR || cells[column] === null) return cells[column] ?? "";
  const value = Number(cells[column]);
  if (column === FLOOR) return `${value.toFixed(0)}%`;
  if (column === UNCOALESCED || column === IDLE) {
    return value > 0 && value < 0.01 ? "<1%" : `${(100 * value).toFixed(0)}%`;
  }
  if (column === SPEEDUP || column === TRAFFIC) return `${value.toFixed(2)}×`;
  if (column === ERROR) return value < 1000 ? value.toFixed(2) : value.toExponential(0);
  if (value > 0 && value < 0.01) return value.toExponential(1);
  return value >= 99.95 ? value.toFixed(0) : value.toPrecision(3);
}

const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

function tableRow({ cells, index }) {
  const made = headers.map(({ hidden }, column) => element("td", { hidden, textContent: shown(cells, column) }));
  // A long id breaks after its commas.
  made[CASE].replaceChildren(...cells[CASE].split(/(?<=,)/).flatMap((part) => [part, element("wbr")]));
  if (cells[REMARKS]) made[CASE].append(element("p", { className: "aside", textContent: cells[REMARKS] }));
  const launches = cells[LAUNCHES].map((textContent) => element("p", { className: "aside", textContent }));
  if (launches.length > LAUNCHES_SHOWN) {
    const folded = made[CASE].appendChild(element("details", { className: "aside" }));
    folded.append(element("summary", { textContent: `${launches.length} launches` }), ...launches);
  } else {
    made[CASE].append(...launches);
  }
  made[STATUS].className = cells[STATUS].includes("(") ? "qualified" : cells[STATUS];
  if (document.getElementById(`failure-${index}`)) {
    made[STATUS].replaceChildren(element("a", { href: `#failure-${index}`, textContent: cells[STATUS] }));
  }
  if (cells[SIMULATED]) made[STATUS].append(element("span", { className: "tag", textContent: "simulated" }));
  const row = element("tr");
  row.append(...made);
  return row;
}

function showFrom(position) {
  first = position;
  const page = matching.slice(first, first + PAGE_ROWS);
  find("#results tbody").replaceChildren(...page.map(tableRow));
  find("#shown").textContent = page.length
    ? `${first + 1} to ${first + page.length} of ${matching.length}`
    : "No result matches";
  find("#previous").disabled = first === 0;
  find("#next").disabled = first + PAGE_ROWS >= matching.length;
}

function filter() {
  const words = find("#filter").value.toLowerCase().split(/\s+/);
  const status = find("#status").value;
  matching = ordered.filter(
    (row) => (!status || row.cells[STATUS] === status) && words.every((word) => row.words.includes(word)),
  );
  showFrom(0);
}

function sortBy(column) {
  const sign = headers[column].ariaSort === "ascending" ? -1 : 1;
  for (const header of headers) header.ariaSort = null;
  headers[column].ariaSort = sign > 0 ? "ascending" : "descending";
  const compare = column >= ERROR ? (one, other) => one - other || 0 : alphabet.compare;
  // Blanks go last, whichever way the rest are sorted.
  const blank = (row) => (row.cells[column] ?? "") === "";
  ordered = [...ordered].sort(
    (one, other) => blank(one) - blank(other) || sign * compare(one.cells[column], other.cells[column]),
  );
  filter();
}

function cellsOfPoint(event) {
  const link = event.target.closest("svg a");
  return link && rows[link.href.baseVal.replace("#result-", "")].cells;
}

document.addEventListener("mouseover", (event) => {
  const cells = cellsOfPoint(event);
  const tip = find("#tip");
  tip.hidden = !cells;
  if (!cells) return;
  const figures = [TIME, GB, TFLOP, FLOOR, SPEEDUP]
    .filter((column) => cells[column] !== null)
    .map((column) => `${headers[column].textContent} ${shown(cells, column)}`);
  tip.textContent = `${cells[KERNEL]} on ${cells[CASE]}\n${figures.join(" · ")}`;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - 460))}px`;
  tip.style.top = `${event.clientY + 14}px`;
});

document.addEventListener("click", (event) => {
  const cells = cellsOfPoint(event);
  if (cells) {
    event.preventDefault();
    find("#filter").value = `${cells[CASE]} ${cells[DEVICE]}`;
    find("#status").value = "";
    filter();
    find("#results").scrollIntoView();
  }
  const link = event.target.closest("#results td a");
  if (link) {
    const failure = find(link.hash);
    failure.open = failure.parentElement.open = true;
  }
});

headers.forEach((header, column) => header.addEventListener("click", () => sortBy(column)));
find("#filter").addEventListener("input", filter);
find("#status").addEventListener("change", filter);
find("#previous").addEventListener("click", () => showFrom(first - PAGE_ROWS));
find("#next").addEventListener("click", () => showFrom(first + PAGE_ROWS));
filter();
