// Every node is built here or written in index.html. No string is ever read as HTML.

export const byId = id => document.getElementById(id);

function fill(node, attributes, children) {
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    let text = ""; // strings in a row make one node
    for (const child of children.flat()) {
        if (child instanceof Node) node.append(...(text ? [text, child] : [child]));
        text = child instanceof Node ? "" : text + child;
    }
    if (text) node.append(text);
    return node;
}

/** A child is a node, a string or a list of those. */
export function element(tag, attributes = {}, ...children) {
    return fill(document.createElement(tag), attributes, children);
}

export function shape(tag, attributes = {}, ...children) {
    return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** One of the symbols of index.html. */
export function icon(name) {
    return shape("svg", {class: "icon", "aria-hidden": "true"}, shape("use", {href: `#icon-${name}`}));
}

export function iconButton(name, label, onClick) {
    const button =
        element("button", {type: "button", class: "plain", "aria-label": label, title: label}, icon(name));
    button.addEventListener("click", onClick);
    return button;
}

/** Says something to a screen reader. */
export function announce(text) {
    byId("announcer").replaceChildren(element("p", {}, text));
}

async function copyText(text) {
    if (navigator.clipboard) return navigator.clipboard.writeText(text);

    // Over plain HTTP, only localhost has the clipboard API.
    const supply = event => {
        event.clipboardData.setData("text/plain", text);
        event.preventDefault();
    };
    document.addEventListener("copy", supply);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", supply);
    if (!copied) throw new Error("the browser refused");
}

export function copyButton(label, getText) {
    const button = iconButton("copy", label, async () => {
        const copied = await copyText(getText()).then(() => true, () => false);
        announce(copied ? "Copied" : "The browser did not allow the copy");
        button.replaceChildren(icon(copied ? "check" : "close"));
        setTimeout(() => button.replaceChildren(icon("copy")), 1500);
    });
    return button;
}

const compactFormat = new Intl.NumberFormat("en", {notation: "compact", maximumSignificantDigits: 3});

/** Such as 81.5, 912 or 1.2K. */
export const formatCount = count => compactFormat.format(count);

export function formatSeconds(seconds) {
    if (seconds >= 0.9995) return `${formatCount(seconds)} s`;
    return `${Number((seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0))} ms`;
}

export function formatShare(share) {
    return share > 0 && share < 0.001 ? "<0.1%" : `${Number((share * 100).toFixed(share < 0.1 ? 1 : 0))}%`;
}
