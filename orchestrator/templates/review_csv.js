// Corrections as CSV. As in all of Longtail's tables, an apostrophe keeps a spreadsheet from running text as a formula.
const FORMULA = /^'*[=+\-@\t\r]/;

function csvCell(text) {
  const isNumber = /^[-+]?\d+(\.\d+)?([eE][-+]?\d+)?$/.test(text);
  const safe = FORMULA.test(text) && !isNumber ? `'${text}` : text;
  return /[",;\r\n]|^\s|\s$/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
}

// Rows are objects. Besides `image` and `label`, only the columns that some row fills are written.
function writeCsv(rows) {
  const filled = rows.flatMap((row) => Object.keys(row).filter((name) => row[name]));
  const columns = [...new Set(["image", "label", ...filled])];
  const lines = [columns, ...rows.map((row) => columns.map((name) => row[name] ?? ""))];
  return lines.map((cells) => `${cells.map(csvCell).join(",")}\n`).join("");
}

// A spreadsheet may have saved the file with semicolons.
function readCsv(text) {
  const separator = text.match(/[,;\t]/)?.[0] ?? ",";
  const cell = new RegExp(`(?:"((?:[^"]|"")*)"|([^${separator}\\r\\n]*))(${separator}|\\r\\n?|\\n|$)`, "gy");
  const lines = [[]];
  for (const [, quoted, bare, end] of text.matchAll(cell)) {
    const value = quoted?.replaceAll('""', '"') ?? bare;
    lines.at(-1).push(value.startsWith("'") && FORMULA.test(value) ? value.slice(1) : value);
    if (end !== separator) lines.push([]);
  }
  const [header = [], ...rows] = lines.filter((cells) => cells.some(Boolean));
  const names = header.map((name) => name.trim().toLowerCase());
  if (!names.includes("image") || !names.includes("label")) throw new Error("it needs the columns image and label");
  return rows.map((cells) => Object.fromEntries(names.map((name, column) => [name, cells[column] ?? ""])));
}
