// One mark for each request of a small load. The pointer, a tap or the arrow keys select one to show its details.

import {$, createElement, getOutcomeLabel, memoizeRender} from "./dom.js";

const list = $("#marks");
let selectedIndex = -1;

function selectMark(index) {
  list.children[selectedIndex]?.removeAttribute("aria-selected");
  selectedIndex = index;
  const mark = list.children[index];
  mark?.setAttribute("aria-selected", true);
  list.setAttribute("aria-activedescendant", mark?.id ?? "");
  $("#mark-details").textContent = mark?.ariaLabel ?? "Select a mark, or use the arrow keys, for its details.";
}

for (const type of ["pointerover", "click"]) {
  list.addEventListener(type, ({target}) => target !== list && selectMark([...list.children].indexOf(target)));
}
list.addEventListener("keydown", (event) => {
  const index = {ArrowLeft: selectedIndex - 1, ArrowRight: selectedIndex + 1, Home: 0, End: Infinity}[event.key];
  if (index === undefined) return;
  event.preventDefault();
  selectMark(Math.max(0, Math.min(index, list.children.length - 1)));
});

export const renderMarks = memoizeRender((marks, markCount) => {
  list.parentElement.hidden = !markCount;
  list.classList.toggle("dense", markCount > 100);
  list.replaceChildren(...Array.from({length: markCount}, (_, index) => {
    const mark = marks[index];
    return createElement("li", {
      id: `mark-${index}`,
      role: "option",
      class: mark ? `outcome ${mark.outcome}` : "",
      "aria-label": `Request ${index + 1}: ${mark ? `${getOutcomeLabel(mark.outcome)} · ${mark.details}` : "no result"}`,
    });
  }));
  selectMark(selectedIndex);
});
