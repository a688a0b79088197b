// Markdown as models write it, as DOM nodes. No text is ever parsed as HTML, so a reply cannot become markup.
// What is unfinished, as in a reply that is still arriving, shows as far as it goes.
import { element, highlight, inline } from "./inline.js";

const MAX_DEPTH = 12; // of lists and quotes
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *([^]*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_]) *(?:\1 *){2,}$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)])(?: +|$)/;
const DISPLAY_MATH = { "$$": "$$", "\\[": "\\]" };

const indentOf = (line) => line.search(/[^ ]|$/);
const isBlank = (line) => !line.trim();
const startsBlock = (line) =>
  [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line)) || Object.hasOwn(DISPLAY_MATH, line.trim());
const cellsOf = (line) =>
  line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));

function codeBlock(label, lines) {
  const caption = element("figcaption", [element("span", [label]), element("button", ["Copy"], "copy-code")]);
  return element("figure", [caption, element("pre", [element("code", highlight(lines.join("\n"), label.split(" ")[0]))])]);
}

// Each reader returns a node and moves past its lines, or returns nothing if the next line is not its kind.
class Blocks {
  constructor(lines, depth) {
    Object.assign(this, { lines, depth, at: 0 });
  }

  get line() {
    return this.lines[this.at];
  }

  takeWhile(belongs) {
    const start = this.at;
    while (this.line !== undefined && belongs(this.line)) this.at++;
    return this.lines.slice(start, this.at);
  }

  all() {
    const nodes = [];
    while ((this.takeWhile(isBlank), this.line !== undefined)) {
      const node = this.fence() ?? this.math() ?? this.rule() ?? this.heading() ?? this.quote() ?? this.list() ??
        this.table() ?? this.indented() ?? this.paragraph();
      node.dir = node.matches("figure") ? "ltr" : "auto";
      nodes.push(node);
    }
    return nodes;
  }

  nested(lines) {
    return this.depth < MAX_DEPTH ? new Blocks(lines, this.depth + 1).all() : [lines.join("\n")];
  }

  fence() {
    const [, indent, mark, label] = FENCE.exec(this.line) ?? [];
    if (!mark) return;
    const closes = (line) => line.trim().startsWith(mark) && !line.trim().replaceAll(mark[0], "") &&
      indentOf(line) < indent.length + 4;
    this.at++;
    const lines = this.takeWhile((line) => !closes(line));
    this.at++;
    return codeBlock(label, lines.map((line) => line.slice(Math.min(indent.length, indentOf(line)))));
  }

  math() {
    if (!Object.hasOwn(DISPLAY_MATH, this.line.trim())) return;
    const end = DISPLAY_MATH[this.lines[this.at++].trim()];
    const lines = this.takeWhile((line) => !isBlank(line) && line.trim() !== end);
    this.at++;
    return codeBlock("math", lines);
  }

  indented() {
    if (this.depth > 0 || indentOf(this.line) < 4) return;
    const lines = this.takeWhile((line) => isBlank(line) || indentOf(line) >= 4);
    while (isBlank(lines.at(-1))) lines.pop();
    return codeBlock("", lines.map((line) => line.slice(4)));
  }

  rule() {
    if (!RULE.test(this.line)) return;
    this.at++;
    return element("hr");
  }

  heading() {
    const [, marks, text] = HEADING.exec(this.line) ?? [];
    if (!marks) return;
    this.at++;
    return element(`h${marks.length}`, inline(text.replace(/ #+ *$/, "")));
  }

  quote() {
    const lines = this.takeWhile((line) => QUOTE.test(line));
    if (lines.length) return element("blockquote", this.nested(lines.map((line) => line.replace(QUOTE, ""))));
  }

  // An item holds whatever is indented two spaces past its mark: models often use fewer than CommonMark asks.
  list() {
    const first = ITEM.exec(this.line);
    if (!first) return;
    const isNumber = (item) => /\d/.test(item[2]);
    const list = element(isNumber(first) ? "ol" : "ul");
    if (isNumber(first)) list.start = parseInt(first[2]);
    for (let item = first; item && isNumber(item) === isNumber(first); item = ITEM.exec(this.line ?? "")) {
      if (RULE.test(this.line)) break;
      const head = this.lines[this.at++].slice(item[0].length).replace(/^\[ \] /, "☐ ").replace(/^\[x\] /i, "☑ ");
      const rest = this.takeWhile((line) => isBlank(line) || indentOf(line) >= item[1].length + 2 ||
        (!isBlank(this.lines[this.at - 1]) && !startsBlock(line)));
      const lines = [head, ...rest.map((line) => line.slice(Math.min(item[0].length, indentOf(line))))];
      list.append(element("li", this.nested(lines)));
    }
    return list;
  }

  startsTable() {
    const rule = this.lines[this.at + 1];
    return this.line.includes("|") && rule?.includes("|") && cellsOf(rule).every((cell) => /^:?-+:?$/.test(cell));
  }

  table() {
    if (!this.startsTable()) return;
    const [head, rule, ...body] = this.takeWhile((line) => line.includes("|")).map(cellsOf);
    const sides = rule.map((cell) => (!cell.endsWith(":") ? "" : cell.startsWith(":") ? "center" : "right"));
    const row = (cells, tag) => element("tr", cells.map((cell, i) => element(tag, inline(cell), sides[i])));
    return element("div", [element("table", [row(head, "th"), ...body.map((cells) => row(cells, "td"))])], "table");
  }

  paragraph() {
    const first = this.lines[this.at++];
    const rest = this.takeWhile((line) => !isBlank(line) && !startsBlock(line) && !this.startsTable());
    const underlined = rest.length === 1 && /^={3,} *$/.test(rest[0]);
    return underlined ? element("h1", inline(first)) : element("p", inline([first, ...rest].join("\n").trim()));
  }
}

/** Blocks that have not changed stay in place, and so does a selection within them. */
export function renderMarkdown(container, text) {
  const nodes = new Blocks(text.split(/\r\n|[\r\n]/), 0).all();
  const old = [...container.childNodes];
  nodes.forEach((node, i) => {
    if (!old[i]) container.append(node);
    else if (!old[i].isEqualNode(node)) old[i].replaceWith(node);
  });
  for (const node of old.slice(nodes.length)) node.remove();
}
