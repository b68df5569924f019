"use strict";
const collator = new Intl.Collator("en", { numeric: true });

// Missing values go last, whichever way a column is sorted.
function sortBy(header) {
  const table = header.closest("table"), body = table.tBodies[0];
  const sign = header.ariaSort === "ascending" ? -1 : 1, numeric = header.classList.contains("n");
  for (const each of table.tHead.rows[0].cells) each.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const keyed = [...body.rows].map(row => {
    const cell = row.cells[header.cellIndex];
    return [numeric ? cell.dataset.order : cell.textContent, row];
  });
  keyed.sort(([a], [b]) => !a || !b ? !a - !b : sign * (numeric ? a - b : collator.compare(a, b)));
  for (const [, row] of keyed) body.append(row);
}

for (const header of document.querySelectorAll("table.sortable th")) {
  const button = document.createElement("button");
  button.append(...header.childNodes);
  header.append(button);
  header.addEventListener("click", () => sortBy(header));
}

for (const input of document.querySelectorAll(".filter")) {
  input.addEventListener("input", () => {
    const wanted = input.value.trim().toLowerCase();
    for (const row of input.nextElementSibling.querySelectorAll("tbody tr")) {
      row.hidden = ![...row.cells].some(cell => cell.textContent.toLowerCase().includes(wanted));
    }
  });
}

// Name the regions under the pointer. data-regions lists the axes that run over regions.
const atlases = JSON.parse(document.getElementById("regions")?.text ?? "[]");
for (const plot of document.querySelectorAll("[data-regions]")) {
  const names = atlases[plot.closest("[data-atlas]").dataset.atlas];
  plot.addEventListener("pointermove", event => {
    const box = plot.getBoundingClientRect();
    const share = { x: (event.clientX - box.left) / box.width, y: (event.clientY - box.top) / box.height };
    const under = [...plot.dataset.regions].map(axis => names[Math.floor(share[axis] * names.length)]);
    plot.title = under.length > 1 ? `row ${under[0]}\ncolumn ${under[1]}` : under[0] ?? "";
  });
}

function markPlace() {
  const links = [...document.querySelectorAll("nav a")];
  const passed = links.filter(link => document.querySelector(link.hash).getBoundingClientRect().top < innerHeight / 3);
  for (const link of links) link.classList.toggle("here", link === (passed.at(-1) ?? links[0]));
}
addEventListener("scroll", markPlace, { passive: true });
markPlace();
