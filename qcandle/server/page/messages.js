// One message on the page.

import { button, copyButton, element } from "./elements.js";
import { markdown } from "./markdown.js";

// Enter sends and Shift+Enter breaks the line. A phone has no Shift, and an input method needs Enter for itself.
export function isSending(event) {
  return event.key === "Enter" && !event.shiftKey && !event.isComposing && !matchMedia("(pointer: coarse)").matches;
}

export function question(message, resend) {
  const article = element("article", { className: "user", ariaLabel: "You" });

  function show() {
    const text = element("div", { className: "text", dir: "auto" }, [message.content]);
    article.replaceChildren(text, element("footer", {}, [button("Edit", edit, "quiet changing")]));
  }

  function edit() {
    const field = element("textarea", { value: message.content, rows: 4, ariaLabel: "Edited message", dir: "auto" });
    const send = () => field.value.trim() && resend(field.value);
    field.onkeydown = (event) => {
      if (event.key === "Escape") show();
      if (isSending(event)) {
        event.preventDefault();
        send();
      }
    };
    const footer = element("footer", {}, [button("Cancel", show), button("Send again", send, "quiet changing")]);
    article.replaceChildren(field, footer);
    field.focus();
  }

  show();
  return article;
}

export class Answer {
  constructor(message, regenerate) {
    this.message = message;
    this.regenerate = regenerate;
    this.summary = element("summary");
    this.thought = element("div", { className: "thought", dir: "auto" });
    this.fold = element("details", {}, [this.summary, this.thought]);
    this.text = element("div", { className: "text" });
    this.footer = element("footer");
    const parts = [this.fold, this.text, this.footer];
    this.article = element("article", { className: "assistant", ariaLabel: "Answer" }, parts);
  }

  draw(isBusy) {
    const { content, reasoning, figures } = this.message;
    this.article.ariaBusy = String(isBusy);
    this.fold.hidden = !reasoning;
    this.summary.textContent = isBusy && !content ? "Thinking…" : "Thoughts";
    this.thought.textContent = reasoning ?? "";
    this.drawText(markdown(content));
    const actions = isBusy ? [] : [copyButton(content), button("Regenerate", this.regenerate, "quiet changing")];
    this.footer.replaceChildren(...actions, element("span", { className: "figures" }, [figures ?? ""]));
    return this.article;
  }

  // Blocks that have not changed stay, and with them a selection or a scrolled block of code.
  drawText(blocks) {
    const old = [...this.text.children];
    const kept = old.findIndex((block, index) => !block.isEqualNode(blocks[index]));
    const first = kept < 0 ? old.length : kept;
    for (const block of old.slice(first)) block.remove();
    for (const block of blocks.slice(first)) this.text.append(block);
  }
}
