// The last lines of each limiter's decision log.

import {$, createElement, memoizeRender, replaceChildren} from "./dom.js";

function createLine({decision, time, fields}) {
  const timestamp = new Date(time * 1000).toLocaleTimeString("en-GB", {timeStyle: "medium"});
  return createElement("div", {},
    createElement("span", {class: "muted"}, timestamp), " ",
    createElement("b", {class: decision}, decision.padEnd(5)), " ",
    fields);
}

function formatTotals(lines) {
  const allowCount = lines.filter(({decision}) => decision === "ALLOW").length;
  return lines.length ? `${allowCount} ALLOW, ${lines.length - allowCount} DENY` : "";
}

const renderLogs = memoizeRender((logs, placeholder) => {
  replaceChildren($("#logs"), logs.map(([name, lines]) =>
    createElement("div", {},
      createElement("h3", {}, name, createElement("small", {}, formatTotals(lines))),
      createElement("div", {id: `log-${name}`, class: "log", tabindex: 0, role: "group", "aria-label": `Decisions of ${name}`},
        lines.length ? createElement("div", {}, lines.map(createLine)) : createElement("p", {class: "muted"}, placeholder)))));
});

export function renderDecisions({nodes, decisions, configuration}) {
  const limiters = nodes.filter(({kind}) => kind === "ratelimit");
  const placeholder = configuration.engine === "upstream" ? "envoyproxy/ratelimit has no decision log." : "No decisions.";
  renderLogs(limiters.map(({name}) => [name, decisions[name] ?? []]), placeholder);
}
