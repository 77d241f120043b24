// The images that wait to go with the next message. Each is {name, url}, with a data: URL.
import {announce, byId, element, iconButton} from "./dom.js";

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp"];

/** In base64 this fills the server's limit on a body. */
const MAX_IMAGE_MIB = 24;

let waitingImages = [];
let imagesAllowed = false;

export const thumbnail = ({name, url}) => element("img", {src: url, alt: name, title: name});

export const pendingImages = () => waitingImages;

export function setPendingImages(images) {
    waitingImages = images;
    const itemOf = image =>
        element("li", {}, thumbnail(image), iconButton("close", `Remove ${image.name}`, () => {
                    setPendingImages(waitingImages.filter(other => other !== image));
                    byId("prompt").focus();
                }));
    byId("images").replaceChildren(...images.map(itemOf));
    byId("image-problem").textContent = "";
}

export function allowImages(allowed) {
    imagesAllowed = allowed;
    byId("attach").hidden = !allowed;
}

async function readImage(file) {
    if (!imagesAllowed) throw new Error("This model does not take images.");
    if (!IMAGE_TYPES.includes(file.type)) throw new Error(`${file.name} is not a PNG, JPEG or WebP image.`);
    if (file.size > MAX_IMAGE_MIB << 20) throw new Error(`${file.name} is over ${MAX_IMAGE_MIB} MiB.`);
    return new Promise((resolve, reject) => {
        const reader = new FileReader();
        reader.onload = () => resolve({name: file.name, url: reader.result});
        reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
        reader.readAsDataURL(file);
    });
}

async function addFiles(files) {
    const results = await Promise.allSettled([...files].map(readImage));
    const images = results.flatMap(result => result.value ?? []);
    const problems = new Set(results.flatMap(result => result.reason?.message ?? []));
    setPendingImages([...waitingImages, ...images]);
    byId("image-problem").textContent = [...problems].join(" ");
    if (images.length) announce(`Attached ${images.map(image => image.name).join(", ")}`);
}

function watchDrags() {
    const on = (type, handle) => document.addEventListener(type, event => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault(); // or the browser leaves the chat to show the file
        handle(event);
    });
    const showTarget = shown => byId("drop-target").hidden = !shown;
    on("dragover", () => showTarget(imagesAllowed));
    on("dragleave", event => showTarget(imagesAllowed && event.relatedTarget));
    on("drop", event => {
        showTarget(false);
        addFiles(event.dataTransfer.files);
    });
}

export function startImages() {
    const picker = byId("picker");
    picker.accept = IMAGE_TYPES.join();
    byId("attach").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
        addFiles(picker.files);
        picker.value = "";
    });
    byId("prompt").addEventListener("paste", event => {
        const {files, types} = event.clipboardData;
        // A spreadsheet offers a picture of its cells beside their text.
        if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
        event.preventDefault();
        addFiles(files);
    });
    watchDrags();
}
