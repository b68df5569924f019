"use strict";
const collator = new Intl.Collator("en", { numeric: true });

const tables = [...document.querySelectorAll(".table")];
const rowsOf = box => [...box.querySelector("tbody").rows];

// Missing values go last, whichever way a column is sorted.
function sortBy(header, way) {
  const table = header.closest("table"), body = table.tBodies[0];
  const sign = way === "ascending" ? 1 : -1, numeric = header.classList.contains("n");
  for (const each of table.tHead.rows[0].cells) each.ariaSort = null;
  header.ariaSort = way;
  const keyed = [...body.rows].map(row => {
    const cell = row.cells[header.cellIndex];
    return [numeric ? cell.dataset.order : cell.textContent, row];
  });
  keyed.sort(([a], [b]) => !a || !b ? !a - !b : sign * (numeric ? a - b : collator.compare(a, b)));
  for (const [, row] of keyed) body.append(row);
}

// The page prints a minus sign, and people type a hyphen.
const typed = text => text.toLowerCase().replaceAll("\u2212", "-").trim();

// A cell's value, without its second line. Prose is a note, and no value.
const valueOf = cell => cell.matches(".prose") ? "" : typed(cell.firstChild?.textContent ?? "");

// Which rows have a word: as the whole value of the first column that has it so, such as a site or
// a label; or else within any value; and only if no value has it, within the notes.
function having(word, rows) {
  const values = rows.map(row => [...row.cells].map(valueOf));
  const column = values[0].findIndex((_, place) => values.some(own => own[place] === word));
  if (column >= 0) return values.map(own => own[column] === word);
  const found = values.map(own => own.some(value => value.includes(word)));
  return found.includes(true) ? found : rows.map(row => typed(row.textContent).includes(word));
}

function filter(box) {
  const words = typed(box.querySelector("input").value).split(/\s+/).filter(Boolean), rows = rowsOf(box);
  const found = words.map(word => having(word, rows));
  rows.forEach((row, place) => row.hidden = !found.every(own => own[place]));
  const matching = rows.filter(row => !row.hidden).length;
  box.querySelector("output").value = words.length ? `${matching} of ${rows.length} rows match \u201c${words.join(" ")}\u201d` : "";
}

// Each table's sort, filter, scroll and last opened row go into
// the browser's history, so that Back finds them again.
function remember() {
  history.replaceState(tables.map(box => {
    const sorted = box.querySelector("[aria-sort]");
    return { column: sorted?.cellIndex, way: sorted?.ariaSort, words: box.querySelector("input")?.value,
      row: box.querySelector("tr.opened")?.sectionRowIndex, top: box.querySelector(".scroll").scrollTop };
  }), "");
}

tables.forEach((box, place) => {
  const headers = box.querySelectorAll(".sortable th"), input = box.querySelector("input");
  for (const header of headers) {
    const button = document.createElement("button");
    button.append(...header.childNodes);
    header.append(button);
    header.addEventListener("click", () => {
      sortBy(header, header.ariaSort === "ascending" ? "descending" : "ascending");
      remember();
    });
  }
  input?.addEventListener("input", () => { filter(box); remember(); });
  box.addEventListener("click", event => {
    if (!event.target.closest("td a")) return;
    box.querySelector("tr.opened")?.classList.remove("opened");
    event.target.closest("tr").classList.add("opened");
    remember();
  });
  const { column, way, words, row, top } = history.state?.[place] ?? {};
  if (headers[column]) sortBy(headers[column], way);
  if (input && words) { input.value = words; filter(box); }
  const opened = rowsOf(box)[row];
  if ((way || words || opened) && box.closest("details")) box.closest("details").open = true;
  if (opened) {
    opened.classList.add("opened");
    box.querySelector(".scroll").style.contentVisibility = "visible";
    box.querySelector(".scroll").scrollTop = top;
    opened.querySelector("a")?.focus({ preventScroll: true });
  }
});
addEventListener("hashchange", remember);

// From the picture in the page, which may have been sent without its folder.
for (const link of document.querySelectorAll("a.file")) {
  const [, base64] = link.closest("figure").querySelector("img").src.split(",");
  const bytes = Uint8Array.from(atob(base64), letter => letter.charCodeAt(0));
  link.download = decodeURIComponent(link.href.split("/").at(-1));
  link.href = URL.createObjectURL(new Blob([bytes], { type: "image/svg+xml" }));
}

for (const button of document.querySelectorAll(".copy")) {
  const label = button.textContent, source = document.getElementById(button.dataset.copy);
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(source.matches("pre") ? source.textContent : source.innerText);
      button.textContent = "Copied";
    } catch {
      // A page that is served without HTTPS has no clipboard.
      getSelection().selectAllChildren(source);
      button.textContent = "Selected: now copy it";
    }
    setTimeout(() => button.textContent = label, 3000);
  });
}

// On paper nothing unfolds or scrolls. What is not to be interpreted stays folded.
let unfolded = [];
addEventListener("beforeprint", () => {
  unfolded = [...document.querySelectorAll("details:not([open], .anyway, .settings)")];
  for (const each of unfolded) each.open = true;
  for (const box of tables.filter(each => each.dataset.printed)) {
    const rows = rowsOf(box).filter(row => !row.hidden), most = Number(box.dataset.printed);
    rows.forEach((row, place) => row.classList.toggle("unprinted", place >= most));
    box.querySelector(".cut").textContent = rows.length > most ? `Cut for print: the first ${most} of ${rows.length} rows. The page itself has them all.` : "";
  }
});
addEventListener("afterprint", () => unfolded.forEach(each => each.open = false));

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
  const links = [...document.querySelectorAll("nav a[href^='#']")];
  const passed = links.filter(link => document.querySelector(link.hash).getBoundingClientRect().top < innerHeight / 3);
  for (const link of links) link.classList.toggle("here", link === (passed.at(-1) ?? links[0]));
}
addEventListener("scroll", markPlace, { passive: true });
markPlace();
