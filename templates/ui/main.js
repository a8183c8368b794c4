// The page is rendered from the server's state, so a reload or a second tab shows the same.

import {pollState, sendCommand} from "./api.js";
import {renderDecisions} from "./decisions.js";
import {renderDiagram} from "./diagram.js";
import {$, memoizeRender} from "./dom.js";
import {renderFaultForm} from "./faults.js";
import {renderCards} from "./guided_labs.js";
import {renderPolicy} from "./policy.js";
import {renderResults} from "./results.js";
import {renderClasses} from "./traffic.js";

const renderStatus = memoizeRender((activity, error, isConnected) => {
  $("#activity").textContent = activity || "Ready";
  $("#activity").classList.toggle("busy", Boolean(activity));
  $("#error").hidden = !error;
  $("#error p").textContent = error;
  document.body.classList.toggle("disconnected", !isConnected);
  $("main").inert = !isConnected;
});

const renderHeader = memoizeRender(({lab, scenario, engine}) => {
  const limiter = engine === "upstream" ? "envoyproxy/ratelimit" : "bundled limiter";
  $("#about").textContent = `${scenario} on ${lab} · ${limiter}`;
});

function renderState(state) {
  const {configuration, guided_lab: guidedLab} = state;
  const isSending = Boolean(state.results?.is_running);
  renderStatus(state.activity || (isSending ? "Sending" : ""), state.error, true);
  renderHeader(configuration);
  renderCards(state.cards, guidedLab);
  renderDiagram(state.nodes, configuration.policy.store, isSending);
  renderResults(state.results, state.previous_results, state.notice);
  renderDecisions(state);
  renderClasses(configuration.classes);
  renderFaultForm(state.fault_forms, state.nodes.map(({name, kind}) => ({name, kind})));
  renderPolicy(configuration.policy, configuration.engine, configuration.scenario);
  for (const control of document.querySelectorAll(".changes-lab")) control.ariaDisabled = Boolean(guidedLab);
  $("[data-command=stop]").ariaDisabled = !(isSending || guidedLab);
}

// The second click of a double click would repeat the command, or hit the Stop button that replaces Run.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button:not([role=switch])")) {
    event.preventDefault();
    event.stopPropagation();
  }
}, {capture: true});

for (const button of document.querySelectorAll("[data-command]")) {
  button.addEventListener("click", () => sendCommand(button.dataset.command));
}

pollState(renderState, (error) => renderStatus("Disconnected", error, false));
