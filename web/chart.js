// A small chart of the last minute, with its latest value.
import {element, shape} from "./dom.js";

const SPAN_SECONDS = 60;
const PLOT_HEIGHT = 100;

/** The least of 1, 2 and 5 times a power of ten that is at least `value`. */
function roundUp(value) {
    const power = 10 ** Math.floor(Math.log10(value));
    return [1, 2, 5, 10].map(step => step * power).find(top => top >= value) ?? value;
}

export class Chart {
    /**
     * `kind` is "line" for what always has a value, and "bars" for what has one only when something happens.
     * The axis reaches at least `leastTop`.
     */
    constructor({id, title, kind, format, unit = "", leastTop}) {
        Object.assign(this, {title, kind, format, leastTop, points: [], now: 0, pointedAge: null});
        this.value = element("b", {}, "–");
        this.note = element("p", {class: "note"});
        this.top = element("span", {class: "top", "aria-hidden": "true"});
        this.area = shape("path", {class: kind === "line" ? "area" : "bars"});
        this.line = shape("path", {class: "line"});
        this.cursor = shape("path", {class: "cursor"});
        const viewBox = `0 0 ${SPAN_SECONDS} ${PLOT_HEIGHT}`;
        this.plot = shape(
            "svg", {viewBox, preserveAspectRatio: "none", role: "img", "aria-label": title}, this.area,
            this.line, this.cursor);
        this.node = element(
            "section", {id, class: "chart"}, element("h3", {}, title),
            element("p", {class: "value"}, this.value, ` ${unit}`), this.note,
            element("div", {class: "plot"}, this.plot, this.top));
        this.plot.addEventListener("pointermove", event => {
            const box = this.plot.getBoundingClientRect();
            this.pointAt(SPAN_SECONDS * (box.right - event.clientX) / box.width);
        });
        this.plot.addEventListener("pointerleave", () => this.pointAt(null));
    }

    /** `value` holds from `start` to `end`, in seconds. It is NaN if nothing happened. */
    add(start, end, value, note) {
        if (Number.isFinite(value)) {
            this.latest = value;
            this.points.push({start, end, value});
        }
        this.now = end;
        this.noteText = note;
        this.points = this.points.filter(point => point.end > end - SPAN_SECONDS);
        this.draw();
    }

    clear() {
        this.points = [];
        this.latest = undefined;
    }

    x(time) {
        return (SPAN_SECONDS - (this.now - time)).toFixed(2);
    }

    draw() {
        const highest = Math.max(0, ...this.points.map(point => point.value));
        const top = roundUp(Math.max(highest, this.leastTop));
        const y = value => (PLOT_HEIGHT * (1 - value / top)).toFixed(1);
        if (this.kind === "line")
            this.drawLine(y);
        else
            this.drawBars(value => y(Math.max(value, top / 30)));
        this.top.textContent = this.format(top);
        const summary = this.points.length ? `at most ${this.format(highest)}` : "nothing";
        this.plot.setAttribute("aria-label", `${this.title} in the last minute: ${summary}`);
        this.pointAt(this.pointedAge);
    }

    /** The line breaks where the page was not watching. */
    drawLine(y) {
        const runs = [];
        this.points.forEach((point, i) => {
            if (point.start !== this.points[i - 1]?.end) runs.push([{...point, end: point.start}]);
            runs.at(-1).push(point);
        });
        const lineOf = run => `M${run.map(point => `${this.x(point.end)} ${y(point.value)}`).join("L")}`;
        const areaOf = run => `${lineOf(run)}V${PLOT_HEIGHT}H${this.x(run[0].end)}Z`;
        this.line.setAttribute("d", runs.map(lineOf).join(""));
        this.area.setAttribute("d", runs.map(areaOf).join(""));
    }

    drawBars(y) {
        const barOf = ({end, value}) => `M${this.x(end)} ${PLOT_HEIGHT}V${y(value)}h-0.75V${PLOT_HEIGHT}Z`;
        this.area.setAttribute("d", this.points.map(barOf).join(""));
    }

    /** Shows the point that is nearest to an age in seconds, or with null the latest. */
    pointAt(age) {
        this.pointedAge = age;
        const distance = point => Math.abs(this.now - age - point.end);
        const [point] = age === null ? [] : [...this.points].sort((a, b) => distance(a) - distance(b));
        const value = point?.value ?? this.latest;
        this.value.textContent = value === undefined ? "–" : this.format(value);
        this.note.textContent = point ? `${Math.round(this.now - point.end)} s ago` : this.noteText ?? "";
        this.cursor.setAttribute("d", point ? `M${this.x(point.end)} 0V${PLOT_HEIGHT}` : "");
    }
}
