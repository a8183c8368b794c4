// The traffic form.

import {sendCommand} from "./api.js";
import {$, memoizeRender} from "./dom.js";
import {clearFieldError, showFieldError} from "./field_errors.js";

const form = $("#traffic");
const {shape, traffic_class: trafficClass, clients, requests, rate, seconds} = form.elements;
let classes = {};

const listVisibleInputs = () => (shape.value === "steady" ? [rate, seconds, clients] : [requests, clients]);

function renderForm() {
  for (const input of [requests, rate, seconds]) input.parentElement.hidden = !listVisibleInputs().includes(input);
  const selected = classes[trafficClass.value];
  const request = selected?.request ?? "Every class, with the scenario’s weights.";
  const hasIdenticalClients = selected && clients.value > 1 && !selected.has_distinct_clients;
  $("#class-hint").textContent = hasIdenticalClients ? `${request}. All clients send this, so they count as one.` : request;
}

form.addEventListener("input", () => {
  clearFieldError(form);
  renderForm();
});
form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const values = [...listVisibleInputs(), trafficClass].map(({name, value}) => [name, value]);
  showFieldError(form, await sendCommand("traffic", {shape: shape.value, ...Object.fromEntries(values)}));
});

export const renderClasses = memoizeRender((newClasses) => {
  classes = newClasses;
  const names = Object.keys(classes);
  trafficClass.replaceChildren(...names.map((name) => new Option(name, name)));
  if (names.length > 1) trafficClass.add(new Option("all classes", ""));
  renderForm();
});
