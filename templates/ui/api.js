// The HTTP client. A successful response holds the page state; any other has an `error`.

const DISCONNECTED = "ratelab ui no longer responds. Start it again, and open the new URL that it prints.";
const RETRY_DELAY = 1000;

let renderState;
let pendingCount = 0;

async function fetchJson(url, options) {
  try {
    return await (await fetch(url, options)).json();
  } catch {
    return {error: DISCONNECTED};
  }
}

// The server delays each response, which sets the polling rate.
export async function pollState(onState, onFailure) {
  renderState = onState;
  while (true) {
    const response = await fetchJson("state");
    if (response.configuration) {
      onState(response);
    } else {
      onFailure(response.error);
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY));
    }
  }
}

// Resolves when the command has completed.
export async function sendCommand(name, body = {}) {
  document.body.classList.toggle("pending", ++pendingCount > 0);
  const options = {method: "POST", headers: {"Content-Type": "application/json"}, body: JSON.stringify(body)};
  const response = await fetchJson(`commands/${name}`, options);
  if (response.configuration) renderState(response);
  document.body.classList.toggle("pending", --pendingCount > 0);
  return response;
}
