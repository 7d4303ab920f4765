// Making what is on the page look like a new drawing of it, while keeping the elements that are in both.

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue; // what is unfolded is the reader's choice
    if (name === "style") old.style.cssText = fresh.style.cssText; // the page's policy forbids the attribute
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  for (const name in { ...old.handlers, ...fresh.handlers }) old[name] = fresh.handlers[name] ?? null;
  old.handlers = fresh.handlers;
  patch(old, [...fresh.childNodes]);
}

export function patch(parent, children) {
  const spare = new Map();
  for (const old of [...parent.childNodes].reverse()) {
    if (!spare.has(old.key)) spare.set(old.key, []);
    spare.get(old.key).push(old);
  }
  const wanted = children.map((fresh) => {
    const old = spare.get(fresh.key)?.pop();
    if (old) update(old, fresh);
    return old ?? fresh;
  });
  for (const left of spare.values()) left.forEach((old) => old.remove());
  const focused = document.activeElement;
  let next = parent.firstChild;
  for (const child of wanted) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
  if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // moving an element blurs it
}
