// Elements are built from text, never from markup, so nothing in a scenario or a log is parsed as HTML.

export const $ = (selector) => document.querySelector(selector);

export function createElement(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}

// Returns a function that calls `render` only if its arguments differ from those of the previous call.
export function memoizeRender(render) {
  let previousJson;
  return (...values) => {
    const json = JSON.stringify(values);
    if (json !== previousJson) render(...values);
    previousJson = json;
  };
}

// Keyboard focus moves to the new element with the same id.
export function replaceChildren(parent, children) {
  const focusedId = parent.contains(document.activeElement) && document.activeElement.id;
  parent.replaceChildren(...children);
  if (focusedId) document.getElementById(focusedId)?.focus({preventScroll: true});
}

export const getOutcomeLabel = (outcome) => OutcomeChart.OUTCOMES[outcome].label;
