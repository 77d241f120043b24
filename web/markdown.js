// Markdown that arrives in pieces. A finished line is parsed once and its nodes stay. The unfinished one is
// shown on trial, and taken back when more of it comes. So the time is linear in the text's length.
import {copyButton, element} from "./dom.js";
import {parseInline} from "./inline.js";

const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)])( {1,4}|$)/;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ *(#{1,6})(?: +|$)/;
const RULE = /^ {0,3}([-*_])(?: {0,3}\1){2,200} *$/;
const UNDERLINE = /^ {0,3}(={3,}|-{3,}) *$/;
const COLUMN = /^(:?)-+(:?)$/;
const CELL_END = /(?<!\\)\|/;

const MAX_NESTING = 16;

/**
 * A longer unfinished line is parsed again only when it has grown by an eighth. Until then it grows as text.
 */
const SHORT_LINE = 1000;

const indentOf = line => /^ */.exec(line)[0].length;

function cellsOf(line) {
    const cells = line.trim().split(CELL_END);
    if (cells[0] === "") cells.shift();
    if (cells.at(-1) === "") cells.pop();
    return cells.map(cell => cell.trim().replaceAll("\\|", "|"));
}

function tableRow(tag, cells, alignments) {
    const cellOf = (cell, column) => element(tag, {class: alignments[column] ?? "left"}, parseInline(cell));
    return element("tr", {}, cells.map(cellOf));
}

/** What is left of a line inside a quote or a list item, or null if it is outside. */
function enter(container, line) {
    if (!container.list) return QUOTE.test(line) ? line.replace(QUOTE, "") : null;
    const indent = indentOf(line);
    // Models often indent by two below "1. ", where the standard asks for three.
    const inside = indent >= container.markerIndent + 2 || indent === line.length;
    return inside ? line.slice(Math.min(indent, container.indent)) : null;
}

export class Markdown {
    constructor(root) {
        this.root = root;
        this.containers = []; // the open quotes and list items, outermost first; replaced, never changed
        this.leaf = null;     // the open paragraph, code block or table
        this.line = "";       // the unfinished one
        this.shownLength = 0; // of it, when it was last parsed
        this.undo = [];
    }

    /** Makes all that follows one block of code. */
    startCode(language) {
        this.openCode(language, null, 0);
        this.tail.classList.add("wrapped");
        this.undo = [];
    }

    append(text) {
        const [first, ...later] = text.replaceAll("\r", "").split("\n");
        this.line += first;
        if (!later.length && this.shownLength > SHORT_LINE && this.line.length < this.shownLength * 1.125)
            return this.add(this.tail, new Text(first));
        for (const next of later) {
            this.takeBack();
            this.parseLine(this.line);
            this.undo = [];
            this.line = next;
        }
        this.flush();
    }

    /** Shows exactly what the text so far means. */
    flush() {
        this.takeBack();
        const {containers, leaf} = this;
        this.undo.push(() => Object.assign(this, {containers, leaf}));
        this.shownLength = this.line.length;
        if (this.line) this.parseLine(this.line);
    }

    takeBack() {
        while (this.undo.length) this.undo.pop()();
    }

    add(parent, node) {
        parent.append(node);
        this.undo.push(() => node.remove());
    }

    addBlock(node) {
        this.add(this.containers.at(-1)?.node ?? this.root, node);
        this.leaf = null;
        this.tail = node; // where more of a long line goes
    }

    parseLine(line) {
        let depth = 0;
        if (!this.leaf?.code) line = line.replace(/^\t+/, tabs => "    ".repeat(tabs.length));
        for (let rest;
             depth < this.containers.length && (rest = enter(this.containers[depth], line)) !== null; depth++)
            line = rest;

        const left = this.containers[depth];
        // Models also forget to indent the code below a list item's fence.
        if (this.leaf?.code && (!left || left.list)) return this.addCodeLine(line);
        if (left) {
            this.containers = this.containers.slice(0, depth);
            this.leaf = null;
        }
        this.addLeafLine(this.openContainers(line, left));
    }

    /**
     * Opens the quotes and items that the line starts, and returns the rest. `sibling` has just been closed.
     */
    openContainers(line, sibling) {
        for (; this.containers.length < MAX_NESTING && !RULE.test(line); sibling = null) {
            const marker = QUOTE.exec(line) ?? ITEM.exec(line);
            if (!marker) break;
            const container = marker[2] ? this.openItem(marker, sibling) : this.openQuote();
            this.containers = [...this.containers, container];
            line = line.slice(marker[0].length);
        }
        return line;
    }

    openQuote() {
        const node = element("blockquote");
        this.addBlock(node);
        return {node};
    }

    openItem([whole, spaces, bullet], sibling) {
        const kind = bullet.at(-1);
        const node = element("li");
        let list = sibling?.kind === kind && sibling.list;
        if (!list) {
            list = bullet.length > 1 ? element("ol", {start: parseInt(bullet, 10)}) : element("ul");
            this.addBlock(list);
        }
        this.add(list, node);
        return {
            node,
            list,
            kind,
            markerIndent: spaces.length,
            indent: Math.max(whole.length, spaces.length + 2)
        };
    }

    addLeafLine(line) {
        const {leaf} = this;
        const fence = FENCE.exec(line);
        const heading = HEADING.exec(line);
        if (!line.trim()) {
            this.leaf = null;
            this.tail = element("span");
        } else if (fence) {
            this.openCode(fence[3], fence[2], fence[1].length);
        } else if (heading) {
            this.addHeading(heading[1].length, line.slice(heading[0].length));
        } else if (leaf?.paragraph && UNDERLINE.test(line)) {
            this.retractLine();
            this.addHeading(line.includes("=") ? 1 : 2, leaf.text);
        } else if (RULE.test(line)) {
            this.addBlock(element("hr"));
        } else if (leaf?.rows && line.includes("|")) {
            this.add(leaf.rows, tableRow("td", cellsOf(line), leaf.alignments));
            this.tail = leaf.rows.lastChild.lastChild ?? element("span");
        } else if (!this.openTable(line)) {
            this.addParagraphLine(line.trimStart());
        }
    }

    /** The page's own headings take the first two levels. */
    addHeading(level, text) {
        this.addBlock(element(`h${Math.min(level + 2, 6)}`, {}, parseInline(text)));
    }

    addParagraphLine(text) {
        const continued = this.leaf?.paragraph;
        const paragraph = continued ?? element("p");
        const node = parseInline(text);
        if (continued)
            node.prepend(element("br"));
        else
            this.addBlock(paragraph);
        this.add(paragraph, node);
        this.tail = node;
        this.leaf = {paragraph, text, last: continued ? node : paragraph, cells: cellsOf(text)};
    }

    /** Removes the paragraph's last line, which turned out to be the head of something else. */
    retractLine() {
        const {last} = this.leaf;
        const parent = last.parentNode;
        last.remove();
        this.undo.push(() => parent.append(last));
    }

    openTable(line) {
        if (!this.leaf?.paragraph || !line.includes("|")) return false;
        const head = this.leaf.cells;
        const columns = cellsOf(line).map(cell => COLUMN.exec(cell));
        if (!columns.length || columns.length !== head.length || columns.includes(null)) return false;
        const alignments = columns.map(([, left, right]) => !right ? "left" : left ? "center" : "right");
        const rows = element("tbody");
        const table = element("table", {}, element("thead", {}, tableRow("th", head, alignments)), rows);
        this.retractLine();
        this.addBlock(
            element("div", {class: "table", tabindex: 0, role: "group", "aria-label": "Table"}, table));
        this.leaf = {rows, alignments};
        return true;
    }

    openCode(language, fence, indent) {
        const code = element("code");
        const copy = copyButton("Copy the code", () => code.textContent);
        const bar = element("div", {class: "code-bar"}, element("span", {}, language), copy);
        this.addBlock(element("div", {class: "code"}, bar, element("pre", {tabindex: 0}, code)));
        this.leaf = {code, fence, indent};
    }

    addCodeLine(line) {
        const {code, fence, indent} = this.leaf;
        const bare = line.trim();
        this.tail = code;
        if (fence && bare.startsWith(fence) && !bare.replaceAll(fence[0], "") && indentOf(line) < indent + 4)
            this.leaf = null;
        else
            this.add(
                code, new Text((code.firstChild ? "\n" : "") + line.slice(Math.min(indent, indentOf(line)))));
    }
}
