// What the browser keeps. Each chat has a key of its own, so two tabs do not overwrite each other's.
// A chat is {id, time, model, messages}, and its messages alternate between the user and the assistant.
// A user's may have `images`.

const CHAT = "plancha.chat.";
const SETTINGS = "plancha.settings";

function read(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null; // damaged, or the browser forbids storage
  }
}

/** Newest first. */
export function storedChats() {
  try {
    const chats = Object.keys(localStorage).filter((key) => key.startsWith(CHAT)).map(read);
    return chats.filter((chat) => chat?.messages?.length).sort((a, b) => b.time - a.time);
  } catch {
    return [];
  }
}

export const storeChat = (chat) => localStorage.setItem(CHAT + chat.id, JSON.stringify(chat));
export const forgetChat = (chat) => localStorage.removeItem(CHAT + chat.id);

// The key lasts only as long as the tab: another program may be the next to serve this address.
export function storedSettings() {
  const settings = read(SETTINGS);
  return settings ? { ...settings, key: sessionStorage.getItem(SETTINGS) ?? "" } : {};
}

export function storeSettings({ key = "", ...settings }) {
  localStorage.setItem(SETTINGS, JSON.stringify(settings));
  sessionStorage.setItem(SETTINGS, key);
}
