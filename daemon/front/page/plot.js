// @ts-check
// The last two minutes of two figures, drawn into a section that has a legend.

import { find, make } from "./common.js";

const MAX_SPAN_MS = 120_000;
// Until there is that much, the axis grows by this.
const SPAN_STEP_MS = 15_000;
// A longer silence is shown as a gap.
const GAP_MS = 5000;
const SVG = "http://www.w3.org/2000/svg";

/** @typedef {{ms: number, values: number[]}} Sample */

/**
 * The least of 1, 2, 5, 10, 20... that is no smaller.
 * @param {number} value
 * @returns {number}
 */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return power * ([1, 2, 5].find((step) => step * power >= value) ?? 10);
}

/**
 * @param {string} className
 * @param {number[][][]} runs of points
 * @returns {SVGPathElement}
 */
function path(className, runs) {
  const made = document.createElementNS(SVG, "path");
  made.setAttribute("class", className);
  made.setAttribute("d", runs.map((points) => `M${points.join("L")}`).join(""));
  return made;
}

export class Plot {
  /** @type {Sample[]} */
  #samples = [];
  #svg = document.createElementNS(SVG, "svg");
  #scale = make("p", "axis");
  #start = make("span", "");
  /** @type {NodeListOf<HTMLElement>} */
  #legend;
  /** @type {string} */
  #unit;

  /**
   * @param {string} selector
   * @param {string} unit
   */
  constructor(selector, unit = "") {
    const section = find(selector, HTMLElement);
    this.#legend = section.querySelectorAll("b");
    this.#unit = unit;
    this.#svg.setAttribute("viewBox", "0 0 100 100");
    this.#svg.setAttribute("preserveAspectRatio", "none");
    this.#svg.setAttribute("aria-hidden", "true");
    section.append(this.#scale, this.#svg, make("p", "axis", this.#start, make("span", "", "now")));
  }

  /**
   * @param {number} ms
   * @param {number[]} values
   * @returns {void}
   */
  add(ms, values) {
    this.#samples = [...this.#samples.filter((sample) => ms - sample.ms <= MAX_SPAN_MS), { ms, values }];
    const top = roundUp(Math.max(...this.#samples.flatMap((sample) => sample.values)));
    const spanMs = SPAN_STEP_MS * Math.max(Math.ceil((ms - this.#samples[0].ms) / SPAN_STEP_MS), 1);
    this.#scale.textContent = this.#format(top);
    this.#start.textContent = `${spanMs / 1000} s ago`;
    this.#legend.forEach((figure, series) => (figure.textContent = this.#format(values[series])));
    this.#svg.replaceChildren(...values.map((_, series) => this.#draw(series, ms, spanMs, top)).reverse());
  }

  /**
   * @param {number} value
   * @returns {string}
   */
  #format(value) {
    const shown = value > 0 ? Math.max(value, 0.1) : 0;
    const digits = shown.toLocaleString(undefined, { maximumFractionDigits: value < 10 ? 1 : 0 });
    return (shown > value ? "<" : "") + digits + this.#unit;
  }

  /**
   * @param {number} series
   * @param {number} nowMs
   * @param {number} spanMs
   * @param {number} top
   * @returns {SVGGElement}
   */
  #draw(series, nowMs, spanMs, top) {
    /** @type {number[][][]} */
    const runs = [];
    this.#samples.forEach(({ ms, values }, index) => {
      if (index === 0 || ms - this.#samples[index - 1].ms > GAP_MS) {
        runs.push([]);
      }
      runs[runs.length - 1].push([100 - (100 * (nowMs - ms)) / spanMs, 100 - (100 * values[series]) / top]);
    });
    const areas = runs.map((run) => [[run[0][0], 100], ...run, [run[run.length - 1][0], 100]]);
    const group = document.createElementNS(SVG, "g");
    group.append(path("area", areas), path("line", runs));
    return group;
  }
}
