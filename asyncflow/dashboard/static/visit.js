// One stay on one page. Back and Forward return to where the reader had scrolled, and to what had the focus.

const left = new Map();
let current;

history.scrollRestoration = "manual"; // the browser would restore it before the page has its data

/** Its `signal` aborts at the next visit. The page calls `drawn` whenever it has drawn its data. */
export function beginVisit() {
  const focus = document.activeElement.id;
  current?.end.abort();
  left.set(current?.entry, { top: scrollY, focus });
  const entry = history.state?.entry ?? Math.random();
  history.replaceState({ entry }, "");
  const { signal } = (current = { entry, end: new AbortController() }).end;
  let place = left.get(entry) ?? { top: 0, focus };
  return {
    signal,
    drawn() {
      if (!place || signal.aborted) return;
      if (document.activeElement.matches("body, main")) {
        (document.getElementById(place.focus) ?? document.querySelector("main")).focus({ preventScroll: true });
      }
      scrollTo(0, place.top);
      place = null;
    },
  };
}
