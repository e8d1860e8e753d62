// The table of per-file scores. Only the current page of rows is in the document.

const PAGE_ROWS = 25;

function setUpFileTable(section) {
  const findElement = (selector) => section.querySelector(selector);
  const { names, columns, bands } = JSON.parse(findElement("script").textContent);
  const normalizeText = (text) => text.normalize().toLowerCase();
  const normalizedNames = names.map(normalizeText);
  const collator = new Intl.Collator(undefined, { numeric: true });
  const [searchInput, bandSelect, settingSelect] = ["input", ".band", ".setting"].map(findElement);
  const examples = [...document.querySelectorAll(".example")];
  const nameColumn = { title: "file" };
  let sortColumn = columns.find(({ key }) => key === "estoi");
  let isAscending = true;
  let matchingRows, pageStart;

  const getBand = () => bands[bandSelect.selectedIndex];
  const getSetting = () => getBand().settings[settingSelect.selectedIndex];

  // A row is the index of its file's name, then a value for each column.
  function compareRows(row, otherRow) {
    const sign = isAscending ? 1 : -1;
    if (sortColumn === nameColumn) {
      return sign * collator.compare(names[row[0]], names[otherRow[0]]);
    }
    const index = 1 + columns.indexOf(sortColumn);
    const [a, b] = [row[index], otherRow[index]];
    // A missing score sorts last in both directions.
    return a === null || b === null ? (a === null) - (b === null) : sign * (a - b);
  }

  function appendPlayButton(heading, name) {
    const example = examples.find(({ dataset }) => dataset.name === name);
    const version = example && findVersion(example, getSetting().label);
    if (!version) return;
    const button = heading.appendChild(document.createElement("button"));
    Object.assign(button, { textContent: "Play", ariaLabel: `Play ${name}` });
    button.onclick = () => {
      const player = version.querySelector("button");
      version.scrollIntoView({ block: "center" });
      player.focus();
      if (version.querySelector("audio").paused) player.click();
    };
  }

  function createRow([nameIndex, ...values]) {
    const row = document.createElement("tr");
    const heading = row.appendChild(document.createElement("th"));
    heading.scope = "row";
    heading.appendChild(document.createElement("span")).textContent = names[nameIndex];
    appendPlayButton(heading, names[nameIndex]);
    columns.forEach(({ title, decimals }, index) => {
      const cell = row.insertCell();
      cell.dataset.heading = title;
      cell.textContent = values[index]?.toFixed(decimals) ?? "n/a";
    });
    return row;
  }

  function describeOrder() {
    const { title, betterDirection } = sortColumn;
    if (!betterDirection) return `${title}, ${isAscending ? "ascending" : "descending"}`;
    return `${title}, ${isAscending === (betterDirection === "higher") ? "worst" : "best"} first`;
  }

  function renderPage(startIndex) {
    pageStart = startIndex;
    const pageRows = matchingRows.slice(pageStart, pageStart + PAGE_ROWS);
    findElement("tbody").replaceChildren(...pageRows.map(createRow));
    const source = `${getSetting().label}, scored at ${getBand().label}`;
    findElement("[role=status]").textContent = pageRows.length
      ? `${source}. Files ${pageStart + 1} to ${pageStart + pageRows.length} ` +
        `of ${matchingRows.length}, by ${describeOrder()}.`
      : `No file scored at ${getBand().label} matches the search.`;
    findElement(".previous").disabled = pageStart === 0;
    findElement(".next").disabled = pageStart + PAGE_ROWS >= matchingRows.length;
  }

  function updateTable() {
    const query = normalizeText(searchInput.value.trim());
    const isMatch = ([nameIndex]) => normalizedNames[nameIndex].includes(query);
    matchingRows = getSetting().rows.filter(isMatch).sort(compareRows);
    for (const { column, heading } of headings) {
      heading.ariaSort = column !== sortColumn ? null : isAscending ? "ascending" : "descending";
    }
    renderPage(0);
  }

  function selectBand() {
    const previous = settingSelect.value;
    const createOption = ({ label }) => new Option(label, label, false, label === previous);
    settingSelect.replaceChildren(...getBand().settings.map(createOption));
    updateTable();
  }

  const headings = [nameColumn, ...columns].map((column) => {
    const heading = findElement("thead tr").appendChild(document.createElement("th"));
    const button = heading.appendChild(document.createElement("button"));
    heading.scope = "col";
    button.textContent = column.title;
    button.onclick = () => {
      isAscending = column === sortColumn ? !isAscending : column.betterDirection !== "lower";
      sortColumn = column;
      updateTable();
    };
    return { column, heading };
  });
  searchInput.oninput = settingSelect.onchange = updateTable;
  bandSelect.onchange = selectBand;
  findElement(".previous").onclick = () => renderPage(pageStart - PAGE_ROWS);
  findElement(".next").onclick = () => renderPage(pageStart + PAGE_ROWS);
  selectBand();
}

setUpFileTable(document.querySelector("#files"));
