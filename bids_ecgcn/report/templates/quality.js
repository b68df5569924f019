// Marks are reasons, by the name of a person or of a run. Those that --exclude gave come with the
// page. The browser stores those that the user has made since.
const marking = JSON.parse(document.getElementById("marking").text);
const [sheet, order, tally, asking, reason] = ["sheet", "order", "tally", "asking", "reason"].map(id => document.getElementById(id));
const worstFirst = [...sheet.children], names = new Set(marking.names);
const storageKey = `bids_ecgcn marks ${location.pathname}`;
let state = { changes: {} }, current, asked;

// `change` is applied to what is stored now, since another tab may have marked runs too.
function update(change) {
  try {
    state = JSON.parse(localStorage.getItem(storageKey)) ?? state;
  } catch {
    // Then saving fails too, or replaces what could not be read.
  }
  if (!change) return;
  change();
  try {
    localStorage.setItem(storageKey, JSON.stringify(state));
  } catch {
    document.getElementById("unsaved").hidden = false;
  }
}

function marks() {
  const all = Object.entries({ ...marking.given, ...state.changes });
  return new Map(all.filter(([name]) => names.has(name)).sort());
}

const personOf = name => name.split("_")[0];

function showMarks() {
  const marked = marks();
  for (const card of worstFirst) {
    const ofPerson = marked.get(card.dataset.person), ofRun = marked.get(card.dataset.run);
    const text = ofPerson ? `Person marked: ${ofPerson}` : ofRun ? `Run marked: ${ofRun}` : "";
    if (card.lastElementChild.textContent === text) continue;
    card.lastElementChild.textContent = text;
    card.classList.toggle("marked", Boolean(text));
  }
  const people = [...marked.keys()].filter(name => name === personOf(name)).length, runs = marked.size - people;
  const place = [...sheet.children].indexOf(current) + 1;
  tally.value = `Run ${place} of ${worstFirst.length}. Marked: ${people} ${people === 1 ? "person" : "people"}, ${runs} ${runs === 1 ? "run" : "runs"}.`;
}

function choose(card) {
  current?.classList.remove("current");
  current = card;
  current.classList.add("current");
  showMarks();
}

function moveTo(card, block = "nearest") {
  asking.hidden = true;
  choose(card ?? current);
  current.style.scrollMarginTop = `${asking.closest(".bar").offsetHeight - 40}px`;
  current.focus({ preventScroll: true });
  current.scrollIntoView({ block });
  update(() => state.current = current.dataset.run);
}

function step(count) {
  const cards = [...sheet.children];
  moveTo(cards[Math.max(0, Math.min(cards.indexOf(current) + count, cards.length - 1))]);
}

const perRow = () => getComputedStyle(sheet).gridTemplateColumns.split(" ").length;

// The first run that does not wholly show goes to the top, so that none is passed unseen.
function nextScreen() {
  const below = [...sheet.children].find(card => card.getBoundingClientRect().bottom > innerHeight);
  moveTo(below ?? sheet.lastElementChild, "start");
}

function mark(name, why) {
  update(() => state.changes[name] = why);
  step(1);
}

function ask(name) {
  moveTo(current);
  asked = name;
  asking.firstElementChild.textContent = `Leave out ${name} because of`;
  asking.hidden = false;
  reason.value = marks().get(name) ?? current.dataset.flags;
  reason.focus({ preventScroll: true });
  reason.select();
}

function unmark() {
  const { person, run } = current.dataset;
  update(() => [person, run].forEach(name => delete state.changes[name]));
  moveTo(current);
}

// As in the app's own tables, text that a spreadsheet would run gets an apostrophe before it.
function cell(text) {
  const safe = text.replace(/\s+/g, " ").replace(/^(?='*([=+\-@]|n\/a$))/, "'");
  return /[",;]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
}

function download() {
  const rows = [...marks()].map(([name, why]) => [personOf(name), name === personOf(name) ? "n/a" : name, cell(why)]);
  const text = [["participant_id", "run", "reason"], ...rows].map(row => row.join("\t") + "\n").join("");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/tab-separated-values" }));
  link.download = "exclude.tsv";
  link.click();
}

function sortSheet() {
  const rank = card => {
    if (order.value === "marked") return card.matches(".marked") ? 0 : 1;
    return JSON.parse(card.dataset.ranks)[order.value] ?? 0;
  };
  const keyed = worstFirst.map(card => [rank(card), card]);
  keyed.sort(([a, one], [b, other]) => order.value === "name" ? collator.compare(one.dataset.run, other.dataset.run) : a - b);
  for (const [, card] of keyed) sheet.append(card);
}

const actions = {
  j: () => step(1),
  k: () => step(-1),
  ArrowRight: () => step(1),
  ArrowLeft: () => step(-1),
  ArrowDown: () => step(perRow()),
  ArrowUp: () => step(-perRow()),
  n: nextScreen,
  o: () => current.querySelector("a")?.click(),
  x: () => ask(current.dataset.run),
  p: () => ask(current.dataset.person),
  u: unmark,
  d: download,
};
marking.quick.forEach((why, place) => actions[place + 1] = () => mark(current.dataset.run, why));

function isInView(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

addEventListener("keydown", event => {
  if (event.key === "Escape" && !asking.hidden) return moveTo(current);
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (!actions[key] || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
  // Away from the sheet, the arrows scroll as they always do.
  if (key.startsWith("Arrow") && !isInView(sheet)) return;
  event.preventDefault();
  // No key acts on a run that cannot be seen: it first brings that run back.
  if (isInView(current) || key === "d" || (key === "n" && isInView(sheet))) actions[key]();
  else moveTo(current);
});
for (const button of document.querySelectorAll("button.key")) button.addEventListener("click", actions[button.dataset.key]);
sheet.addEventListener("click", event => {
  const card = event.target.closest(".run");
  if (card) moveTo(card);
});
asking.form.addEventListener("submit", event => {
  event.preventDefault();
  if (reason.value.trim()) mark(asked, reason.value.trim());
});
order.addEventListener("change", () => {
  update(() => state.order = order.value);
  sortSheet();
  moveTo(sheet.firstElementChild, "start");
});
addEventListener("storage", () => { update(); showMarks(); });

update();
if ([...order.options].some(option => option.value && option.value === state.order)) order.value = state.order;
choose(worstFirst.find(card => card.dataset.run === state.current) ?? worstFirst[0]);
if (order.value) {
  sortSheet();
  showMarks();
}
