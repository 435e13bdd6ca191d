// Finding and making elements. Strings become text nodes, so nothing from a model or a user is ever parsed.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Leaves equal text alone, so that a screen reader does not repeat it and a selection survives. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
