// The outcome counts of the current load with its marks or chart, and the totals of the previous loads.

import {$, createElement, getOutcomeLabel, memoizeRender} from "./dom.js";
import {renderMarks} from "./marks.js";

const DEFAULT_COUNTS = {allowed: 0, limited: 0, failed_open: 0, failed_closed: 0};
const chart = new OutcomeChart($("#chart"), 220);

const formatCount = (count) => count.toLocaleString("en");
const createOutcome = (outcome, text) => createElement("span", {class: `outcome ${outcome}`}, text);

function renderCounts(counts) {
  const visibleCounts = Object.entries(counts).filter(([outcome, count]) => count || outcome in DEFAULT_COUNTS);
  $("#counts").replaceChildren(...visibleCounts.map(([outcome, count]) =>
    createElement("div", {class: count ? outcome : `${outcome} zero`},
      createElement("dt", {}, createOutcome(outcome, getOutcomeLabel(outcome))),
      createElement("dd", {}, formatCount(count)))));
}

const renderPreviousResults = memoizeRender((previousResults) => {
  $("#previous").replaceChildren(...previousResults.map(({title, counts}) =>
    createElement("li", {},
      createElement("span", {class: "muted"}, `Previous: ${title}`),
      Object.entries(counts).map(([outcome, count]) =>
        count && createOutcome(outcome, `${formatCount(count)} ${getOutcomeLabel(outcome)}`)))));
});

const renderNotice = memoizeRender((notice) => {
  $("#notice").textContent = notice?.text ?? "";
});

export const renderResults = memoizeRender((results, previousResults, notice) => {
  $("#load").textContent = results?.title ?? "";
  $("#no-results").hidden = Boolean(results);
  $("#chart").hidden = !results?.chart;
  renderCounts(results?.counts ?? DEFAULT_COUNTS);
  renderNotice(notice);
  renderMarks(results?.marks, results && !results.chart ? results.planned_count : 0);
  renderPreviousResults(previousResults);
  if (results?.chart) chart.show(results.chart);
});
