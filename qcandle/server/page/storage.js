// What is kept in the browser. Each conversation has a key of its own, so that two tabs do not overwrite each other's.
//
//   qcandle.settings   {version, ...the fields of the settings' form, model}
//   qcandle.chat.ID    {version, id, changed, messages: [{role, content, reasoning, figures}]}

const VERSION = 1;
const SETTINGS = "qcandle.settings";
const CHAT = "qcandle.chat.";

function read(key) {
  try {
    const stored = JSON.parse(localStorage.getItem(key));
    return stored?.version === VERSION ? stored : undefined;
  } catch {
    return undefined;
  }
}

function write(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify({ ...value, version: VERSION }));
  } catch {
    throw new Error("This could not be saved: the browser's storage is full or turned off. Delete some chats.");
  }
}

export const loadSettings = () => read(SETTINGS) ?? {};
export const saveSettings = (settings) => write(SETTINGS, settings);

export const newChat = () => ({ id: Date.now().toString(36) + Math.random().toString(36).slice(2, 6), messages: [] });
export const loadChat = (id) => read(CHAT + id);
export const saveChat = (chat) => write(CHAT + chat.id, { ...chat, changed: Date.now() });
export const deleteChat = (id) => localStorage.removeItem(CHAT + id);

export function allChats() {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(CHAT));
    return keys.map(read).filter(Boolean).sort((a, b) => b.changed - a.changed);
  } catch {
    return [];
  }
}
