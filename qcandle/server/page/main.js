// The conversation that is open, and what each control does to it.

import { chatModels, chunks } from "./api.js";
import { button, element } from "./elements.js";
import { Answer, isSending, question } from "./messages.js";
import { openSettings, requestFor, settings, whenSettingsClose } from "./settings.js";
import * as storage from "./storage.js";

const byId = (id) => document.getElementById(id);
const NEAR_THE_END = 60; // pixels, within which the page follows a growing answer

let chat;
let answering; // the AbortController of the answer that is being written

function showError(error) {
  byId("error").hidden = !error;
  byId("error").textContent = error?.message ?? "";
  if (error?.status === 401) openSettings("key");
}

function attempt(action) {
  try {
    action();
  } catch (error) {
    showError(error);
  }
}

function following(draw) {
  const scroller = byId("scroller");
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END;
  draw();
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function drawChats() {
  const rows = storage.allChats().map(({ id, messages }) => {
    const title = messages[0]?.content.slice(0, 80) ?? "";
    const opener = button(title, () => open(id), "title");
    const remover = button("✕", () => confirm(`Delete "${title}"?`) && remove(id));
    opener.ariaCurrent = String(id === chat.id);
    remover.ariaLabel = `Delete "${title}"`;
    return element("li", {}, [opener, remover]);
  });
  byId("chats").replaceChildren(...rows);
}

function drawControls() {
  byId("send").hidden = Boolean(answering);
  byId("stop").hidden = !answering;
  for (const control of document.querySelectorAll(".changing")) control.disabled = Boolean(answering);
}

function drawMessages() {
  const articles = chat.messages.map((message, index) => {
    const earlier = chat.messages.slice(0, index);
    const mayReplace = (count) => index + count >= chat.messages.length || confirm("Drop the messages after this one?");
    if (message.role === "user") return question(message, (content) => mayReplace(2) && askAfter(earlier, content));
    return new Answer(message, () => mayReplace(1) && ask(earlier)).draw(false);
  });
  byId("messages").replaceChildren(...articles);
  byId("welcome").hidden = articles.length > 0;
  drawControls();
}

function open(id) {
  answering?.abort();
  chat = storage.loadChat(id) ?? storage.newChat();
  history.replaceState(null, "", chat.messages.length ? `#${chat.id}` : location.pathname);
  byId("menu").ariaExpanded = "false";
  showError();
  drawChats();
  drawMessages();
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

function remove(id) {
  if (id === chat.id) {
    chat.isDeleted = true; // so that an answer that is stopped now does not save it again
    open();
  }
  storage.deleteChat(id);
  drawChats();
}

function figures(tokens, seconds, ending) {
  const rate = tokens > 1 && seconds > 0 ? `${((tokens - 1) / seconds).toFixed(1)} tokens/s` : "";
  return [`${tokens} tokens`, rate, ending].filter(Boolean).join(" · ");
}

// Until the server's own count comes at the end, a chunk stands for a token.
async function receive(message, request, signal, redraw) {
  let tokens = 0;
  let start;
  let seconds = 0;
  let ending = "";
  try {
    for await (const { choices, usage } of chunks(request, settings.key, signal)) {
      const { content, reasoning_content: thought } = choices[0]?.delta ?? {};
      if (content || thought) {
        message.content += content ?? "";
        message.reasoning += thought ?? "";
        start ??= performance.now();
        seconds = (performance.now() - start) / 1000;
        tokens++;
      }
      if (choices[0]?.finish_reason === "length") ending = "cut short by the limit on tokens or context";
      tokens = usage?.completion_tokens ?? tokens;
      message.figures = tokens ? figures(tokens, seconds, ending) : "";
      redraw();
    }
  } catch (error) {
    message.figures = figures(tokens, seconds, signal.aborted ? "stopped" : "interrupted");
    if (!signal.aborted) throw error;
  }
}

// Answer these messages, in place of the chat's own. If nothing comes of it, the chat stays as it was.
async function ask(messages) {
  if (answering) return false;
  const asked = chat;
  const before = asked.messages;
  const message = { role: "assistant", content: "", reasoning: "" };
  const view = new Answer(message);
  const keep = () => asked.isDeleted || attempt(() => storage.saveChat(asked));
  let frame;
  const redraw = () => (frame ??= requestAnimationFrame(() => {
    frame = undefined;
    following(() => view.draw(true));
  }));

  answering = new AbortController();
  asked.messages = messages;
  showError();
  drawMessages();
  byId("messages").append(view.draw(true));
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  asked.messages = [...messages, message];
  history.replaceState(null, "", `#${asked.id}`);
  addEventListener("pagehide", keep);
  let failure;
  try {
    await receive(message, requestFor(messages), answering.signal, redraw);
  } catch (error) {
    failure = error;
  }
  removeEventListener("pagehide", keep);
  cancelAnimationFrame(frame);
  answering = undefined;

  const isNew = messages.length > before.length;
  const isKept = Boolean(message.content || message.reasoning) || (!failure && isNew);
  showError(failure);
  if (isKept) keep();
  else asked.messages = before;
  if (chat.id === asked.id) chat = asked;
  drawChats();
  following(() => {
    drawMessages();
    if (view.fold.open && chat === asked && isKept) byId("messages").lastChild.querySelector("details").open = true;
  });
  return isKept;
}

function setQuestion(text) {
  const field = byId("question");
  if (text !== undefined) field.value = text;
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight + 2}px`;
}

// A question that gets no answer goes back to where it can be sent again.
async function askAfter(earlier, content) {
  const isKept = await ask([...earlier, { role: "user", content }]);
  if (!isKept) setQuestion(content + byId("question").value);
}

function send(event) {
  event.preventDefault();
  const content = byId("question").value;
  if (answering || !content.trim()) return;
  setQuestion("");
  byId("question").focus();
  askAfter(chat.messages, content);
}

async function findModels() {
  try {
    const names = await chatModels(settings.key);
    byId("model").replaceChildren(...names.map((name) => element("option", { value: name }, [name])));
    byId("model").value = settings.model = names.includes(settings.model) ? settings.model : names[0];
    showError(names.length ? undefined : new Error("None of this server's models has a chat template."));
  } catch (error) {
    showError(error);
  }
}

byId("composer").onsubmit = send;
byId("question").onkeydown = (event) => void (isSending(event) && send(event));
byId("question").oninput = () => setQuestion();
byId("stop").onclick = () => answering?.abort();
byId("open-settings").onclick = () => openSettings();
byId("menu").onclick = ({ target }) => (target.ariaExpanded = String(target.ariaExpanded !== "true"));
byId("new-chat").onclick = () => {
  open();
  byId("question").focus();
};
byId("model").onchange = ({ target }) => {
  settings.model = target.value;
  attempt(() => storage.saveSettings(settings));
};
addEventListener("keydown", ({ key }) => key === "Escape" && !byId("settings").open && answering?.abort());
addEventListener("storage", () => {
  drawChats();
  const changed = storage.loadChat(chat.id);
  if (!answering && changed && JSON.stringify(changed.messages) !== JSON.stringify(chat.messages)) open(chat.id);
});
let keyTried = settings.key ?? "";
whenSettingsClose(() => {
  attempt(() => storage.saveSettings(settings));
  if (settings.key !== keyTried) findModels();
  keyTried = settings.key;
});

open(location.hash.slice(1));
findModels();
