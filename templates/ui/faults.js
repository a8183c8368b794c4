// The fault form. The server says which services and options each fault type takes.

import {sendCommand} from "./api.js";
import {$, memoizeRender} from "./dom.js";

const form = $("#fault");
const {fault_action: action, fault_target: target, from: peer} = form.elements;
const optionFields = [...form.elements].filter((field) => field.name && field !== action && field !== target);
let faultForms = {};
let services = [];

// `ratelimit` names all limiters, so the first one alone is `ratelimit-1`.
function listTargets(kinds) {
  return kinds.flatMap((kind) => {
    const names = services.filter((service) => service.kind === kind).map(({name}) => name);
    if (names.length < 2 || kind === "redis") return names;
    return [...names.map((name) => (name === kind ? `${kind}-1` : name)), kind];
  });
}

function replaceOptions(select, options) {
  const {value} = select;
  select.replaceChildren(...options);
  if (options.some((option) => option.value === value)) select.value = value;
}

const createOption = (name) => new Option(name, name);

function renderForm() {
  const {kinds, options} = faultForms[action.value];
  replaceOptions(target, listTargets(kinds).map(createOption));
  replaceOptions(peer, [new Option("all its links", ""), ...listTargets(kinds).map(createOption)]);
  target.parentElement.hidden = !kinds.length;
  for (const field of optionFields) field.parentElement.hidden = !options.includes(field.name);
  for (const row of form.querySelectorAll(".fields")) row.hidden = [...row.children].every((child) => child.hidden);
}

action.addEventListener("change", renderForm);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  const values = optionFields.filter((field) => !field.parentElement.hidden).map(({name, value}) => [name, value]);
  sendCommand("fault", {action: action.value, target: target.value, ...Object.fromEntries(values)});
});

export const renderFaultForm = memoizeRender((newForms, newServices) => {
  [faultForms, services] = [newForms, newServices];
  replaceOptions(action, Object.keys(faultForms).map(createOption));
  renderForm();
});
