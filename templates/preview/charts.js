// Draws each [data-chart] of a preview: counts over time, or clients against the limit on logarithmic axes.

function drawChart(element) {
  const {is_time: isTime, x, series, mark} = JSON.parse(element.dataset.chart);
  const getColor = (name) => getComputedStyle(element).getPropertyValue(`--${name}`);
  const getSize = () => ({width: element.clientWidth, height: 220});
  const compact = new Intl.NumberFormat("en", {notation: "compact", maximumSignificantDigits: 3});
  const formatTime = (time) => new Date(time * 1000).toISOString().slice(0, 19).replace("T", " ");
  const span = x.at(-1) - x[0];
  const timeSlice = span > 86400 ? [5, 16] : span > 900 ? [11, 16] : [11, 19];
  const formatTicks = (format) => (_, ticks) => ticks.map((tick) => (tick == null || tick < 0 ? "" : format(tick)));
  const grid = {stroke: getColor("line"), width: 1};
  const axis = {stroke: getColor("muted"), font: "12px system-ui, sans-serif", ticks: {show: false}, grid};

  function drawMark({ctx: context, bbox, valToPos}) {
    const left = valToPos(mark, "x", true);
    context.save();
    Object.assign(context, {fillStyle: getColor("accent"), textAlign: "left", textBaseline: "top"});
    context.fillRect(left - uPlot.pxRatio, bbox.top, 2 * uPlot.pxRatio, bbox.height);
    context.fillText(`suggested: ${mark.toLocaleString("en")}`, left + 6 * uPlot.pxRatio, bbox.top);
    context.restore();
  }

  const LOGARITHMIC = 3;
  const ARCSINH = 4; // Logarithmic, but with a zero.
  const options = {
    ...getSize(),
    cursor: {y: false},
    tzDate: (time) => uPlot.tzDate(new Date(time * 1000), "Etc/UTC"),
    scales: {
      x: isTime ? {} : {time: false, distr: LOGARITHMIC},
      y: {distr: isTime ? 1 : ARCSINH, range: (_, __, maximum) => [0, (maximum || 1) * (isTime ? 1.05 : 1.5)]},
    },
    axes: [
      {
        ...axis,
        size: 28,
        space: isTime ? 90 : 30,
        values: formatTicks(isTime ? (tick) => formatTime(tick).slice(...timeSlice) : compact.format),
      },
      {...axis, size: 44, values: formatTicks(compact.format)},
    ],
    series: [
      {label: " ", value: (_, value) => (value == null ? "" : isTime ? formatTime(value) : `limit ${value}`)},
      ...series.map(({label, color}) => ({
        label,
        stroke: getColor(color),
        fill: `${getColor(color)}55`,
        paths: uPlot.paths.stepped({align: 1}),
        points: {show: false},
        value: (_, value) => value?.toLocaleString("en") ?? "",
      })),
    ],
    hooks: {draw: mark ? [drawMark] : []},
  };
  const plot = new uPlot(options, [x, ...series.map(({values}) => values)], element);
  const [, ...entries] = element.querySelectorAll(".u-series");
  entries.forEach((entry, index) => entry.style.setProperty("--swatch", getColor(series[index].color)));
  new ResizeObserver(() => plot.setSize(getSize())).observe(element);
}

document.querySelectorAll("[data-chart]").forEach(drawChart);
