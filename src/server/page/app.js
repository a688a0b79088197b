// The page's state, and what its controls do.
import { chatModels, streamReply } from "./client.js";
import { imageUrl, imageView } from "./images.js";
import { fitToText, fromTemplate, makeComposer, replyView, updateReply, userView } from "./messages.js";
import { forgetChat, storeChat, storedChats, storedSettings, storeSettings } from "./store.js";

const $ = (id) => document.getElementById(id);

let settings = storedSettings();
let chats = storedChats();
let current;
let attached = []; // images for the next message
const arriving = new Map(); // from a chat to its reply's AbortController: a reply goes on while another chat is open

function keep(store, value) {
  try {
    store(value);
  } catch {
    $("notice").textContent = "The browser did not save this. If its storage is full, delete some chats.";
  }
}

const titleOf = (chat) => chat.messages[0].content.trim().slice(0, 80) || "Image";

function showChats() {
  const entries = chats.map((chat) => {
    const entry = fromTemplate("chat-entry");
    const [open, remove] = entry.children;
    open.textContent = titleOf(chat);
    open.setAttribute("aria-current", chat === current);
    open.onclick = () => goTo(chat.id);
    remove.setAttribute("aria-label", `Delete ${titleOf(chat)}`);
    remove.onclick = () => confirm(`Delete “${titleOf(chat)}”?`) && deleteChat(chat);
    return entry;
  });
  $("chats").replaceChildren(...entries);
}

function showControls() {
  const hadFocus = document.activeElement === $("stop");
  $("send").hidden = arriving.has(current);
  $("stop").hidden = !arriving.has(current);
  $("send").disabled = !$("model").value || !($("prompt").value.trim() || attached.length);
  if (hadFocus && $("stop").hidden) focusPrompt();
}

function showMessages() {
  const views = current.messages.map((message, i) => {
    if (message.role === "user") return userView(message, (text) => ask(i, { ...message, content: text }));
    const view = replyView(message, () => ask(i - 1, current.messages[i - 1]));
    updateReply(view, message, arriving.has(current) && i === current.messages.length - 1);
    return view;
  });
  $("messages").replaceChildren(...views);
  $("scroller").scrollTop = $("scroller").scrollHeight;
  document.title = views.length ? `${titleOf(current)} · Plancha` : "Plancha";
  showChats();
  showControls();
}

// The page follows a reply, unless the reader has scrolled away from its end.
function showReply(chat, reply) {
  if (chat !== current || chat.messages.at(-1) !== reply) return;
  const scroller = $("scroller");
  const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  updateReply($("messages").lastElementChild, reply, arriving.has(chat));
  if (follows) scroller.scrollTop = scroller.scrollHeight;
}

// On a phone, focus would raise the keyboard over what is being read.
function focusPrompt() {
  if (!matchMedia("(pointer: coarse)").matches) $("prompt").focus();
}

function setAttached(images) {
  attached = images;
  const buttons = images.map((url, i) => {
    const button = Object.assign(document.createElement("button"), { title: "Remove", ariaLabel: `Remove image ${i + 1}` });
    button.append(imageView(url, i));
    button.onclick = () => setAttached(attached.toSpliced(i, 1));
    return button;
  });
  $("attached").replaceChildren(...buttons);
  showControls();
}

async function attach(files) {
  $("notice").textContent = "";
  for (const file of [...files]) {
    const url = await imageUrl(file).catch(() => null);
    if (url) setAttached([...attached, url]);
    else $("notice").textContent = `“${file.name}” is not an image that this browser can read.`;
  }
  focusPrompt();
}

/** Sends a user's `message` as the chat's number `index`, in place of that one and all after it. */
async function ask(index, message) {
  const chat = current;
  const reply = { role: "assistant", content: "", reasoning: "", model: $("model").value };
  const earlier = [...chat.messages.slice(0, index), message];
  const controller = new AbortController();
  arriving.get(chat)?.abort();
  arriving.set(chat, controller);
  Object.assign(chat, { time: Date.now(), model: reply.model, messages: [...earlier, reply] });
  chats = [chat, ...chats.filter((it) => it !== chat)];
  history.replaceState(null, "", `#${chat.id}`);
  $("notice").textContent = $("status").textContent = "";
  keep(storeChat, chat);
  showMessages();
  focusPrompt();

  let frame;
  await streamReply(reply, earlier, settings, controller.signal, () => {
    frame ??= requestAnimationFrame(() => {
      frame = undefined;
      showReply(chat, reply);
    });
  });
  if (arriving.get(chat) !== controller) return; // an edit has taken its place, or the chat is deleted
  arriving.delete(chat);
  keep(storeChat, chat);
  showReply(chat, reply);
  showControls();
  if (chat === current) $("status").textContent = reply.content; // for a screen reader, once it is whole
}

function deleteChat(chat) {
  arriving.get(chat)?.abort();
  arriving.delete(chat);
  chats = chats.filter((it) => it !== chat);
  keep(forgetChat, chat);
  if (chat === current) return goTo("");
  showChats();
  $("new").focus();
}

function showMenu(shown) {
  $("menu").setAttribute("aria-expanded", shown);
}

function selectModel(name) {
  if ([...$("model").options].some((option) => option.value === name)) $("model").value = name;
}

// The address names the open chat, so that reloading and Back work.
function openChat() {
  const id = Date.now().toString(36) + Math.random().toString(36).slice(2, 6);
  current = chats.find((chat) => `#${chat.id}` === location.hash) ?? { id, messages: [] };
  selectModel(current.model ?? settings.model);
  showMenu(false);
  showMessages();
  focusPrompt();
}

function goTo(id) {
  history.pushState(null, "", id ? `#${id}` : location.pathname);
  openChat();
}

async function loadModels() {
  try {
    const names = await chatModels(settings);
    const chosen = $("model").value || (current.model ?? settings.model);
    const short = (name) => name.split("/").at(-1);
    const label = (name) => (names.filter((it) => short(it) === short(name)).length > 1 ? name : short(name) || name);
    if (names.join() !== [...$("model").options].map((option) => option.value).join()) // or an open list would close
      $("model").replaceChildren(...names.map((name) => new Option(label(name), name)));
    selectModel(chosen);
    $("notice").textContent = names.length ? "" : "The server has no language model. Download one with “plancha pull MODEL”.";
  } catch (error) {
    const locked = error.code === "invalid_api_key";
    $("notice").textContent = locked ? "The server asks for its API key: give it in Settings." : `No models: ${error.message}`;
  }
  $("model").style.visibility = $("model").value ? "" : "hidden";
  showControls();
}

function applyTheme() {
  document.documentElement.dataset.theme = settings.theme ?? "";
}

function changeSettings(changes) {
  settings = { ...settings, ...changes };
  keep(storeSettings, settings);
  applyTheme();
}

makeComposer($("prompt"));
$("prompt").oninput = showControls;
$("prompt").onkeydown = (event) => {
  if (event.key !== "ArrowUp" || $("prompt").value) return;
  event.preventDefault();
  [...document.querySelectorAll(".user .edit")].at(-1)?.click();
};
$("composer").onsubmit = (event) => {
  event.preventDefault();
  if ($("send").disabled || $("send").hidden) return;
  const message = { role: "user", content: $("prompt").value, ...(attached.length && { images: attached }) };
  setAttached([]);
  $("prompt").value = "";
  fitToText($("prompt"));
  ask(current.messages.length, message);
};
$("attach").onclick = () => $("files").click();
$("files").onchange = () => attach($("files").files).then(() => ($("files").value = ""));
$("stop").onclick = () => arriving.get(current)?.abort();
$("new").onclick = () => goTo("");
$("menu").onclick = () => {
  showMenu(true);
  $("new").focus();
};
$("backdrop").onclick = () => showMenu(false);
$("model").onchange = () => changeSettings({ model: $("model").value });

const form = $("settings").querySelector("form");
$("open-settings").onclick = () => {
  for (const field of form.querySelectorAll("[name]")) field.value = settings[field.name] ?? "";
  $("settings").showModal();
};
$("cancel-settings").onclick = () => $("settings").close();
form.onsubmit = () => {
  changeSettings(Object.fromEntries(new FormData(form)));
  loadModels();
};

addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || $("settings").open) return;
  if ($("menu").getAttribute("aria-expanded") !== "true") return arriving.get(current)?.abort();
  showMenu(false);
  $("menu").focus();
});
addEventListener("paste", (event) => {
  // What is copied from a document comes with a picture of itself, and the text is what is meant.
  if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/rtf")) return;
  event.preventDefault();
  attach(event.clipboardData.files);
});
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});
addEventListener("popstate", openChat);
addEventListener("focus", loadModels); // one may have been pulled meanwhile
addEventListener("pagehide", () => arriving.forEach((_, chat) => keep(storeChat, chat)));
addEventListener("storage", () => {
  // Another tab has changed something. What is arriving here, or has not changed, stays as it is.
  const same = (it, stored) => it.id === stored.id && (arriving.has(it) || JSON.stringify(it) === JSON.stringify(stored));
  chats = storedChats().map((stored) => chats.find((it) => same(it, stored)) ?? stored);
  if (chats.includes(current) || arriving.has(current) || !current.messages.length) showChats();
  else openChat();
});

applyTheme();
openChat();
loadModels();
