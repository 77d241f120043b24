// The conversation, and the box in which the next message is written.
import {postForEvents} from "./api.js";
import {announce, byId, copyButton, element, formatCount, formatSeconds, iconButton} from "./dom.js";
import {pendingImages, setPendingImages, thumbnail} from "./images.js";
import {Markdown} from "./markdown.js";
import {checkSettings, requestFor} from "./settings.js";

const ENDINGS = {
    length: "Cut off at the token limit",
    abort: "Aborted by the server",
    stopped: "Stopped"
};

const MAX_DRAWING_SHARE = 0.1; // of the time
const MIN_FRAME_MILLISECONDS = 40;
const MIN_TIMED_SECONDS = 0.1; // a shorter reply may arrive in one piece

const promptBox = byId("prompt");
const scroller = byId("scroller");

let turns = [];     // of {text, images, node, reply}
let running = null; // the AbortController of the reply that is arriving

/** Runs a change, and keeps the end in view unless the reader has scrolled away from it. */
function following(change) {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
    change();
    const end = scroller.scrollHeight; // forces the layout, so that a caller can time it
    if (atEnd) scroller.scrollTop = end;
}

/** An answer as it arrives. It is drawn at most once a frame, and not at all in a hidden tab. */
class Reply {
    constructor(isJson) {
        this.content = "";
        this.restUntil = 0;
        this.undrawn = {reasoning: "", content: ""};
        this.startTime = performance.now();
        const thoughts = element("div", {class: "markdown"});
        this.summary = element("summary", {}, "Thinking…");
        this.reasoning = element("details", {class: "reasoning", hidden: ""}, this.summary, thoughts);
        this.body = element("div", {class: "markdown answer"});
        this.views = {reasoning: new Markdown(thoughts), content: new Markdown(this.body)};
        this.isJson = isJson;
        const title = element("h2", {class: "unseen"}, "Model");
        this.node =
            element("article", {class: "reply", "aria-busy": "true"}, title, this.reasoning, this.body);
    }

    take({choices: [choice], usage}) {
        const content = choice?.delta.content ?? "";
        const reasoning = choice?.delta.reasoning_content ?? "";
        this.ending = choice?.finish_reason ?? this.ending;
        this.tokens = usage?.completion_tokens ?? this.tokens;
        this.lastTime = performance.now();
        this.first ??= {time: this.lastTime, tokens: this.tokens};
        if (content && !this.content && this.isJson) this.views.content.startCode("json");
        this.content += content;
        this.undrawn.content += content;
        this.undrawn.reasoning += reasoning;
        this.frame ??= requestAnimationFrame(() => this.drawFrame());
    }

    /** A growing block is laid out anew each time. Resting in proportion keeps the page responsive. */
    drawFrame() {
        const start = performance.now();
        if (start < this.restUntil) {
            this.frame = requestAnimationFrame(() => this.drawFrame());
            return;
        }
        following(() => this.draw());
        this.restUntil =
            start + Math.max((performance.now() - start) / MAX_DRAWING_SHARE, MIN_FRAME_MILLISECONDS);
    }

    draw() {
        cancelAnimationFrame(this.frame);
        this.frame = null;
        if (this.undrawn.reasoning) this.reasoning.hidden = false;
        if (this.undrawn.content) this.summary.textContent = "Reasoning";
        for (const [part, view] of Object.entries(this.views)) {
            if (this.undrawn[part]) view.append(this.undrawn[part]);
            this.undrawn[part] = "";
        }
    }

    /** The times are the browser's, so they include the network. */
    facts() {
        const facts = ENDINGS[this.ending] ? [ENDINGS[this.ending]] : [];
        if (!this.tokens) return facts;
        const seconds = (this.lastTime - this.first.time) / 1000;
        const speed = (this.tokens - this.first.tokens) / seconds;
        facts.push(`${this.tokens} token${this.tokens === 1 ? "" : "s"}`);
        if (speed > 0 && seconds >= MIN_TIMED_SECONDS) facts.push(`${formatCount(speed)} tokens/s`);
        facts.push(`first in ${formatSeconds((this.first.time - this.startTime) / 1000)}`);
        return facts;
    }

    finish(problem) {
        this.draw();
        for (const view of Object.values(this.views)) view.flush();
        this.summary.textContent = "Reasoning";
        this.node.removeAttribute("aria-busy");
        if (problem) this.node.append(element("p", {class: "problem", role: "alert"}, problem));
        this.node.append(element(
            "footer", {}, this.content ? copyButton("Copy the reply", () => this.content) : [],
            element(
                "span", {class: "last-only"}, iconButton("retry", "Retry", retry),
                iconButton("edit", "Edit the message", edit)),
            element("span", {class: "facts"}, this.facts().join(" · "))));
    }
}

function userMessage({text, images}) {
    const parts = images.map(({url}) => ({type: "image_url", image_url: {url}}));
    if (text) parts.push({type: "text", text});
    return {role: "user", content: images.length ? parts : text};
}

/** A turn that got no answer is left out, so that one bad message does not fail all later ones. */
function historyOf(turns) {
    const answered = turns.slice(0, -1).filter(turn => turn.reply.content);
    const pairOf = turn => [userMessage(turn), {role: "assistant", content: turn.reply.content}];
    return [...answered.flatMap(pairOf), userMessage(turns.at(-1))];
}

function setRunning(controller) {
    running = controller;
    const button = byId("send");
    button.title = running ? "Stop" : "Send";
    button.setAttribute("aria-label", button.title);
    button.querySelector("use").setAttribute("href", running ? "#icon-stop" : "#icon-send");
}

async function answer(turn) {
    const body = requestFor(historyOf(turns));
    const controller = new AbortController();
    turn.reply?.node.remove();
    const reply = turn.reply = new Reply("response_format" in body);
    turn.node.append(reply.node);
    scroller.scrollTop = scroller.scrollHeight;
    setRunning(controller);
    announce("The model is answering");

    let problem = "";
    try {
        for await (const event of postForEvents("v1/chat/completions", body, controller.signal))
            reply.take(event);
    } catch (error) {
        if (controller.signal.aborted)
            reply.ending = "stopped";
        else
            problem = error.message;
    }
    setRunning(null);
    following(() => reply.finish(problem));
    if (!problem && reply.node.isConnected) announce(ENDINGS[reply.ending] ?? reply.body.innerText);
}

function fitPrompt() {
    promptBox.style.height = "auto";
    promptBox.style.height = `${promptBox.scrollHeight}px`;
}

function setDraft(text, images) {
    promptBox.value = text;
    setPendingImages(images);
    fitPrompt();
}

/** On a phone this would bring up the keyboard, over the reply. */
function focusPrompt() {
    if (!matchMedia("(pointer: coarse)").matches) promptBox.focus();
}

function send(text) {
    const images = pendingImages();
    if (running || !(text.trim() || images.length) || !checkSettings()) return;
    const message = element(
        "article", {class: "message"}, element("h2", {class: "unseen"}, "You"), images.map(thumbnail),
        text ? element("p", {}, text) : []);
    const turn = {text, images, node: element("div", {class: "turn"}, message)};
    turns.push(turn);
    byId("transcript").append(turn.node);
    setDraft("", []);
    focusPrompt();
    answer(turn);
}

function retry() {
    if (running || !checkSettings()) return;
    focusPrompt();
    answer(turns.at(-1));
}

/** Takes the last message back into the box, before anything that is already there. */
function edit() {
    const {text, images, node} = turns.pop();
    node.remove();
    setDraft([text, promptBox.value].filter(Boolean).join("\n\n"), [...images, ...pendingImages()]);
    promptBox.focus();
}

function newChat() {
    running?.abort();
    turns = [];
    byId("transcript").replaceChildren();
    announce("New chat");
    focusPrompt();
}

export function startChat() {
    byId("send").addEventListener("click", () => running ? running.abort() : send(promptBox.value));
    byId("new-chat").addEventListener("click", newChat);
    for (const example of byId("examples").children)
        example.addEventListener("click", () => send(example.textContent));
    promptBox.addEventListener("input", fitPrompt);
    promptBox.addEventListener("keydown", event => {
        const composing = event.isComposing || event.keyCode === 229; // Safari gives only the second
        if (event.key !== "Enter" || event.shiftKey || composing) return;
        event.preventDefault();
        send(promptBox.value);
    });
    document.addEventListener("keydown", event => {
        if (event.key === "Escape" && !event.isComposing && !byId("settings").open) running?.abort();
    });
    focusPrompt();
}
