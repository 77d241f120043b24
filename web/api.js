// Requests to the server that sent the page.

/** A proxy may serve the page below a prefix, with or without a last slash. */
export const root = location.origin + location.pathname.replace(/\/?$/, "/");

/** `status` is 0 if the server gave no answer. */
export class ApiError extends Error {
    constructor(status, message) {
        super(message);
        this.status = status;
    }
}

let authorization = {};

export function useKey(key) {
    // A header holds bytes, and the server compares them with its key's UTF-8.
    const bytes = Array.from(new TextEncoder().encode(key), byte => String.fromCharCode(byte)).join("");
    authorization = key ? {Authorization: `Bearer ${bytes}`} : {};
}

async function refusalOf(response) {
    const {status} = response;
    if (status === 401) {
        const given = authorization.Authorization;
        return new ApiError(
            status, given ? "The server refused this API key." : "This server needs an API key.");
    }
    const body = await response.json().catch(() => null); // a proxy's error may not be JSON
    return new ApiError(status, body?.error?.message ?? `The server answered with status ${status}.`);
}

async function request(path, options) {
    const headers = {...options.headers, ...authorization};
    const response = await fetch(root + path, {...options, headers}).catch(() => {
        throw new ApiError(0, "The server cannot be reached.");
    });
    if (!response.ok) throw await refusalOf(response);
    return response;
}

export async function getJson(path) {
    return (await request(path, {signal: AbortSignal.timeout(10000)})).json();
}

/** Yields the object of each server-sent event. It throws unless the stream reaches its [DONE]. */
export async function* postForEvents(path, body, signal) {
    const headers = {"Content-Type": "application/json"};
    const response = await request(path, {method: "POST", headers, body: JSON.stringify(body), signal});
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    while (true) {
        const {value, done} = await reader.read().catch(() => ({done: true}));
        if (done) throw new ApiError(0, "The connection was lost before the reply ended.");
        const lines = value.split("\n");
        lines[0] = unfinished + lines[0];
        unfinished = lines.pop();
        for (const line of lines.filter(line => line.startsWith("data:"))) {
            const data = line.slice("data:".length).trim();
            if (data === "[DONE]") return;
            const event = JSON.parse(data);
            if (event.error) throw new ApiError(event.error.code, event.error.message);
            yield event;
        }
    }
}
