// One message on the page.
import { imageView } from "./images.js";
import { renderMarkdown } from "./markdown.js";

export const fromTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);

export function fitToText(area) {
  area.style.height = "auto";
  area.style.height = `${area.scrollHeight + area.offsetHeight - area.clientHeight}px`;
}

/** Enter sends, except with Shift, within an input method, or on a touch keyboard, which has no Shift-Enter. */
export function makeComposer(area) {
  area.addEventListener("input", () => fitToText(area));
  area.addEventListener("keydown", (event) => {
    const touch = matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey;
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || touch) return;
    event.preventDefault();
    area.form.requestSubmit();
  });
}

// navigator.clipboard is absent from a page that another machine serves over plain HTTP.
function copy(text, button) {
  const supply = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", supply);
  const icon = button.querySelector("use");
  const show = (done) => {
    if (icon) icon.setAttribute("href", done ? "#i-done" : "#i-copy");
    else button.textContent = done ? "Copied" : "Copy";
  };
  show(copied);
  setTimeout(show, 1500, false);
}

function messageView(message) {
  const view = fromTemplate(`${message.role}-message`);
  view.addEventListener("click", ({ target }) => {
    const button = target.closest(".copy, .copy-code");
    if (button) copy(button.closest("figure")?.querySelector("code").textContent ?? message.content, button);
  });
  return view;
}

export function userView(message, resend) {
  const view = messageView(message);
  const [images, text, form, footer] = view.children;
  const area = form.querySelector("textarea");
  const edit = view.querySelector(".edit");
  const setEditing = (editing) => {
    [text.hidden, footer.hidden, form.hidden] = [editing, editing, !editing];
    area.value = message.content;
    fitToText(area);
    (editing ? area : edit).focus();
  };
  images.replaceChildren(...(message.images ?? []).map(imageView));
  text.textContent = message.content;
  makeComposer(area);
  edit.onclick = () => setEditing(true);
  view.querySelector(".cancel").onclick = () => setEditing(false);
  form.onkeydown = (event) => {
    if (event.key !== "Escape") return;
    event.stopPropagation();
    setEditing(false);
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    if (area.value.trim()) resend(area.value);
  };
  return view;
}

export function replyView(reply, regenerate) {
  const view = messageView(reply);
  view.querySelector(".again").onclick = regenerate;
  return view;
}

function figures({ model, speed, end, error, omitted }) {
  const parts = [];
  if (speed) {
    // The first token's time is the prompt's. A reply that came in one piece has no time of its own.
    const { tokens, wait, seconds } = speed;
    const rate = seconds > 0.05 && tokens > 1 ? (tokens - 1) / seconds : tokens / (wait + seconds);
    parts.push(`${rate.toFixed(1)} tokens/s`, `${tokens} token${tokens === 1 ? "" : "s"}`, `first in ${wait.toFixed(2)} s`);
  }
  if (!end && !error) parts.push("Stopped");
  if (end === "length") parts.push("cut at the length limit");
  if (omitted) parts.push(`the first ${omitted} messages did not fit the context`);
  return [...parts, model.split("/").at(-1)].join(" · ");
}

export function updateReply(view, reply, arriving) {
  const part = (selector) => view.querySelector(`:scope > ${selector}`);
  view.setAttribute("aria-busy", arriving);
  part("details").hidden = !reply.reasoning.trim();
  part("details summary").textContent =
    arriving && !reply.content ? "Thinking…" : `Thought for ${Math.max(1, Math.round(reply.thought ?? 0))} s`;
  part("details").ontoggle = () => renderMarkdown(part("details .reasoning"), reply.reasoning);
  if (part("details").open) part("details").ontoggle();
  renderMarkdown(part(".text"), reply.content);
  part(".error").textContent = reply.error ? `No whole reply: ${reply.error}` : "";
  part("footer .figures").textContent = figures(reply);
}
