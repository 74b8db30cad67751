// Questions to the kernel, and its news. `page.py` is the other end.

/**
 * The part of anywidget's model that is used here.
 * @typedef {object} Model
 * @property {(name: string) => any} get
 * @property {(event: string, callback: (...values: any[]) => void) => void} on
 * @property {(content: object) => void} send
 * @property {{kernel?: {disposed?: {connect: (callback: () => void) => void}}}} [widget_manager]
 */

/** @typedef {(question: string, values?: object) => Promise<any>} Ask */

export class Kernel {
  /** @type {Map<string, {resolve: (answer: any) => void, reject: (error: Error) => void}>} */
  #waiting = new Map();
  #model;
  #page = Math.random().toString(36).slice(2); // answers reach every tab that shows the notebook
  #asked = 0;
  #onEnd;

  /**
   * @param {Model} model
   * @param {(key: string, news: any) => void} onNews
   * @param {() => void} onEnd
   */
  constructor(model, onNews, onEnd) {
    this.#model = model;
    this.#onEnd = onEnd;
    model.on("comm_live_update", onEnd); // the kernel is restarting
    model.widget_manager?.kernel?.disposed?.connect(onEnd); // it was shut down, or its notebook was closed
    model.on("msg:custom", (text, buffers) => {
      const message = decode(text, buffers);
      if (message.news) return onNews(message.key, message.news);
      const waiting = this.#waiting.get(message.to);
      this.#waiting.delete(message.to);
      if ("error" in message) waiting?.reject(new Error(message.error));
      else waiting?.resolve(message.answer);
    });
    model.send({ question: "hello" });
  }

  /**
   * @param {string} key The view that asks.
   * @returns {Ask}
   */
  askerFor(key) {
    return (question, values = {}) =>
      new Promise((resolve, reject) => {
        const from = `${this.#page}-${this.#asked++}`;
        this.#waiting.set(from, { resolve, reject });
        try {
          this.#model.send({ key, question, from, arguments: values });
        } catch {
          this.#onEnd(); // not every front end tells of a kernel's end
        }
      });
  }
}

/**
 * @param {string} text
 * @param {DataView[]} buffers
 */
function decode(text, buffers) {
  if (!buffers?.length) return JSON.parse(text);
  // Copied, as a Float64Array must begin at a multiple of eight bytes.
  const arrays = buffers.map((b) => new Float64Array(b.buffer.slice(b.byteOffset, b.byteOffset + b.byteLength)));
  return JSON.parse(text, (_, value) => (value?.float64Buffer === undefined ? value : arrays[value.float64Buffer]));
}
