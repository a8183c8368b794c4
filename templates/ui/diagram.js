// The lab's services in request order, with an edge for each connection.

import {sendCommand} from "./api.js";
import {$, createElement, memoizeRender, replaceChildren} from "./dom.js";

const TIERS = [["load"], ["envoy"], ["ratelimit", "echo"], ["redis", "sentinel"]];
const DEPENDENCIES = {load: ["envoy"], envoy: ["ratelimit", "echo"], ratelimit: ["redis"]};
const REGIONAL_KINDS = ["ratelimit", "redis"];
const ROLES = {load: "load", envoy: "proxy", ratelimit: "limiter", echo: "API", redis: "counters", sentinel: "Sentinel"};

let edges = [];

const isDown = ({state}) => state === "stopped" || state === "frozen";

const dependsOn = (source, target) =>
  DEPENDENCIES[source.kind]?.includes(target.kind) &&
  (source.region === target.region || !REGIONAL_KINDS.includes(target.kind));

function createSwitch({name, state}) {
  const isOn = state === "running";
  const attributes = {id: `switch-${name}`, class: "changes-lab", role: "switch", "aria-checked": isOn, "aria-label": name};
  return Object.assign(createElement("button", attributes), {onclick: () => sendCommand("switch", {name, is_on: !isOn})});
}

function createNode(node, store) {
  const role = node.kind === "ratelimit" && store === "memory" ? "in memory" : ROLES[node.kind];
  const tooltip = node.port ? {title: `${node.host}, port ${node.port}`} : {};
  return createElement("div", {id: `node-${node.name}`, class: `node ${node.kind} ${node.state}`, ...tooltip},
    createElement("b", {}, node.name),
    createElement("small", {}, role),
    createElement("span", {class: "state"}, node.state),
    node.has_switch && createSwitch(node));
}

function buildCurve(edge) {
  const origin = $("#diagram").getBoundingClientRect();
  const [source, target] = edge.map(({name}) => document.getElementById(`node-${name}`).getBoundingClientRect());
  const formatPoint = (x, y) => `${x - origin.x} ${y - origin.y}`;
  if (getComputedStyle($("#tiers")).flexDirection === "row") {
    const [y1, y2, x] = [source.y + source.height / 2, target.y + target.height / 2, (source.right + target.left) / 2];
    return `M${formatPoint(source.right, y1)} C${formatPoint(x, y1)} ${formatPoint(x, y2)} ${formatPoint(target.left, y2)}`;
  }
  const [x1, x2, y] = [source.x + source.width / 2, target.x + target.width / 2, (source.bottom + target.top) / 2];
  return `M${formatPoint(x1, source.bottom)} C${formatPoint(x1, y)} ${formatPoint(x2, y)} ${formatPoint(x2, target.top)}`;
}

function drawEdges() {
  const svg = $("#diagram svg");
  svg.replaceChildren(...edges.map((edge) => {
    const path = document.createElementNS(svg.namespaceURI, "path");
    path.setAttribute("d", buildCurve(edge));
    path.classList.toggle("down", edge.some(isDown));
    return path;
  }));
}

new ResizeObserver(drawEdges).observe($("#diagram"));

export const renderDiagram = memoizeRender((services, store, isSending) => {
  const nodes = [{name: "Locust", kind: "load", state: isSending ? "sending" : "idle"}, ...services];
  const tiers = TIERS.map((kinds) => nodes.filter(({kind}) => kinds.includes(kind))).filter((tier) => tier.length);
  replaceChildren($("#tiers"), tiers.map((tier) =>
    createElement("div", {class: "tier"}, tier.map((node) => createNode(node, store)))));
  $("#diagram").classList.toggle("active", isSending);
  edges = nodes.flatMap((source) => nodes.filter((target) => dependsOn(source, target)).map((target) => [source, target]));
  drawEdges();
});
