// The server's own API. Addresses are relative, so the page works behind a proxy that adds a prefix.

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

function explained({ message, code }) {
  return code === "context_length_exceeded" ? `This chat is too long: ${message}. Start a new one.` : message;
}

async function request(path, key, options = {}) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  let response;
  try {
    response = await fetch(path, { ...options, headers });
  } catch {
    throw new ApiError("The server cannot be reached. Is it still running?");
  }
  if (response.status === 401) {
    throw new ApiError(key ? "The API key is wrong." : "This server needs an API key.", response.status);
  }
  if (!response.ok) {
    const { error } = await response.json().catch(() => ({}));
    throw new ApiError(error ? explained(error) : `The server answered ${response.status}.`, response.status);
  }
  return response;
}

export async function chatModels(key) {
  const { data } = await (await request("v1/models", key)).json();
  return data.filter((model) => model.capabilities.includes("chat")).map((model) => model.id);
}

export async function* chunks(body, key, signal) {
  const streamed = JSON.stringify({ ...body, stream: true, stream_options: { include_usage: true } });
  const response = await request("v1/chat/completions", key, { method: "POST", body: streamed, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new ApiError("The connection was lost before the answer had ended.");
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(explained(chunk.error));
      yield chunk;
    }
  }
}
