// A time series of requests, stacked by outcome. Requires uPlot and theme.css.
//
//   const chart = new OutcomeChart(element);
//   chart.show({
//     times: [0, 0.5, 1],                  // seconds; each value lasts until the next time
//     rates: {allowed: [4, 2, 2], limited: [0, 6, 6]},
//     // The remaining fields are optional.
//     limit: {label: "limit", rate: 3},    // `rate` is a number, or an array with a value or null for each time
//     faults: [{label: "stop redis", from: 0.2, to: 0.8}],  // `to` is null while the fault is active
//     boundaries: [0.5],                   // the times of window boundaries
//     unit: "/s",                          // "" for cumulative counts
//     ceiling: 10,                         // the maximum of the y axis
//     labels: {allowed: "arrived"},        // overrides the labels in the legend
//   });

class OutcomeChart {
  // In stacking order, from the bottom. `texture` is an SVG path on an 8 by 8 tile.
  static OUTCOMES = {
    allowed: {label: "allowed", opacity: 0.9, texture: ""},
    failed_open: {label: "failed open", opacity: 0.35, texture: "M-2 2L2-2M0 8L8 0M6 10L10 6"},
    limited: {label: "rate limited", opacity: 0.38, texture: ""},
    failed_closed: {label: "failed closed", opacity: 0.3, texture: "M-2 6L2 10M0 0L8 8M6-2L10 2"},
    error: {label: "error", opacity: 0.2, texture: "M0 0L8 8M0 8L8 0"},
    dropped: {label: "not sent", opacity: 0.1, texture: "M3 4H5"},
  };
  static #LABEL_FONT = "600 11px system-ui, sans-serif";

  constructor(element, height = 240) {
    this.element = element;
    this.height = height;
    this.faultLabels = Object.assign(document.createElement("div"), {className: "fault-labels"});
    element.append(this.faultLabels);
    element.classList.add("chart");
    element.tabIndex = 0;
    element.addEventListener("keydown", ({key}) => this.#moveCursor({ArrowLeft: -1, ArrowRight: 1}[key]));
    new ResizeObserver(() => this.plot?.setSize(this.#getSize())).observe(element);
    for (const query of ["(prefers-color-scheme: dark)", "print"]) {
      matchMedia(query).addEventListener("change", () => this.data && this.#buildPlot());
    }
  }

  show(data) {
    this.data = data;
    this.outcomes = Object.keys(OutcomeChart.OUTCOMES).filter((outcome) => outcome in data.rates);
    const legendKey = JSON.stringify([this.outcomes, data.limit?.label, Boolean(data.boundaries?.length)]);
    if (legendKey === this.legendKey) this.plot.setData(this.#buildColumns());
    else this.#buildPlot();
    this.legendKey = legendKey;
  }

  #moveCursor(offset) {
    if (!offset || !this.plot) return;
    const time = this.data.times[(this.plot.cursor.idx ?? -1) + offset];
    if (time !== undefined) this.plot.setCursor({left: this.plot.valToPos(time, "x"), top: 0});
  }

  #getSize() {
    return {width: this.element.clientWidth, height: this.height};
  }

  #getColor(name) {
    return getComputedStyle(this.element).getPropertyValue(`--${name}`);
  }

  #buildColumns() {
    const {times, rates, limit, boundaries} = this.data;
    let totals = times.map(() => 0);
    const columns = this.outcomes.map((outcome) => (totals = totals.map((sum, index) => sum + rates[outcome][index])));
    if (limit) columns.push(Array.isArray(limit.rate) ? limit.rate : times.map(() => limit.rate));
    if (boundaries?.length) columns.push(times.map(() => null)); // An empty series, for its legend entry.
    return [times, ...columns];
  }

  #buildPlot() {
    const areas = this.outcomes.map((outcome) => this.#buildArea(outcome));
    const series = [...areas];
    if (this.data.limit) series.push(this.#buildLine(this.data.limit.label, "text", "M0 8h6m3 0h6m3 0h6"));
    if (this.data.boundaries?.length) series.push(this.#buildLine("window boundary", "accent", "M12 0v16"));
    const grid = {stroke: this.#getColor("line"), width: 1};
    const axis = {stroke: this.#getColor("muted"), font: "12px system-ui, sans-serif", ticks: {show: false}, gap: 4};
    const compact = new Intl.NumberFormat("en", {notation: "compact", maximumSignificantDigits: 3});
    const options = {
      ...this.#getSize(),
      padding: [8, 14, 0, 0],
      cursor: {y: false, points: {show: false}},
      scales: {x: {time: false}, y: {range: (_, __, maximum) => [0, this.data.ceiling ?? (maximum || 1) * 1.05]}},
      axes: [
        {...axis, size: 26, space: 60, grid: {show: false}, values: (_, ticks) => ticks.map((tick) => `${tick} s`)},
        {...axis, size: 40, space: 28, grid, values: (_, ticks) => ticks.map(compact.format)},
      ],
      series: [{label: " ", value: (_, time) => (time == null ? "" : `at ${+time.toFixed(3)} s`)}, ...series],
      bands: areas.slice(1).map((_, index) => ({series: [index + 2, index + 1]})),
      hooks: {draw: [(plot) => this.#drawAnnotations(plot)]},
    };
    this.plot?.destroy();
    this.plot = new uPlot(options, this.#buildColumns(), this.element);
    const [timeEntry, ...entries] = this.element.querySelectorAll(".u-series");
    timeEntry.querySelector("th").remove();
    entries.forEach((entry, index) => entry.style.setProperty("--swatch", series[index].swatch));
    // A click would hide one series, and leave those above it at the wrong height.
    timeEntry.parentElement.addEventListener("click", (event) => event.stopPropagation(), {capture: true});
  }

  #buildArea(outcome) {
    const {label, opacity, texture} = OutcomeChart.OUTCOMES[outcome];
    const [unit, color] = [this.data.unit ?? "/s", this.#getColor(outcome)];
    const tile = Object.assign(document.createElement("canvas"), {width: 8 * uPlot.pxRatio, height: 8 * uPlot.pxRatio});
    const context = tile.getContext("2d");
    context.scale(tile.width / 8, tile.width / 8);
    Object.assign(context, {strokeStyle: color, fillStyle: color, lineWidth: 1.5});
    context.stroke(new Path2D(texture));
    context.globalAlpha = opacity;
    context.fillRect(0, 0, 8, 8);
    return {
      label: this.data.labels?.[outcome] ?? label,
      width: 0,
      fill: context.createPattern(tile, "repeat"),
      swatch: `url(${tile.toDataURL()}) 0 0 / 8px`,
      paths: uPlot.paths.stepped({align: 1}),
      points: {show: false},
      value: (_, __, ___, index) => (index == null ? "" : this.data.rates[outcome][index].toLocaleString("en") + unit),
    };
  }

  #buildLine(label, colorName, swatchPath) {
    const stroke = this.#getColor(colorName);
    const path = `<path d="${swatchPath}" stroke="${stroke}" stroke-width="2"/>`;
    const image = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 16">${path}</svg>`;
    return {
      label,
      stroke,
      width: 1.5,
      dash: [6 * uPlot.pxRatio, 4 * uPlot.pxRatio],
      swatch: `url("data:image/svg+xml,${encodeURIComponent(image)}") center / contain no-repeat`,
      paths: uPlot.paths.stepped({align: 1}),
      points: {show: false},
      value: () => "",
    };
  }

  // Coordinates are in CSS pixels from the left of the chart.
  #drawAnnotations(plot) {
    const {ctx: context, bbox, scales} = plot;
    const {min, max} = scales.x;
    const getX = (time) => plot.valToPos(Math.min(Math.max(time, min), max), "x", true) / uPlot.pxRatio;
    const bottom = (bbox.top + bbox.height) / uPlot.pxRatio;
    context.save();
    context.scale(uPlot.pxRatio, uPlot.pxRatio);
    Object.assign(context, {font: OutcomeChart.#LABEL_FONT, fillStyle: this.#getColor("accent")});
    for (const time of this.data.boundaries ?? []) {
      if (min <= time && time <= max) context.fillRect(getX(time) - 1, 0, 2, bottom);
    }
    const bands = (this.data.faults ?? [])
      .filter(({from, to}) => from <= max && (to ?? max) >= min)
      .map(({label, from, to}) => ({label, left: getX(from), right: Math.max(getX(to ?? max), getX(from) + 1)}));
    context.fillStyle = this.#getColor("text");
    for (const {left, right} of bands) {
      context.globalAlpha = 0.07;
      context.fillRect(left, 0, right - left, bottom);
      context.globalAlpha = 0.25;
      for (const x of [left, right - 1]) context.fillRect(Math.round(x), 0, 1, bottom);
    }
    this.#layOutLabels(bands.filter(({label}) => label), context, plot.width);
    context.restore();
  }

  // Each label takes the first row in which it overlaps no other, so none is dropped.
  #layOutLabels(bands, context, chartWidth) {
    const rowEnds = [];
    const elements = bands.sort((a, b) => a.left - b.left).map(({label, left, right}) => {
      const textWidth = context.measureText(label).width;
      const start = Math.max(Math.min(left, chartWidth - textWidth - 1), 0);
      const row = [...rowEnds, -Infinity].findIndex((end) => end + 8 <= start);
      rowEnds[row] = Math.max(start + textWidth, right);
      const element = Object.assign(document.createElement("span"), {textContent: label});
      Object.assign(element.style, {
        font: OutcomeChart.#LABEL_FONT,
        gridRow: row + 1,
        marginLeft: `${left}px`,
        width: `${right - left}px`,
        textIndent: `${start - left}px`,
      });
      return element;
    });
    this.faultLabels.replaceChildren(...elements);
  }
}
