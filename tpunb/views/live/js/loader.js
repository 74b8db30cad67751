// The bridge widget's own module. anywidget loads only one, so this one links and starts the others.

/**
 * Gives a module an address in this page, after doing the same for those that it imports.
 * @param {string} name
 * @param {Record<string, string>} files
 * @param {Map<string, string>} addresses
 * @returns {string}
 */
function link(name, files, addresses) {
  const known = addresses.get(name);
  if (known) return known;
  const source = files[name].replace(/from "\.\/([\w.]+)"/g, (_, other) => `from "${link(other, files, addresses)}"`);
  const address = URL.createObjectURL(new Blob([source], { type: "text/javascript" }));
  addresses.set(name, address);
  return address;
}

export default {
  /** @param {{model: import("./kernel.js").Model}} context */
  async initialize({ model }) {
    const { start } = await import(link("main.js", model.get("files"), new Map()));
    return start(model);
  },
  render() {},
};
