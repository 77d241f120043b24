// The settings dialog. Its controls are named as the request's fields are.
import {root, useKey} from "./api.js";
import {byId} from "./dom.js";

const settingsDialog = byId("settings");
const settingsForm = byId("settings-form");
const controls = settingsForm.elements;

/** The key is forgotten with the tab. A browser may refuse all storage, and the page works without it. */
function withStore(control, action) {
    try {
        return action(
            control === controls.key ? sessionStorage : localStorage, `updraft ${root} ${control.name}`);
    } catch {
        return null;
    }
}

const namedControls = () => [...controls].filter(control => control.name);

function schemaProblem(text) {
    try {
        const schema = JSON.parse(text.trim() || "{}");
        return schema?.constructor === Object ? "" : "The schema must be a JSON object.";
    } catch (error) {
        return `The schema is not valid JSON: ${error.message}`;
    }
}

function applySettings() {
    controls.schema.setCustomValidity(schemaProblem(controls.schema.value));
    useKey(controls.key.value.trim());
    for (const control of namedControls())
        withStore(control, (store, name) => store.setItem(name, control.value));
}

export function openSettings(controlName) {
    if (!settingsDialog.open) settingsDialog.showModal();
    controls[controlName]?.focus();
}

/** If a setting is not valid, this opens the dialog at it. */
export function checkSettings() {
    if (settingsForm.checkValidity()) return true;
    openSettings();
    return settingsForm.reportValidity();
}

/** The body of a chat request. A control that is empty leaves its field to the server. */
export function requestFor(history) {
    const system = controls.system.value.trim();
    const schema = controls.schema.value.trim();
    const body = {
        messages: system ? [{role: "system", content: system}, ...history] : history,
        stream: true,
        stream_options: {continuous_usage_stats: true}, // so that a stopped reply has its counts too
    };
    for (const control of controls)
        if (control.type === "number" && control.value) body[control.name] = control.valueAsNumber;
    if (schema)
        body.response_format = {
            type: "json_schema",
            json_schema: {name: "reply", schema: JSON.parse(schema)}
        };
    return body;
}

export function startSettings(onClose) {
    for (const control of namedControls())
        control.value = withStore(control, (store, name) => store.getItem(name)) ?? "";
    applySettings();
    settingsForm.addEventListener("input", applySettings);
    settingsDialog.addEventListener("close", onClose);
    byId("open-settings").addEventListener("click", () => openSettings());
    byId("reset-settings").addEventListener("click", () => {
        for (const control of namedControls())
            if (control !== controls.key) control.value = "";
        applySettings();
    });
}
