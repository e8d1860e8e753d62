// The elements of index.html, and the messages that the page shows.

/** The page's elements by ID, in camel case. */
export const elements = Object.fromEntries(
  [...document.querySelectorAll("[id]")].map((element) => [
    element.id.replace(/-(.)/g, (_, letter) => letter.toUpperCase()),
    element,
  ]),
);

/** Replace the page's message with the status `text`, which may be empty. */
export function showStatus(text) {
  elements.status.textContent = text;
  elements.error.textContent = "";
}

export function showError(text) {
  elements.status.textContent = "";
  elements.error.textContent = text;
}

export function formatInteger(number) {
  return Math.round(number).toLocaleString("en");
}
