// A long table lays out only its first rows, or the first that match what was typed. That keeps the page quick.
function showRows(table) {
  const finder = table.closest("article").querySelector(".finder");
  if (!finder) return;
  const wanted = finder.querySelector("input").value.toLowerCase();
  const most = Number(table.dataset.rowsAtOnce);
  let matches = 0;
  for (const row of table.tBodies[0].rows) {
    const isMatch = [...row.cells].some((cell) => cell.textContent.toLowerCase().includes(wanted));
    matches += isMatch;
    row.hidden = !isMatch || matches > most;
  }
  const count = matches.toLocaleString("en");
  finder.querySelector("span").textContent =
    matches > most ? `The first ${most} of ${count} rows. Sort or search to see others.` : `Rows: ${count}.`;
}

function sortBy(heading) {
  const table = heading.closest("table");
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const isNumeric = heading.classList.contains("number");
  const entries = [...table.tBodies[0].rows].map((row) => {
    const text = row.cells[heading.cellIndex].textContent;
    return { row, text, number: parseFloat(text.replaceAll(",", "").replace("−", "-")) };
  });
  const compare = (a, b) => (isNumeric ? a.number - b.number : a.text.localeCompare(b.text));
  // Empty cells go last either way.
  entries.sort((a, b) => !a.text - !b.text || sign * compare(a, b) || 0);
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  table.tBodies[0].replaceChildren(...entries.map((entry) => entry.row));
  showRows(table);
}

for (const table of document.querySelectorAll("table")) {
  for (const heading of table.querySelectorAll("th")) {
    // A real button would be blank in the headings that a printer repeats on later pages.
    heading.addEventListener("click", () => sortBy(heading));
    heading.addEventListener("keydown", (event) => event.key === "Enter" && sortBy(heading));
  }
  table.closest("article").querySelector(".finder input")?.addEventListener("input", () => showRows(table));
  showRows(table);
}

// The page holds each picture once.
for (const link of document.querySelectorAll("a.png")) link.href = link.closest("article").querySelector("img").src;
