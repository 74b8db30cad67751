// A table that sorts and filters, and whose rows open into further rows or into the view of one array.

import { button, div, labelled, make } from "./dom.js";

/**
 * @typedef {object} Row
 * @property {string[]} cells As HTML.
 * @property {(string | number | null)[]} keys What each cell is sorted by. The first is the row's name.
 * @property {number | null} share The length of its bar.
 * @property {string} note
 * @property {string | null} leaf
 * @property {string | null} mark What a click marks on the view's timeline.
 * @property {Row[]} children
 * @property {boolean} isOpen
 */

/**
 * @typedef {object} TreeRecord
 * @property {{title: string, isNumeric: boolean}[]} columns
 * @property {number | null} barAfter
 * @property {Row[]} nodes
 * @property {string | null} opened
 * @property {string} search What the kernel can search, if the rows leave something out.
 */

/**
 * @typedef {object} Surroundings
 * @property {import("./kernel.js").Ask} ask
 * @property {(leaf: string) => Promise<HTMLElement>} open
 * @property {(key: string | null) => void} mark
 */

const ROWS_AT_FIRST = 200;
const UNBROKEN_NAME = 14; // letters. A longer name breaks if its table would be too wide
const natural = new Intl.Collator("en", { numeric: true }); // so that layer 10 comes after layer 9

export class Tree {
  #filter = make("input", { type: "search", spellcheck: false });
  #head = make("tr");
  #body = make("tbody");
  #detail = div("detail");
  /** @type {{column: number, sign: number} | undefined} */
  #order;
  /** @type {string | null} */
  #opened = null;
  /** @type {string | null} */
  #marked = null;
  /** @type {Row[] | undefined} The kernel's answer to the filter. */
  #found;
  #limit = ROWS_AT_FIRST;
  #record;
  #view;

  /**
   * @param {TreeRecord} record
   * @param {Surroundings} view
   */
  constructor(record, view) {
    this.#record = record;
    this.#view = view;
    this.#filter.placeholder = record.search;
    this.#filter.oninput = () => this.#search();
    const table = make("table", {}, make("thead", {}, this.#head), this.#body);
    const isLong = record.nodes.length > 3 || record.nodes.some((row) => row.children.length);
    const tools = isLong ? div("tools", labelled("Filter", this.#filter)) : "";
    this.element = div("tree", tools, div("scroller", table), this.#detail);
    this.#drawHead();
    this.#drawRows();
    if (record.opened !== null) this.#toggleLeaf(record.opened);
  }

  /** @param {TreeRecord} record */
  update(record) {
    const hasSameColumns = JSON.stringify(record.columns) === JSON.stringify(this.#record.columns);
    this.#record = record;
    if (!hasSameColumns) {
      this.#order = undefined;
      this.#drawHead();
    }
    this.#drawRows();
  }

  /** @param {string | null} key */
  mark(key) {
    this.#marked = key;
    this.#drawRows();
  }

  async #search() {
    const wanted = this.#filter.value.trim();
    const { search, columns } = this.#record;
    /** @type {Row[] | undefined} */
    let found;
    if (search && wanted) {
      // Without an answer, it filters the rows that it has.
      found = (await this.#view.ask("search", { title: columns[0].title, wanted }).catch(() => ({}))).nodes;
      if (wanted !== this.#filter.value.trim()) return;
      for (const row of found ?? []) row.isOpen = true;
    }
    this.#found = found;
    this.#drawRows();
  }

  #drawHead() {
    const cells = this.#record.columns.map(({ title, isNumeric }, column) => {
      const cell = make("th", { className: isNumeric ? "number" : "" });
      const sort = () => {
        // A third click brings back the first order, which has what is unusual at the top.
        const first = isNumeric ? -1 : 1;
        const sign = this.#order?.column === column ? this.#order.sign : 0;
        this.#order = sign === -first ? undefined : { column, sign: sign ? -first : first };
        for (const other of cells) other.ariaSort = null;
        if (this.#order) cell.ariaSort = this.#order.sign > 0 ? "ascending" : "descending";
        this.#drawRows();
      };
      cell.append(button(title, sort));
      return cell;
    });
    this.#head.replaceChildren(...this.#withBar(cells, make("th")));
  }

  /**
   * @param {HTMLElement[]} cells
   * @param {HTMLElement} bar
   */
  #withBar(cells, bar) {
    const { barAfter } = this.#record;
    return barAfter === null ? cells : cells.toSpliced(barAfter + 1, 0, bar);
  }

  /** @param {Row[]} rows */
  #sorted(rows) {
    if (!this.#order) return rows;
    const { column, sign } = this.#order;
    return rows.toSorted(({ keys: { [column]: a } }, { keys: { [column]: b } }) => {
      const isBlank = (/** @type {unknown} */ key) => key === null || key === "";
      if (isBlank(a) || isBlank(b)) return Number(isBlank(a)) - Number(isBlank(b));
      return sign * (typeof a === "number" && typeof b === "number" ? a - b : natural.compare(`${a}`, `${b}`));
    });
  }

  /**
   * The rows to show, each with its depth. A row that doesn't match stays, opened, if one below it does.
   * @param {Row[]} rows
   * @param {string} wanted
   * @returns {[Row, number][]}
   */
  #visible(rows, wanted, depth = 0) {
    return this.#sorted(rows).flatMap((row) => {
      const matches = row.keys.some((key) => typeof key === "string" && key.toLowerCase().includes(wanted));
      const below = matches && !row.isOpen ? [] : this.#visible(row.children, matches ? "" : wanted, depth + 1);
      return matches || below.length ? [[row, depth], ...below] : [];
    });
  }

  #drawRows() {
    const wanted = this.#found ? "" : this.#filter.value.trim().toLowerCase();
    const visible = this.#visible(this.#found ?? this.#record.nodes, wanted);
    const focused = [...this.#body.rows].findIndex((row) => row.matches(":focus-within"));
    this.#body.replaceChildren(...visible.slice(0, this.#limit).map(([row, depth]) => this.#makeRow(row, depth)));
    const showMore = () => {
      this.#limit *= 4;
      this.#drawRows();
    };
    const left = visible.length - this.#limit;
    const last =
      left > 0 ? button(`Show more of the other ${left.toLocaleString("en-US")}`, showMore) : "No row matches.";
    if (left > 0 || !visible.length) this.#body.append(make("tr", {}, make("td", { colSpan: 99 }, last)));
    this.#body.rows[focused]?.querySelector("button")?.focus({ preventScroll: true });
  }

  /**
   * @param {Row} row
   * @param {number} depth
   */
  #makeRow(row, depth) {
    const { columns } = this.#record;
    const cells = row.cells.map((innerHTML, n) =>
      make("td", { innerHTML, className: columns[n].isNumeric ? "number" : "" }),
    );
    const { leaf, mark, children } = row;
    const canOpen = leaf !== null || mark !== null || children.length > 0;
    const name = make(canOpen ? "button" : "span", { className: "name", innerHTML: row.cells[0] });
    name.style.minWidth = `${Math.min(String(row.keys[0]).length, UNBROKEN_NAME) + 3}ch`; // with room for its arrow
    if (children.length) name.ariaExpanded = String(row.isOpen);
    cells[0].replaceChildren(name, row.note && div("note", row.note));
    cells[0].style.paddingLeft = `${4 + 16 * depth}px`;
    const filled = div("");
    filled.style.width = `${100 * (row.share ?? 0)}%`;
    const bar = make("td", {}, row.share === null ? "" : div("bar", filled));
    const element = make("tr", { className: canOpen ? "opens" : "" }, ...this.#withBar(cells, bar));
    element.classList.toggle(
      "lit",
      (leaf !== null && leaf === this.#opened) || (mark !== null && mark === this.#marked),
    );
    element.onclick = () => {
      if (leaf !== null) return this.#toggleLeaf(leaf).then(() => this.#reveal(leaf));
      if (mark !== null) return this.#view.mark(mark === this.#marked ? null : mark);
      row.isOpen = !row.isOpen;
      this.#drawRows();
    };
    return element;
  }

  /** @param {string} leaf */
  async #toggleLeaf(leaf) {
    this.#opened = this.#opened === leaf ? null : leaf;
    this.#drawRows();
    if (this.#opened === null) return this.#detail.replaceChildren();
    if (!this.#detail.firstChild) this.#detail.append(div("soft", "Waiting for the kernel and the hosts…"));
    const shown = await this.#view.open(leaf).catch((error) => div("warning", error.message));
    if (this.#opened === leaf) this.#detail.replaceChildren(shown);
  }

  /**
   * An array's view has its full height only once it has been laid out and drawn.
   * @param {string} leaf
   */
  #reveal(leaf) {
    const scroll = () => this.#opened === leaf && this.#detail.scrollIntoView({ block: "nearest" });
    requestAnimationFrame(() => requestAnimationFrame(scroll));
  }
}
