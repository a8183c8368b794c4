import {createElement} from "./dom.js";

export function clearFieldError(form) {
  form.querySelector(".field-error")?.remove();
  form.querySelector("[aria-invalid]")?.removeAttribute("aria-invalid");
}

// Shows a validation error below its field, under the label that the user sees.
export function showFieldError(form, {error, field_path: path}) {
  clearFieldError(form);
  if (!path) return;
  const field = form.elements[path.at(-1)];
  const message = `${field.labels[0].textContent.trim()}: ${error}.`;
  field.closest(".fields").after(createElement("p", {class: "field-error", role: "alert"}, message));
  field.ariaInvalid = true;
  field.focus();
}
