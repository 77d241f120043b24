import {root} from "./api.js";
import {startChat} from "./chat.js";
import {byId} from "./dom.js";
import {startImages} from "./images.js";
import {poll, startMonitor} from "./monitor.js";
import {openSettings, startSettings} from "./settings.js";

/** A narrow screen shows either the chat or the charts. */
function showCharts(shown) {
    document.body.classList.toggle("charts-shown", shown);
    byId("show-charts").setAttribute("aria-pressed", shown);
}

byId("show-charts")
    .addEventListener("click", () => showCharts(!document.body.classList.contains("charts-shown")));
byId("new-chat").addEventListener("click", () => showCharts(false));
byId("enter-key").addEventListener("click", () => openSettings("key"));
byId("openapi").href = `${root}openapi.json`;

startSettings(poll);
startImages();
startChat();
startMonitor();
