// What the server is and what it is doing. /stats gives running totals, and the charts show their
// differences.
import {getJson} from "./api.js";
import {Chart} from "./chart.js";
import {byId, element, formatCount, formatSeconds, formatShare} from "./dom.js";
import {allowImages} from "./images.js";

const POLL_MILLISECONDS = 1000;
const RETRY_MILLISECONDS = 3000;

/** The mean over a longer interval would hide what happened in it. */
const MAX_INTERVAL_SECONDS = 5;

const sinceStart = (part, whole, format, none) => whole ? `${format(part / whole)} overall` : none;

/** `value` gets the growth of each total and the totals, and `note` the totals. */
const MEASURES = [
    {
        id: "throughput",
        title: "Throughput",
        unit: "tokens/s",
        kind: "line",
        format: formatCount,
        leastTop: 10,
        value: grown => grown.generated_tokens / grown.clock_seconds,
        note: now => `${now.running} running, ${now.waiting} waiting`,
    },
    {
        id: "first-token",
        title: "Time to first token",
        kind: "bars",
        format: formatSeconds,
        leastTop: 0.01,
        value: grown => grown.first_token_seconds / grown.first_tokens,
        note: now => sinceStart(now.first_token_seconds, now.first_tokens, formatSeconds, "No requests yet"),
    },
    {
        id: "kv-use",
        title: "KV use",
        unit: "tokens",
        kind: "line",
        format: formatCount,
        leastTop: 100,
        value: (grown, now) => now.kv_used_tokens,
        note: ({kv_used_tokens: used, kv_pool_tokens: pool, kv_cached_tokens: cached}) =>
            `${formatShare(used / pool)} full, ${formatCount(cached)} cached`,
    },
    {
        id: "cache-hits",
        title: "Cache hits",
        kind: "bars",
        format: formatShare,
        leastTop: 1,
        value: grown => grown.cached_prompt_tokens / grown.prompt_tokens,
        note: now => sinceStart(now.cached_prompt_tokens, now.prompt_tokens, formatShare, "No requests yet"),
    },
    {
        id: "drafts",
        title: "Draft acceptance",
        kind: "bars",
        format: formatShare,
        leastTop: 1,
        value: grown => grown.accepted_drafts / grown.proposed_drafts,
        note: now => sinceStart(now.accepted_drafts, now.proposed_drafts, formatShare, "No drafts yet"),
    },
];

const charts = MEASURES.map(measure => new Chart(measure));

let lastStats = null;
let pollTimer = 0;
let polling = false;
let pollAgain = false;

function showState(state, text, problem = "") {
    byId("state").dataset.state = state;
    byId("state-text").textContent = text;
    // A screen reader would repeat an alert that is written again.
    if (byId("notice-text").textContent !== problem) byId("notice-text").textContent = problem;
    byId("notice").hidden = !problem;
    byId("enter-key").hidden = state !== "locked";
}

function showDevices(operations) {
    const rowOf = ({operation, device, remark}) => element(
        "tr", {}, element("td", {}, operation, remark ? element("small", {}, remark) : []),
        element("td", {}, element("span", {class: "device"}, device ?? "off")));
    byId("operations").replaceChildren(...operations.map(rowOf));
}

async function describeServer() {
    const [model, server, {operations}] =
        await Promise.all(["model_info", "server_info", "devices"].map(getJson));
    const ranks = server.rank_weight_bytes;
    const facts = {
        Model: model.architectures[0],
        Weights: `${formatCount(ranks.reduce((sum, bytes) => sum + bytes) / 1e6)} MB, ${server.dtype}`,
        Context: `${server.context_length.toLocaleString("en")} tokens`,
        "KV pool": `${server.max_total_num_tokens.toLocaleString("en")} tokens`,
        Device: `${server.device} (${server.device_details})`,
        Ranks: ranks.length > 1 && `${ranks.length}; the table is of the first`,
        Drafts: server.speculative_algorithm,
        Version: server.version,
    };
    const pairOf = ([name, value]) => value ? [element("dt", {}, name), element("dd", {}, value)] : [];
    byId("facts").replaceChildren(...Object.entries(facts).flatMap(pairOf));
    const [, owner, name] = model.served_model_name.match(/^(.*\/(?=[^/]))?(.*)$/s);
    byId("model").replaceChildren(element("span", {class: "owner"}, owner ?? ""), name);
    byId("model").title = model.served_model_name;
    document.title = `${model.served_model_name} · Updraft`;
    allowImages(model.has_image_understanding);
    showDevices(operations);
}

async function update() {
    const now = await getJson("stats");
    if (now.start_time !== lastStats?.start_time) { // the first reply, or the server has restarted
        await describeServer();
        for (const chart of charts) chart.clear();
        lastStats = null;
    }
    const before = now.clock_seconds - lastStats?.clock_seconds <= MAX_INTERVAL_SECONDS ? lastStats : now;
    const grown = Object.fromEntries(Object.keys(now).map(name => [name, now[name] - before[name]]));
    MEASURES.forEach(
        ({value, note}, i) =>
            charts[i].add(before.clock_seconds, now.clock_seconds, value(grown, now), note(now)));
    lastStats = now;
    const busy = now.running + now.waiting > 0;
    showState(busy ? "busy" : "ready", busy ? "Busy" : "Ready");
}

/** Asks now, and goes on asking while the tab is visible. A refused key stops it until the next call. */
export async function poll() {
    clearTimeout(pollTimer);
    pollAgain = polling;
    if (polling || document.hidden) return;
    polling = true;
    let delay = POLL_MILLISECONDS;
    try {
        await update();
    } catch (error) {
        const locked = error.status === 401;
        showState(locked ? "locked" : "offline", locked ? "Locked" : "Offline", error.message);
        delay = locked ? null : RETRY_MILLISECONDS;
    }
    polling = false;
    if (pollAgain || delay) pollTimer = setTimeout(poll, pollAgain ? 0 : delay);
}

export function startMonitor() {
    byId("charts").append(...charts.map(chart => chart.node));
    document.addEventListener("visibilitychange", poll);
    poll();
}
