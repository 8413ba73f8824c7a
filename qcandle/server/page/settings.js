// The dialog of settings, and what they add to a request.

import * as storage from "./storage.js";

const dialog = document.getElementById("settings");
const fields = [...dialog.querySelector("form").elements].filter((field) => field.name);

export const settings = storage.loadSettings();

function showTheme() {
  document.documentElement.dataset.theme = settings.theme ?? "";
}

export function openSettings(focused = "system") {
  for (const field of fields) field.value = settings[field.name] ?? "";
  dialog.showModal();
  fields.find((field) => field.name === focused).focus();
}

export function whenSettingsClose(action) {
  dialog.onclose = () => {
    for (const field of fields.filter((field) => field.checkValidity())) settings[field.name] = field.value;
    showTheme();
    action();
  };
}

// What is left empty is left to the model's own defaults.
export function requestFor(messages) {
  const numbers = fields.filter((field) => field.type === "number" && settings[field.name]);
  const turns = messages.map(({ role, content, reasoning }) => ({ role, content, reasoning_content: reasoning }));
  return {
    ...Object.fromEntries(numbers.map(({ name }) => [name, Number(settings[name])])),
    model: settings.model,
    reasoning_effort: settings.reasoning_effort || undefined,
    reasoning_format: "auto",
    messages: settings.system?.trim() ? [{ role: "system", content: settings.system }, ...turns] : turns,
  };
}

showTheme();
