// One line of Markdown as nodes: code, emphasis and links. The time is linear in the line's length.
import {element} from "./dom.js";

const MARK =
    /\\[!-\/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<(?:https?:\/\/|mailto:)[^\s<>]+>|\bhttps?:\/\/[^\s<>`[\]]+/g;
const DESTINATION = /\(((?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/y;
const PUNCTUATION = /[\p{P}\p{S}]/u;
const IDEOGRAPH = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}]/u;

/** Marks that wait for their partners. Older ones become text, which bounds the depth and each search. */
const MAX_OPEN_MARKS = 16;

/** Whether a click may open it. */
const isSafe = address => /^(https?:\/\/|mailto:)/i.test(address);

function linkTo(address, content) {
    return element(
        "a", {href: address, title: address, target: "_blank", rel: "noopener noreferrer"}, content);
}

/** For the start of each run of backticks, the start of the next that is as long. */
function pairBackticks(text) {
    const partners = new Map();
    const latest = new Map();
    for (const {0: run, index} of text.matchAll(/`+/g)) {
        if (latest.has(run)) partners.set(latest.get(run), index);
        latest.set(run, index);
    }
    return partners;
}

/** Whether a mark clings to the character on its `inner` side. Chinese and Japanese put no space outside. */
function clings(inner, outer) {
    if (/\s/.test(inner)) return false;
    return !PUNCTUATION.test(inner) || /\s/.test(outer) || PUNCTUATION.test(outer) || IDEOGRAPH.test(outer);
}

class InlineParser {
    constructor(text) {
        this.text = text;
        this.at = 0;
        this.nodes = [];
        this.open = []; // indices into nodes
        this.partners = pairBackticks(text);
    }

    parse() {
        while (true) {
            MARK.lastIndex = this.at;
            const match = MARK.exec(this.text);
            this.nodes.push(this.text.slice(this.at, match?.index));
            if (!match) return this.nodes;
            const [mark] = match;
            this.at = match.index + mark.length;
            if (mark[0] === "\\")
                this.nodes.push(mark[1]);
            else if (mark[0] === "`")
                this.code(mark, match.index);
            else if (mark[0] === "<")
                this.nodes.push(linkTo(mark.slice(1, -1), mark.slice(1, -1)));
            else if (mark[0] === "h")
                this.bareAddress(mark, match.index);
            else if (mark === "]")
                this.closeLink();
            else if (mark.endsWith("["))
                this.openMark(mark);
            else
                this.emphasis(mark, match.index);
        }
    }

    openMark(mark) {
        if (this.open.length === MAX_OPEN_MARKS) this.open.shift();
        this.open.push(this.nodes.push(mark) - 1);
    }

    /** The latest open mark that ends with this character, as its place in `open`. */
    findOpen(character) {
        return this.open.findLastIndex(index => this.nodes[index].endsWith(character));
    }

    code(run, start) {
        const end = this.partners.get(start);
        if (end === undefined) return void this.nodes.push(run);
        const code = this.text.slice(this.at, end);
        const padded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
        this.nodes.push(element("code", {}, padded ? code.slice(1, -1) : code));
        this.at = end + run.length;
    }

    bareAddress(found, start) {
        const trailing = found.includes("(") ? ".,:;!?*_~'\"" : ".,:;!?*_~'\")";
        let end = found.length;
        while (trailing.includes(found[end - 1])) end--;
        const address = found.slice(0, end);
        this.nodes.push(this.findOpen("[") < 0 ? linkTo(address, address) : address);
        this.at = start + end;
    }

    /** An image becomes a link too, so that nothing is fetched without a click. */
    closeLink() {
        const place = this.findOpen("[");
        if (place < 0) return void this.nodes.push("]");
        const index = this.open[place];
        DESTINATION.lastIndex = this.at;
        const destination = DESTINATION.exec(this.text);
        if (!destination || !isSafe(destination[1])) {
            this.open.splice(place, 1);
            return void this.nodes.push("]");
        }
        const [mark, ...content] = this.nodes.splice(index);
        this.open.length = place;
        this.nodes.push(linkTo(destination[1], [mark === "![" ? "Image: " : "", ...content]));
        this.at += destination[0].length;
    }

    emphasis(run, start) {
        const before = this.text[start - 1] ?? " ";
        const after = this.text[this.at] ?? " ";
        const opens = clings(after, before);
        const closes = clings(before, after);
        const inWord =
            run[0] === "_" && opens && closes && !(PUNCTUATION.test(before) && PUNCTUATION.test(after));
        if (inWord || run.length > 3 || (run[0] === "~" && run.length !== 2))
            return void this.nodes.push(run);
        if (closes) run = this.closeEmphasis(run, opens);
        if (run && opens)
            this.openMark(run);
        else
            this.nodes.push(run);
    }

    /** Returns what is left of the run. */
    closeEmphasis(run, couldOpen) {
        for (let place; run && (place = this.findOpen(run[0])) >= 0;) {
            const index = this.open[place];
            const opener = this.nodes[index];
            if (couldOpen && opener.length + run.length === 3) break; // as in *a**b**c*
            const used = Math.min(opener.length, run.length, 2);
            const tag = run[0] === "~" ? "del" : used === 2 ? "strong" : "em";
            this.nodes.push(element(tag, {}, this.nodes.splice(index + 1)));
            this.nodes[index] = opener.slice(used);
            this.open.length = this.nodes[index] ? place + 1 : place;
            run = run.slice(used);
        }
        return run;
    }
}

export const parseInline = text => element("span", {}, new InlineParser(text).parse());
