// One prompt and its answers, side by side.

import { element } from "./dom.js";
import { amount, counted, duration } from "./format.js";

const ENDINGS = { length: "cut at max tokens", stop: "" };
const note = (...parts) => parts.filter(Boolean).join(" · ");
let turnsMade = 0;

class Answer {
  #text = new Text();
  #thoughts = new Text();
  #body = element("p", { className: "text", dir: "auto" }, this.#text);
  #reasoning = element("details", { hidden: true, open: true }, element("summary", {}, "Reasoning"));
  #score = element("span", { className: "note score", title: "Score: the log-probability, scaled by the length" });
  #ending = element("p", { className: "note ending" });

  constructor(title) {
    this.#reasoning.append(element("p", { dir: "auto" }, this.#thoughts));
    const head = element("div", { className: "head" }, title, this.#score);
    this.node = element("div", { className: "answer writing" }, head, this.#reasoning, this.#body, this.#ending);
  }

  get content() {
    return this.#body.textContent;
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
    if (text && !this.#text.length) this.#reasoning.open = false;
    this.#text.appendData(text);
    if (choice.finish_reason) this.end(ENDINGS[choice.finish_reason] ?? choice.finish_reason, choice.score);
  }

  end(why, score) {
    if (!this.node.classList.replace("writing", "ended")) return;
    this.#score.textContent = score?.toFixed(3) ?? "";
    this.#ending.textContent = note(why, this.isEmpty && "no text");
  }

  /** Fades the whole words that it begins with and `other` does too. */
  fadeShared(other) {
    const own = this.content;
    let shared = 0;
    while (shared < own.length && own[shared] === other[shared]) shared++;
    while (shared && /\S/.test(own[shared - 1]) && /\S/.test(own[shared] ?? "")) shared--;
    this.#body.replaceChildren(element("span", { className: "shared" }, own.slice(0, shared)), own.slice(shared));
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
  constructor(prompt, options, isChat) {
    this.prompt = prompt;
    this.#options = options;
    const name = `turn ${turnsMade++}`;
    this.#answers = Array.from({ length: options.n }, (_, index) => {
      const title = `${options.num_beams ? "Beam" : "Answer"} ${index + 1}`;
      if (options.n === 1) return new Answer("");
      if (!isChat) return new Answer(element("b", {}, title));
      const radio = element("input", { type: "radio", name, checked: !index, onchange: () => (this.#picked = index) });
      return new Answer(element("label", { title: "The chat goes on from this one" }, radio, element("b", {}, title)));
    });
    const asked = element("p", { className: "asked", dir: "auto" }, prompt);
    const className = options.n > 1 ? "answers several" : "answers";
    const answers = element("div", { className }, ...this.#answers.map((answer) => answer.node));
    this.node = element("article", { ariaBusy: "true" }, asked, answers, this.#summary);
  }

  get isEmpty() {
    return this.#answers.every((answer) => answer.isEmpty);
  }

  get messages() {
    return [
      { role: "user", content: this.prompt },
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
  end(why = "") {
    this.showAdded();
    for (const answer of this.#answers) answer.end(why);
    const [best, ...others] = this.#answers;
    if (this.#options.num_beams && this.#usage) for (const other of others) other.fadeShared(best.content);
    this.#summary.textContent = note(this.#options.model && `adapter ${this.#options.model}`, ...this.#figures());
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
