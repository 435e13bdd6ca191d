// One prompt and its answers, side by side.

import { thumbnail } from "./attachments.js";
import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";
import { amount, counted, duration } from "./format.js";
import { MarkdownView } from "./markdown.js";
import { chosenModel } from "./models.js";

const note = (...parts) => parts.filter(Boolean).join(" · ");
let turnsMade = 0;

class Answer {
  // As the model wrote it.
  content = "";
  #thoughts = new Text();
  #body = element("div", { className: "text", dir: "auto" });
  #markdown = null;
  #endings;
  #reasoning = element("details", { hidden: true, open: true }, element("summary", {}, "Reasoning"));
  #score = element("span", { className: "note score", title: "Score: the log-probability, scaled by the length" });
  #ending = element("p", { className: "note ending" });
  #format = element("p", { className: "note format" });
  #copy = copyButton("Copy answer", () => this.content);

  /** A completion goes on from any text, so only a chat's answer is taken for Markdown. */
  constructor(title, options, isChat) {
    const onFailure = () => (this.#format.textContent = "shown as plain text: the server could not format it");
    if (isChat) this.#markdown = new MarkdownView(this.#body, onFailure);
    else this.#body.append(new Text());
    this.#endings = { stop: "", length: options.max_tokens ? "cut at max tokens" : "cut at the model's length limit" };
    this.#reasoning.append(element("p", { dir: "auto" }, this.#thoughts));
    this.#copy.hidden = true;
    const head = element("div", { className: "head" }, title, this.#score);
    const foot = element("div", { className: "foot" }, this.#copy, this.#ending, this.#format);
    this.node = element("div", { className: "answer writing" }, head, this.#reasoning, this.#body, foot);
  }

  /** Its text nodes, in reading order. */
  get #texts() {
    const walker = document.createTreeWalker(this.#body, NodeFilter.SHOW_TEXT);
    const texts = [];
    while (walker.nextNode()) texts.push(walker.currentNode);
    return texts;
  }

  get isEmpty() {
    return !this.content && !this.#thoughts.length;
  }

  add(choice) {
    const thought = choice.delta?.reasoning_content || choice.delta?.reasoning;
    const text = choice.text ?? choice.delta?.content ?? "";
    if (thought) {
      this.#thoughts.appendData(thought);
      this.#reasoning.hidden = false;
    }
    if (text) this.#append(text);
    if (choice.finish_reason) this.end(this.#endings[choice.finish_reason] ?? choice.finish_reason, choice.score);
  }

  #append(text) {
    if (!this.content) this.#reasoning.open = false;
    this.content += text;
    if (this.#markdown) this.#markdown.append(text);
    else this.#body.firstChild.appendData(text);
  }

  async settled() {
    await this.#markdown?.settled();
  }

  end(why, score) {
    if (!this.node.classList.replace("writing", "ended")) return;
    this.#score.textContent = score?.toFixed(3) ?? "";
    this.#ending.textContent = note(why, this.isEmpty && "no text");
    this.#copy.hidden = !this.content;
  }

  /** Fades the whole words that it begins with and `other` does too. */
  fadeShared(other) {
    const others = other.#texts;
    for (const [place, text] of this.#texts.entries()) {
      const [own, theirs] = [text.data, others[place]?.data ?? ""];
      let shared = 0;
      while (shared < own.length && own[shared] === theirs[shared]) shared++;
      while (shared && /\S/.test(own[shared - 1]) && /\S/.test(own[shared] ?? "")) shared--;
      text.replaceWith(element("span", { className: "shared" }, own.slice(0, shared)), own.slice(shared));
      if (own !== theirs) return;
    }
  }
}

export class Turn {
  #answers;
  #options;
  #unshown = [];
  #usage = null;
  #beganMs = performance.now();
  #firstMs = null;
  #picked = 0;
  #summary = element("p", { className: "note summary" });

  /** In a chat, the user picks which of several answers the conversation goes on from. */
  constructor(prompt, images, options, isChat) {
    this.prompt = prompt;
    this.images = images;
    // The user's message as the server is sent it, once its images have been read.
    this.content = prompt;
    this.#options = options;
    const name = `turn ${turnsMade++}`;
    this.#answers = Array.from({ length: options.n }, (_, index) => {
      const title = `${options.num_beams ? "Beam" : "Answer"} ${index + 1}`;
      if (options.n === 1) return new Answer("", options, isChat);
      if (!isChat) return new Answer(element("b", {}, title), options, isChat);
      const radio = element("input", { type: "radio", name, checked: !index, onchange: () => (this.#picked = index) });
      const label = element("label", { title: "The chat goes on from this one" }, radio, element("b", {}, title));
      return new Answer(label, options, isChat);
    });
    const asked = element("p", { className: "asked", dir: "auto", hidden: !prompt }, prompt);
    const shown = images.length ? [element("div", { className: "images" }, ...images.map(thumbnail))] : [];
    const className = options.n > 1 ? "answers several" : "answers";
    const answers = element("div", { className }, ...this.#answers.map((answer) => answer.node));
    this.node = element("article", { ariaBusy: "true" }, ...shown, asked, answers, this.#summary);
  }

  get isEmpty() {
    return this.#answers.every((answer) => answer.isEmpty);
  }

  get messages() {
    return [
      { role: "user", content: this.content },
      { role: "assistant", content: this.#answers[this.#picked].content },
    ];
  }

  add(chunk) {
    this.#firstMs ??= performance.now();
    this.#usage = chunk.usage ?? this.#usage;
    this.#unshown.push(...chunk.choices);
  }

  showAdded() {
    for (const choice of this.#unshown.splice(0)) this.#answers[choice.index].add(choice);
  }

  /** `why` labels the answers that have no ending of their own. */
  async end(why = "") {
    this.showAdded();
    for (const answer of this.#answers) answer.end(why);
    const { model } = this.#options;
    this.#summary.textContent = note(model && (chosenModel() ? model : `adapter ${model}`), ...this.#figures());
    await Promise.all(this.#answers.map((answer) => answer.settled()));
    const [best, ...others] = this.#answers;
    if (this.#options.num_beams && this.#usage) for (const other of others) other.fadeShared(best);
    this.node.ariaBusy = null;
  }

  #figures() {
    if (!this.#usage) return [];
    const { prompt_tokens, completion_tokens } = this.#usage;
    const seconds = (performance.now() - this.#beganMs) / 1000;
    return [
      counted(prompt_tokens, "prompt token"),
      `${amount(completion_tokens)} generated in ${duration(seconds)}`,
      `${amount(completion_tokens / seconds)} tokens/s`,
      // A search holds text back until its beams agree, so its first chunk says nothing of the server's delay.
      !this.#options.num_beams && `first after ${duration((this.#firstMs - this.#beganMs) / 1000)}`,
    ];
  }
}
