// A card for each guided lab, with the expected values and, after a run, the observed ones.

import {sendCommand} from "./api.js";
import {$, createElement, getOutcomeLabel, memoizeRender, replaceChildren} from "./dom.js";

const formatName = (name) =>
  name.replace(/\b(failed_open|failed_closed|limited)$/, getOutcomeLabel).replace("_beyond_", " beyond ");

function createExpectations({expectations, verdict}) {
  if (!verdict) {
    return createElement("ul", {class: "expected", "aria-label": "Expected"}, expectations.map(({name, expected}) =>
      createElement("li", {}, formatName(name), " ", createElement("b", {}, expected))));
  }
  const headers = ["Expected", "Observed"].map((title) => createElement("th", {class: "number", scope: "col"}, title));
  const rows = expectations.map(({name, expected, observed, met}) =>
    createElement("tr", {},
      createElement("th", {scope: "row"}, formatName(name)),
      createElement("td", {class: "number"}, expected),
      createElement("td", {class: `number observed ${met ? "pass" : "fail"}`}, observed)));
  return createElement("table", {},
    createElement("thead", {}, createElement("tr", {}, createElement("td"), headers)),
    createElement("tbody", {}, rows));
}

function createButton(name, card, isRunning) {
  const label = isRunning ? "Stop" : "Run";
  const attributes = {id: `run-${name}`, class: isRunning ? "" : "changes-lab", "aria-label": `${label} ${name}`};
  return Object.assign(createElement("button", attributes, label), {
    disabled: Boolean(card.unavailable_reason),
    onclick: () => (isRunning ? sendCommand("stop") : sendCommand("guided_lab", {name})),
  });
}

function createFooter(name, {verdict}) {
  return createElement("p", {class: "card-footer"},
    createElement("span", {class: `badge ${verdict}`}, verdict),
    createElement("a", {id: `report-${name}`, href: `reports/${name}`, target: "_blank"}, "Open the report"));
}

const createHint = (text) => createElement("p", {class: "hint"}, text);

export const renderCards = memoizeRender((cards, runningName) => {
  replaceChildren($("#cards"), Object.entries(cards).map(([name, card]) =>
    createElement("li", {id: `card-${name}`, class: name === runningName ? "card running" : "card"},
      createElement("div", {class: "heading"}, createElement("h3", {}, name), createButton(name, card, name === runningName)),
      createElement("p", {}, `${card.description}.`),
      card.unavailable_reason ? createHint(card.unavailable_reason) : createExpectations(card),
      card.failed_checks.map(createHint),
      card.verdict && createFooter(name, card))));
});
