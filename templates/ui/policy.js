// The policy form. It shows the lab's policy, overlaid with this tab's unapplied edits.

import {sendCommand} from "./api.js";
import {$, memoizeRender} from "./dom.js";
import {clearFieldError, showFieldError} from "./field_errors.js";

const ALGORITHMS = {
  fixed_window: ["Fixed window", "One counter, but it admits up to twice the limit around a window boundary."],
  sliding_log: ["Sliding log", "Exact over every window, but stores the time of each admitted request."],
  sliding_window: ["Sliding window", "Two counters smooth the window boundary, but only estimate the count."],
  token_bucket: ["Token bucket", "Saved tokens allow a burst, so a short interval can exceed the average rate."],
  leaky_bucket: ["Leaky bucket", "The API sees an even rate, but requests queue, and a large burst is rejected."],
};
const STORE_HINTS = {
  redis: "All limiters share one set of counters.",
  fallback: "While Redis is unreachable, each limiter counts in its own memory.",
  memory: "Each limiter has its own counters, so each admits the full limit.",
};
const FAILURE_MODE_HINTS = {
  open: "A request without a decision is admitted: the API stays available, but unprotected.",
  closed: "A request without a decision is rejected: the API is protected, but unavailable.",
};
const LIMIT_FIELDS = ["algorithm", "requests", "window", "burst"];
const LAB_FIELDS = ["store", "failure_mode"];

const form = $("#policy");
const fields = form.elements;
const edits = new Map(); // field values by `getKey`
let policy, scenarioName;

const getKey = (name, rulePath) => (LAB_FIELDS.includes(name) ? name : `${rulePath} ${name}`);
const getActiveValue = (name, rulePath) => String(policy[name] ?? policy.limits[rulePath][name] ?? "");
const getValue = (name, rulePath) => edits.get(getKey(name, rulePath)) ?? getActiveValue(name, rulePath);
const listEditedRules = () =>
  Object.keys(policy.limits).filter((rulePath) => LIMIT_FIELDS.some((name) => edits.has(getKey(name, rulePath))));

function recordEdit({name, value}) {
  const rulePath = fields.rule.value;
  if (value === getActiveValue(name, rulePath)) edits.delete(getKey(name, rulePath));
  else edits.set(getKey(name, rulePath), value);
  // Burst is hidden for other algorithms, and a hidden field must have no effect.
  if (name === "algorithm" && value !== "token_bucket") edits.delete(getKey("burst", rulePath));
}

function buildLimit(rulePath) {
  const limit = Object.fromEntries(LIMIT_FIELDS.map((name) => [name, getValue(name, rulePath)]));
  return {...limit, burst: (limit.algorithm === "token_bucket" && limit.burst) || null};
}

function renderForm() {
  const rulePath = fields.rule.value;
  for (const name of rulePath ? [...LIMIT_FIELDS, ...LAB_FIELDS] : LAB_FIELDS) fields[name].value = getValue(name, rulePath);
  fields.limit.hidden = !rulePath;
  fields.burst.parentElement.hidden = fields.algorithm.value !== "token_bucket";
  fields.burst.placeholder = fields.requests.value;
  $("#zero-hint").hidden = !/^\s*0+\s*$/.test(fields.requests.value) || fields.algorithm.value.endsWith("bucket");
  $("#algorithm-hint").textContent = ALGORITHMS[fields.algorithm.value][1];
  $("#store-hint").textContent = STORE_HINTS[fields.store.value];
  $("#failure-mode-hint").textContent = FAILURE_MODE_HINTS[fields.failure_mode.value];
  const otherRules = listEditedRules().filter((path) => path !== rulePath).map((path) => policy.limits[path].label);
  $("#edits-hint").textContent = otherRules.length ? `Also applies your edits to ${otherRules.join("; ")}.` : "";
  fields.apply.textContent = edits.size ? "Apply" : "Applied";
  fields.apply.classList.toggle("primary", edits.size > 0);
}

async function submitPolicy() {
  const submittedEdits = new Map(edits);
  const limits = Object.fromEntries(listEditedRules().map((rulePath) => [rulePath, buildLimit(rulePath)]));
  const response = await sendCommand("policy", {limits, store: fields.store.value, failure_mode: fields.failure_mode.value});
  if (response.field_path) fields.rule.value = response.field_path[1];
  for (const [key, value] of submittedEdits) if (!response.error && edits.get(key) === value) edits.delete(key);
  renderForm();
  showFieldError(form, response);
}

fields.algorithm.append(...Object.entries(ALGORITHMS).map(([name, [label]]) => new Option(label, name)));
form.addEventListener("input", ({target}) => {
  if (target !== fields.rule) recordEdit(target);
  clearFieldError(form);
  renderForm();
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  submitPolicy();
});

export const renderPolicy = memoizeRender((newPolicy, engine, newScenarioName) => {
  if (newScenarioName !== scenarioName) {
    edits.clear();
    clearFieldError(form);
  }
  [policy, scenarioName] = [newPolicy, newScenarioName];
  fields.rule.replaceChildren(...Object.entries(policy.limits).map(([path, {label}]) =>
    new Option(label, path, false, path === fields.rule.value)));
  for (const field of [fields.algorithm, ...form.querySelectorAll("[name=store]:not([value=redis])")]) {
    field.disabled = engine === "upstream";
  }
  $("#upstream-hint").hidden = engine !== "upstream";
  renderForm();
});
